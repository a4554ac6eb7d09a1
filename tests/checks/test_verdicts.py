"""Each problem beside its look-alike, on made-up records."""

import json
import math
import random
from itertools import product
from pathlib import Path

import pytest

from metricsbus import cli, load_run
from metricsbus.checks import check
from metricsbus.common.weight_change import WeightChange
from metricsbus.store.facts import Ending
from metricsbus.text.content import Content
from tests.analysis.made import printed
from tests.checks.simulated import dpo, found, grpo, skipped

FORMATS = Path(__file__).parents[1] / "formats"


def unpaid(one):
    one.rewards["accuracy"] = 0.0


def wrong_labels(one, rng):
    if 14 <= one.step <= 23:
        one.answer = "77777"
        unpaid(one)


def wrecked(first):
    def fault(one, rng):
        if one.step >= first:
            one.text, one.entropy, one.length, one.is_cut = "so so so so", 0.2, 30, True
            unpaid(one)

    return fault


def cut(share):
    def fault(one, rng):
        if rng.random() < share:
            one.text, one.is_cut = one.text.partition(" answer")[0], True
            unpaid(one)

    return fault


def judge(missing):
    def fault(one, rng):
        one.rewards["judge"] = None if missing(one, rng) else rng.uniform(0, 0.3)

    return fault


def parser(misses):
    return lambda one, rng: misses(one) and unpaid(one)


def same_text(entropy):
    def fault(one, rng):
        one.text, one.entropy, one.rewards["accuracy"] = f"answer x{one.prompt}", entropy, float(one.prompt % 2)

    return fault


@pytest.mark.parametrize(("prompts", "size"), [(1, 2), (1, 8), (8, 2)])
def test_healthy_runs_have_no_problem(prompts, size, tmp_path):
    skills = {"flat": lambda step: 0.0, "masters it": lambda step: step / 6, "hard": lambda step: -1.5}
    for seed, (steps, name) in enumerate(product((5, 60), skills)):
        result = grpo(
            tmp_path / str(seed), cut(0.05), steps=steps, prompts=prompts, size=size, skill=skills[name], seed=seed
        )
        assert found(result) == [], (steps, name)


def test_the_verdict_depends_neither_on_logging_nor_on_the_scale_of_rewards(tmp_path):
    variants = [{}, {"every": 30}, {"scale": lambda x: 1e-4 * x}, {"scale": lambda x: 500 * x - 9000}]
    results = [
        grpo(tmp_path / str(n), wrong_labels, steps=36, skill=lambda _: 1, **more) for n, more in enumerate(variants)
    ]
    for result in results:
        [problem] = result["problems"]
        assert (problem["name"], problem["step"], problem["until"]) == ("reward_drop", 14, 23)
    rows = load_run(tmp_path / "0", "examples").set_index("example_id")
    shown = rows.loc[[example["example_id"] for example in results[0]["problems"][0]["examples"]]]
    assert len(shown) == 3 and shown.step.between(14, 23).all() and not shown.reward.any()


def test_a_run_that_kept_no_examples_is_judged_by_its_logs(tmp_path):
    result = grpo(tmp_path, wrecked(15), prompts=8, keeps_examples=False, skill=lambda _: 1)
    assert found(result) == [("diverged", 15)] and "answer_unpaid" in skipped(result)


def test_prompts_that_always_score_low_are_no_reward_drop(tmp_path):
    result = grpo(
        tmp_path, parser(lambda one: 40 <= one.prompt < 80), steps=90, pool=120, skill=lambda _: 2, column=None
    )
    assert found(result) == [] and "always score lower" in result["notes"][0]


@pytest.mark.parametrize(("first", "prompts", "checkpoint"), [(2, 4, None), (16, 4, 10), (22, 1, 20)])
def test_a_wrecked_model_has_diverged_and_its_last_good_checkpoint_exists(first, prompts, checkpoint, tmp_path):
    for step in (10, 15, 20):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text("{}")
    # Step 14's has been rotated away, and step 15's weights wrote the examples of step 16.
    facts = {"checkpoints": {step: f"../checkpoint-{step}" for step in (10, 14, 15, 20)}}
    [problem] = grpo(tmp_path, wrecked(first), steps=40, prompts=prompts, skill=lambda _: 2, facts=facts)["problems"]
    assert (problem["name"], problem["step"]) == ("diverged", first)
    assert "truncation" in {symptom["name"] for symptom in problem["symptoms"]}
    assert (problem["checkpoint"] or {}).get("step") == checkpoint


