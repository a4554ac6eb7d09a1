"""A few of the runs of `python -m tests.benchmarks.verdicts`."""

import pytest

from tests.evidence import runs
from tests.evidence.tasks import Inventory, Subtraction

TEXT, TOOLS = Subtraction(), Inventory()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("evidence")


def assert_judged_rightly(task, name, folder):
    verdict = runs.judge(runs.make_verified(task, name, 0, folder))
    assert verdict["verified"]
    assert [found for found, _ in verdict["found"]] == ([verdict["problem"]] if verdict["problem"] else [])
    assert verdict["on_time"], verdict


@pytest.mark.parametrize(
    "name",
    [
        "diverged-schedule_jumps-grpo-strong",
        "answer_unpaid-parser_misses_one_kind-grpo-strong",
        "not_moving-rounded_away_in_bf16-grpo-strong",
        "truncation-cap_too_low-grpo-strong",
        "pairs_cut-cut_before_the_sides_differ-dpo-strong",
        "healthy-groups_of_two-grpo",
        "healthy-both_rewards_rise-dpo",
    ],
)
def test_on_text(name, folder):
    assert_judged_rightly(TEXT, name, folder)


@pytest.mark.slow
@pytest.mark.trl_latest
@pytest.mark.parametrize(
    "name",
    [
        "no_gradient-every_token_masked-grpo-weak",
        "identical_samples-temperature_near_zero-grpo-strong",
        "reward_constant-ignores_the_completion-grpo-weak",
        "rewards_missing-judge_gives_nan-grpo-strong",
        "reward_drop-wrong_labels_for_ten_steps-grpo-strong",
        "eval_falling-narrow_training_set-grpo-strong",
        "eval_overlap-eval_prompts_in_training_set-dpo-weak",
        "reference_differs-another_model-dpo-weak",
        "ended_early-reward_function_raises-grpo-weak",
        "nonfinite-float16_weights-dpo-strong",
        "healthy-five_step_trial-grpo",
        "healthy-function_for_one_source-grpo",
        "healthy-resumed_after_a_crash-dpo",
    ],
)
def test_on_tool_use(name, folder):
    assert_judged_rightly(TOOLS, name, folder)
