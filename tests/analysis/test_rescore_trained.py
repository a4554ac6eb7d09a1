"""`rescore` against real trainers: they are the peer for what a function is given, and for every number."""

import copy

import pytest
import trl

from metricsbus import MetricsBus, compare, load_run, rescore
from metricsbus.cli import main
from tests.analysis.made import printed
from tests.support import stock, tiny
from tests.support.ranks import run_ranks


def text_of(completion):
    return completion if isinstance(completion, str) else completion[-1]["content"]


def accuracy(completions, number, **_):
    return [float("abcdefgh"[n % 8] in text_of(one)) for one, n in zip(completions, number, strict=True)]


async def judge(completions, **kwargs):
    lengths = [len(text_of(one)) for one in completions]
    kwargs["log_metric"]("longest", max(lengths))
    kwargs["log_extra"]("verdict", [f"{n} letters" for n in lengths])
    return [None if n % 3 == 0 or x == "z" else n / 7 for n, x in zip(lengths, kwargs["source"], strict=True)]


def brevity(completion_ids, trainer_state, **_):
    return [None if len(ids) % 4 == 0 else -len(ids) / 10 * (1 + trainer_state.global_step) for ids in completion_ids]


def other(completions, **_):
    return [text_of(one).count("b") / 3 for one in completions]


SIZES = {"num_generations": 4, "per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "max_steps": 4}
LOGS = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
SETUPS = {
    "grpo": {"reward_weights": [1.0, 0.5, 2.0]},
    "unscaled, reused": {"scale_rewards": "none", "num_iterations": 2},
    "batch, over steps": {"scale_rewards": "batch", "steps_per_generation": 2, "num_generations_eval": 2},
    "normalised first": {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.5, 2.0]},
    "rloo": {"beta": 0.3, "reward_clip_range": (-0.5, 1.2)},
    "rloo, normalised": {"beta": 0.0, "normalize_advantages": True},
    "bundled": {"scale_rewards": "batch"},
}


def train(name, out, rewards, chat=False, **more):
    data, options = tiny.prompts(9, chat=chat), SIZES | LOGS | SETUPS[name] | more
    bus = MetricsBus(slice_by="source")
    if name.startswith(("rloo", "bundled")):
        config, kind = trl.RLOOConfig, trl.RLOOTrainer
        if name == "bundled":
            from metricsbus import trainers

            config, kind = trainers.GRPOConfig, trainers.GRPOTrainer
        args = tiny.arguments(config, out, max_completion_length=8, learning_rate=0.02, **options)
        parts = {"train_dataset": data, "eval_dataset": data, "processing_class": tiny.tokenizer()}
        kind(stock.saved_model(out), reward_funcs=rewards, args=args, callbacks=[bus], **parts).train()
    else:
        stock.grpo(out, bus, rewards, data, **options).train()


def table(run):
    frame = load_run(run, "examples").drop(columns=["example_id", "evaluation"]).sort_index(axis=1)
    return frame.sort_values(["split", "step", "group", "completion", "advantage"], ignore_index=True)


def logs(run):
    frame = load_run(run).dropna(subset="value")
    return {(row.step, row.split, row.key): row.value for row in frame.itertuples()}


def assert_same_examples(trained, rescored):
    import pandas as pd

    # A group whose rewards are alike gets float32's rounding over 1e-4 from the trainer, and 0 from us.
    pd.testing.assert_frame_equal(table(trained), table(rescored).drop(columns="rescored_from"), atol=2e-3, rtol=1e-5)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.trl_latest) if n == "bundled" else n for n in SETUPS]
)
def test_the_same_functions_give_what_was_trained_on(name, tmp_path):
    functions = [accuracy, judge, other if name == "bundled" else brevity]
    train(name, tmp_path / "a", functions, chat=name == "grpo")
    result = rescore(tmp_path / "a", functions, tmp_path / "b")
    assert_same_examples(tmp_path / "a", tmp_path / "b")
    old, new = (load_run(tmp_path / name, "examples") for name in "ab")
    assert list(old.set_index("example_id").completion[new.rescored_from]) == list(new.completion)
    assert table(tmp_path / "a").advantage.abs().max() > 0.2
    assert (result["ranked_differently"], result["gains"], result["losses"]) == (0, [], [])
    assert not any("do not follow" in note for note in result["notes"])
    assert not any(result[what][how] for what in ("findings", "problems") for how in ("gone", "new"))
    before, after = logs(tmp_path / "a"), logs(tmp_path / "b")
    names = {key for _, _, key in before.keys() & after.keys()}
    assert {"reward", "reward/by_source/x", "rewards/judge/std", "pass_at_1", "longest", "grad_norm"} <= names
    # With the other settings, the trainer takes this key from the batch's deviation, or after its KL penalty.
    is_by_group = name in ("grpo", "unscaled, reused", "rloo, normalised")
    compared = [key for key in before.keys() & after.keys() if is_by_group or "zero_std" not in key[2]]
    assert {key: after[key] for key in compared} == pytest.approx({key: before[key] for key in compared}, abs=2e-3)
    assert compare(tmp_path / "a", tmp_path / "b")["comparable"]


def test_other_functions_give_what_training_with_them_would_have(tmp_path, capsys):
    """The completions are scripted, so two trainings differ only in their rewards."""
    train("batch, over steps", tmp_path / "a", [accuracy, brevity])
    train("batch, over steps", tmp_path / "peer", [accuracy, other])
    files = {path: path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file()}
    rescore(tmp_path / "a", ["accuracy", other], tmp_path / "b")
    assert_same_examples(tmp_path / "peer", tmp_path / "b")
    assert files == {path: path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file()}
    for command in (["check"], ["explain"], ["prompts"], ["report", "--output", tmp_path / "page.html"]):
        assert main([command[0], str(tmp_path / "b"), *map(str, command[1:])]) in (0, 3)
    screen = printed(capsys, "compare", tmp_path / "a", tmp_path / "b")
    assert "only one side has it" in screen and "B was not trained with its rewards" in screen


def test_a_function_gets_what_the_trainer_gave_it(tmp_path):
    calls = []

    def watching(prompts, completions, tests, trainer_state, **_):
        calls.append(copy.deepcopy((prompts, completions, tests, trainer_state.global_step, trainer_state.max_steps)))
        tests[0]["cases"].clear()
        return [0.0] * len(prompts)

    data = tiny.prompts(6, chat=True).map(lambda row: {"tests": {"cases": [row["number"], 2], "name": "[1]"}})
    stock.grpo(tmp_path / "a", {}, watching, data, **SIZES | LOGS).train()
    trained, calls[:] = list(calls), []
    rescore(tmp_path / "a", watching, tmp_path / "b")
    assert calls == trained and len(calls) in (7, 10)  # a newer Trainer also evaluates at the last step


@pytest.mark.slow
def test_groups_and_batches_that_span_ranks(tmp_path):
    sizes = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 3}
    run_ranks(2, train, "batch, over steps", tmp_path / "a", [accuracy, other], **sizes)
    result = rescore(tmp_path / "a", [accuracy, other], tmp_path / "b")
    assert_same_examples(tmp_path / "a", tmp_path / "b")
    assert not any("do not follow" in note for note in result["notes"])