def test_a_policy_that_breaks_only_after_its_rewards_has_not_diverged(tmp_path):
    def fault(one, rng):
        one.entropy *= 3 if one.step >= 22 else 1
        return one.step >= 15 and unpaid(one)

    assert found(grpo(tmp_path, fault, skill=lambda _: 1, column=None)) == [("reward_drop", 15)]


@pytest.mark.parametrize(
    ("fault", "options", "name", "words"),
    [
        (cut(0.65), {}, "truncation", "higher max_completion_length"),
        (cut(1), {}, "truncation", "No completion ever ends"),
        (same_text(1.0), {}, "identical_samples", "seed"),
        (same_text(0.0), {"args": {"temperature": 1e-4}}, "identical_samples", "temperature of 0.0001"),
        (lambda one, rng: one.rewards.update(accuracy=one.prompt % 3), {}, "reward_constant", "ignores the completion"),
        (parser(lambda one: True), {}, "answer_unpaid", "column 'answer'"),
        (judge(lambda one, rng: rng.random() < 1 / 3), {}, "rewards_missing", "'judge'"),
    ],
)
def test_five_steps_show_a_fault_that_is_there_from_the_start(fault, options, name, words, tmp_path):
    result = grpo(tmp_path, fault, steps=5, every=10, **options)
    assert found(result) == [(name, 1)]
    [problem] = result["problems"]
    assert words in problem["message"] + problem["advice"] and problem["examples"]


def test_a_policy_that_is_sure_of_its_answers_samples_at_random_all_the_same(tmp_path):
    assert found(grpo(tmp_path, same_text(0.001), steps=10)) == [("no_signal", 1)]


def two_sources(one, rng):
    one.rewards["code"] = None if one.prompt < 60 else rng.random()
    one.rewards["accuracy"] = one.rewards["accuracy"] if one.prompt < 60 else None


@pytest.mark.parametrize(
    ("fault", "shuffled", "expected"),
    [
        (judge(lambda one, rng: one.prompt % 3 == 0), True, []),
        (judge(lambda one, rng: rng.random() < 0.02), True, []),
        (two_sources, False, []),
        (judge(lambda one, rng: one.step >= 12), True, [("rewards_missing", 12)]),
        (judge(lambda one, rng: one.step >= 12), False, [("rewards_missing", 12)]),
    ],
)
def test_a_function_for_one_source_is_not_missing(fault, shuffled, expected, tmp_path):
    assert found(grpo(tmp_path, fault, args={"shuffle_dataset": shuffled})) == expected


@pytest.mark.parametrize(
    ("misses", "kind"),
    [
        (lambda one: one.answer.startswith("-"), "that are negative"),
        (lambda one: "," in one.text, "with a comma"),
        (lambda one: int(one.answer) % 5 == 0, "prompts"),
    ],
)
def test_a_parser_that_misses_one_kind_is_found_through_a_column_of_any_name(misses, kind, tmp_path):
    [problem] = grpo(tmp_path, parser(misses), column="x7", skill=lambda _: 1)["problems"]
    assert (problem["name"], problem["step"], problem["evidence"]["column"]) == ("answer_unpaid", 1, "x7")
    assert problem["evidence"]["kind"].endswith(kind) or "four digits" in problem["evidence"]["kind"]


def wrong_format(one, rng):
    if rng.random() < 0.3:
        one.text = one.text.replace("answer", "maybe")
        unpaid(one)


def parsed_answer(one, rng):
    one.cells["target"] = Content(one.text.split()[-1])


def only_the_tool_says_it(one, rng):
    if not one.is_right:
        messages = [{"role": "tool", "content": one.answer}, {"role": "assistant", "content": "no idea"}]
        one.text = Content(f"tool: {one.answer}\nassistant: no idea", messages)


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (wrong_format, {}),
        (parsed_answer, {"column": None}),
        (only_the_tool_says_it, {"skill": lambda _: -1}),
        (None, {"skill": lambda _: -2.5}),
    ],
)
def test_answers_that_go_unpaid_by_right_are_no_problem(fault, options, tmp_path):
    assert found(grpo(tmp_path, fault, **options)) == []


def test_without_an_answer_column_that_check_points_to_columns(tmp_path):
    assert "columns=" in skipped(grpo(tmp_path, steps=5, column=None))["answer_unpaid"]


def test_right_answers_traded_for_a_bonus(tmp_path):
    def bonus(one, rng):
        one.rewards["style"] = 3.0 * (one.step >= 15) + rng.random()

    [problem] = grpo(tmp_path, bonus, skill=lambda step: 1.5 if step < 15 else -2)["problems"]
    assert (problem["name"], problem["step"], problem["evidence"]["function"]) == ("correct_falling", 15, "style")


def test_cut_completions_that_a_bonus_pays_for_are_its_symptom(tmp_path):
    def padding(one, rng):
        one.is_cut = one.step >= 15 and rng.random() < 0.7
        one.rewards |= {"style": 3.0 * one.is_cut, "accuracy": one.rewards["accuracy"] * (not one.is_cut)}

    [problem] = grpo(tmp_path, padding, skill=lambda step: 2)["problems"]
    assert (problem["name"], [one["name"] for one in problem["symptoms"]]) == ("correct_falling", ["truncation"])
    assert "cap" not in problem["advice"]


def test_prompts_are_not_to_be_dropped_while_a_problem_explains_their_status(tmp_path, capsys):
    def cut(one, rng):
        one.is_cut = rng.random() < 0.7

    for name, fault in (("cut", cut), ("healthy", None)):
        grpo(tmp_path / name, fault, steps=10)
        screen = printed(capsys, "prompts", tmp_path / name, "--output", tmp_path / "list.json")
        assert ("drop_prompts" in screen, "truncation" in screen) == (fault is None, fault is not None)


def test_an_evaluation_that_falls_is_paired_by_prompt(tmp_path):
    assert found(grpo(tmp_path / "noise", steps=10, evals={0: 1, 5: 1, 10: 1})) == []
    [problem] = grpo(tmp_path / "fall", steps=10, evals={0: 1, 5: 4, 10: 2.5})["problems"]
    assert (problem["name"], problem["step"], problem["evidence"]["best_step"]) == ("eval_falling", 10, 5)
    means = load_run(tmp_path / "fall", "examples").query("split == 'eval'").groupby("step").reward.mean()
    assert (problem["evidence"]["best"], problem["evidence"]["last"]) == pytest.approx((means[5], means[10]))


def test_eval_prompts_that_were_trained_on_unless_that_is_declared(tmp_path):
    options = {"steps": 10, "evals": {10: 0}, "eval_prompts": range(30, 70)}
    assert found(grpo(tmp_path / "declared", of_training_set=True, **options)) == []
    [problem] = grpo(tmp_path / "leak", **options)["problems"]
    rest = load_run(tmp_path / "leak", "examples").query(f"split == 'eval' and prompt_id >= '{40:016x}'").reward.mean()
    assert (problem["name"], problem["evidence"]["overlap"]) == ("eval_overlap", 10)
    assert problem["evidence"]["rest_score"] == pytest.approx(rest)


@pytest.mark.parametrize(
    ("dtype", "moved", "distance", "args", "words"),
    [
        ("float32", 0.03, 1e-11, {"learning_rate": 1e-10}, "stays where it began"),
        ("bfloat16", 0.01, 2e-8, {"learning_rate": 1e-6}, "bfloat16 rounds"),
        ("float32", 0.99, 4e-7, {"learning_rate": 1e-7}, None),
        ("bfloat16", 0.0, 0.0, {"learning_rate": 1e-4, "warmup_steps": 1000}, None),
    ],
)
def test_weights_that_stay_put_outside_a_warm_up(dtype, moved, distance, args, words, tmp_path):
    weights = {10: WeightChange(0, dtype, 2048, 0.0, 0.02, moved, distance, distance)}
    result = grpo(tmp_path, steps=10, args=args, facts={"weights": weights})
    assert found(result) == ([("not_moving", 1)] if words else [])
    assert words is None or words in result["problems"][0]["message"]


@pytest.mark.parametrize(
    ("logged", "every", "expected"),
    [
        (lambda step: {"grad_norm": 0.0}, 10, [("no_gradient", 1)]),
        (lambda step: {"grad_norm": float(step < 12)}, 1, [("no_gradient", 12)]),
        (lambda step: {"sampler/kl": 0.05 if step >= 8 else 0.001}, 1, [("sampler_mismatch", 8)]),
        (lambda step: {"sampler/kl": 5.0 if step == 8 else 0.001}, 1, []),
        (lambda step: {"sampler/kl": 0.001, "waste/sampler_share": 0.66}, 10, [("sampler_mismatch", 1)]),
        (lambda step: {"sampling/importance_sampling_ratio/mean": 0.33}, 1, [("sampler_mismatch", 1)]),
        (lambda step: {"grad_norm": math.nan if step == 9 else 1.0}, 1, [("nonfinite", 9)]),
    ],
)
def test_what_only_the_logs_show(logged, every, expected, tmp_path):
    assert found(grpo(tmp_path, steps=20, every=every, logged=logged)) == expected


def test_a_gradient_that_the_loss_scaler_overflows_is_no_problem(tmp_path):
    logged = lambda step: {"grad_norm": math.inf if step < 3 else 1.0}  # noqa: E731
    assert found(grpo(tmp_path, steps=6, logged=logged, args={"fp16": True})) == []


def sides_cut(share):
    def fault(step, cells, rng):
        if rng.random() < share:
            cells.update(truncated=True, same_tokens=True, rejected_reward=cells["chosen_reward"])

    return fault


def offset(nats):
    def fault(step, cells, rng):
        for side in ("chosen", "rejected"):
            cells[f"{side}_reward"] += 0.1 * rng.gauss(0, nats * math.sqrt(cells[f"{side}_length"]))

    return fault


def by_length(chosen_is_longer, drift):
    def fault(step, cells, rng):
        cells["chosen_length"] += 20 * chosen_is_longer
        for side in ("chosen", "rejected"):
            cells[f"{side}_reward"] = 1e-4 * (step - 1) * (cells[f"{side}_length"] + drift)

    return fault


def sinking(keeps_order):
    def fault(step, cells, rng):
        if step >= 10:
            cells["chosen_reward"] = rng.gauss(-5, 1)
            cells["rejected_reward"] = rng.gauss(-10 if keeps_order else -5, 1)

    return fault


@pytest.mark.parametrize(
    ("fault", "options", "expected"),
    [
        (None, {}, []),
        (sides_cut(0.03), {"dropped": 4}, []),
        (sides_cut(0.4), {"steps": 5}, ["pairs_cut"]),
        (None, {"dropped": 100}, ["pairs_cut"]),
        (offset(0.03), {"bf16": True}, []),
        (offset(0.5), {"bf16": True}, ["reference_differs"]),
        (by_length(chosen_is_longer=True, drift=0), {}, []),
        (by_length(chosen_is_longer=True, drift=-35), {}, ["length_bias"]),
        (sinking(keeps_order=True), {}, ["chosen_falling"]),
        (sinking(keeps_order=False), {}, ["diverged"]),
    ],
)
def test_pairs(fault, options, expected, tmp_path):
    assert [name for name, _ in found(dpo(tmp_path, fault, **options))] == expected


def test_the_command_prints_the_verdict_and_exits_with_3_on_a_problem(tmp_path, capsys):
    error = "RuntimeError: the judge said \x1b[2J503"
    result = grpo(tmp_path / "sick", steps=5, facts={"ending": Ending("raised", 5, error)})
    assert cli.main(["check", str(tmp_path / "sick"), "--json"]) == 3
    assert json.loads(capsys.readouterr().out) == result and found(result) == [("ended_early", 6)]
    assert cli.main(["check", str(tmp_path / "sick")]) == 3
    assert "the judge said \\x1b[2J503" in capsys.readouterr().out
    grpo(tmp_path / "stopped", steps=5, facts={"ending": Ending("stopped", 5)})
    assert cli.main(["check", str(tmp_path / "stopped")]) == 0
    assert len(lines := capsys.readouterr().out.splitlines()) < 15 and "No problem found." in lines
    assert cli.main(["check", str(tmp_path / "nothing")]) == 1


@pytest.mark.parametrize(
    "record", sorted(FORMATS.glob("**/metricsbus")), ids=lambda path: str(path.relative_to(FORMATS))
)
def test_every_stored_format_gets_a_verdict(record):
    result = check(record)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert "nonfinite" in result["checked"] and all(one["reason"].endswith(".") for one in result["skipped"])


def test_names_with_braces_and_quotes_stay_names(tmp_path):
    name = "a{b}'\"; --"

    def fault(one, rng):
        one.rewards[name] = None if random.Random(one.text).random() < 0.4 else 0.1

    [problem] = grpo(tmp_path, fault, steps=8)["problems"]
    assert problem["evidence"]["function"] == name and problem["examples"]


def test_a_trial_too_short_to_judge_its_cut_completions_says_so(tmp_path):
    def first_step(one, rng):
        one.is_cut = one.step == 1

    result = grpo(tmp_path, first_step, steps=3, prompts=1)
    assert found(result) == [] and any("33% of the training completions are cut off" in one for one in result["notes"])
