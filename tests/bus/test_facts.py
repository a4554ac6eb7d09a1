"""What a run writes down about itself."""

import json
import os
import time

import msgspec
import pytest
import torch
from transformers import TrainerCallback

from metricsbus import MetricsBus, load_run
from metricsbus.store import facts
from metricsbus.store.facts import CorrectRule, Ending, Facts
from metricsbus.store.folder import read_manifest
from tests.promises.trainers import RECIPES, build
from tests.support import stock, tiny
from tests.support.runs import lines, notices

SAVING = {"save_strategy": "steps", "save_steps": 2}


def facts_of(run):
    folder = run / "metricsbus"
    paths = [facts.facts_path(folder, link.attempt) for link in read_manifest(folder).ancestry]
    written = [msgspec.json.decode(line, type=Facts) for path in paths for line in path.read_bytes().splitlines()]
    return facts.merged(written, Facts(0))


def accuracy(completions, **kwargs):
    return [float(number % 2) for number in kwargs["number"]]


def brevity(completions, source, **_):
    return [-len(text) for text in completions]


def length(completions, **_):
    return [float(len(completion)) for completion in completions]


def test_a_grpo_run_describes_itself(tmp_path):
    options = {"max_steps": 2, "reward_weights": [2.0, 0.5]} | SAVING
    stock.grpo(tmp_path, rewards=[accuracy, brevity], **options).train()
    found = facts_of(tmp_path)
    assert (found.kind, found.method, found.dtype) == ("rollouts", "grpo", "float32")
    assert {name: (x.weight, x.columns) for name, x in found.rewards.items()} == {
        "accuracy": (2.0, ("number",)),
        "brevity": (0.5, ("source",)),
    }
    assert len({x.fingerprint for x in found.rewards.values()} - {None}) == 2
    assert found.correct == CorrectRule("accuracy", chosen=False)
    assert found.training_set.rows == 5 and found.training_set.fingerprint
    assert found.checkpoints == {2: "../checkpoint-2"}
    assert found.ending == Ending("finished", 2) and list(found.weights) == [2]


@pytest.mark.trl_latest
@pytest.mark.parametrize(
    ("name", "expected"),
    [("DPO", ("pairs", "dpo")), ("GRPO", ("rollouts", "grpo")), ("OnlineDPO", ("pairs", "online_dpo"))],
)
def test_the_bundled_trainers_say_their_kind_and_rewards(name, expected, tmp_path):
    from tests.trainers import support as bundled

    bundled.build(name, tmp_path, {"max_steps": 1}, callbacks=[MetricsBus(correct="reward")]).train()
    found = facts_of(tmp_path)
    assert (found.kind, found.method) == expected
    if name != "DPO":
        assert found.rewards["share_of_a"].fingerprint and found.correct == CorrectRule(None, chosen=True)


@pytest.mark.slow
@pytest.mark.trl_latest
def test_every_stock_trainer_says_its_kind_and_method(tmp_path):
    found = {}
    for name, recipe in RECIPES.items():
        rows, options = recipe.rows(4, 0), {"max_steps": 1, "per_device_train_batch_size": 2}
        trainer = build(recipe, recipe.trainer_class(), tmp_path / name, rows, rows, [length], **options)
        trainer.add_callback(MetricsBus())
        with notices():
            trainer.train()
        written = facts_of(tmp_path / name)
        found.setdefault(written.kind, []).append(written.method)
        assert [bool(reward.fingerprint) for reward in written.rewards.values()] == [True] * recipe.rewarded, name
    assert found == {
        "supervised": ["sft"],
        "pairs": ["dpo", "reward", "dpo", "online_dpo"],
        "unpaired": ["kto"],
        "rollouts": ["grpo", "rloo", "grpo"],
        "other": ["distillation", "cpo", "orpo", "gkd", "gold", "iw_opd", "sdft", "sdpo"],
    }


@pytest.mark.trl_latest
def test_async_grpo_names_its_rewards_though_only_the_total_decides(tmp_path):
    asynchronous = pytest.importorskip("tests.bus.test_async_grpo")
    with asynchronous.built(tmp_path, {}, max_steps=1) as trainer:
        trainer.rollout_worker._loop_kwargs["reward_funcs"] = [accuracy, brevity]
        trainer.train()
    found = facts_of(tmp_path)
    assert (found.kind, list(found.rewards), found.correct) == ("rollouts", ["accuracy", "brevity"], CorrectRule())


@pytest.mark.trl_latest
def test_pairs_that_the_trainer_drops_are_counted(tmp_path):
    data = tiny.pairs()
    stock.dpo(tmp_path, data=data, max_length=8, max_steps=1).train()
    too_long = sum(len(prompt) >= 8 for prompt in data["prompt"])
    found = facts_of(tmp_path).training_set
    assert too_long and (found.rows, found.dropped) == (13 - too_long, too_long)


def test_each_evaluation_says_which_model_and_which_set_it_was_of(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 6, "learning_rate": 0.1} | SAVING
    # The loss falls, so the first checkpoint counts as the best.
    trainer = stock.plain(tmp_path, load_best_model_at_end=True, greater_is_better=True, **options)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    trainer.evaluate(stock.numbers(range(3)))
    found = list(facts_of(tmp_path).evaluations.items())
    assert [(x.step, x.model_step) for _, x in found] == [(0, 0), (2, 2), (4, 4), (6, 6), (6, 2), (6, 2)]
    assert [label for label, _ in found] == [line["evaluation"] for line in lines(tmp_path, split="eval")]
    assert [x.dataset.rows for _, x in found] == [13] * 5 + [3]
    assert len({x.dataset.fingerprint for _, x in found}) == 2

    stock.plain(tmp_path).evaluate()
    assert list(facts_of(tmp_path).evaluations.values())[-1].model_step is None
    assert facts_of(tmp_path).ending == Ending("finished", 6)


@pytest.mark.parametrize("sets", [None, {"a": tiny.pairs(3)}])
def test_an_evaluation_of_the_training_set_is_not_training(sets, tmp_path):
    trainer = stock.dpo(tmp_path, evals=sets, max_steps=1, per_device_train_batch_size=2)
    trainer.train()
    values = trainer.evaluate(metric_key_prefix="train")
    [evaluation] = facts_of(tmp_path).evaluations.values()
    assert evaluation.of_training_set and evaluation.split == ("train_a" if sets else "train_eval")
    assert load_run(tmp_path, "examples").groupby("split").size().to_dict() == {
        "train": 2,
        evaluation.split: 3 if sets else 13,
    }
    margins = load_run(tmp_path).query("key == 'rewards/margins'")
    assert list(margins.query("split == 'train_eval'").value) == [values["train_rewards/margins"]]
    assert len(margins.query("split == 'train'")) == 1


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3


def test_a_run_that_stops_early_says_so(tmp_path):
    stock.plain(tmp_path, callbacks=[Stop()]).train()
    assert facts_of(tmp_path).ending == Ending("stopped", 3)


@pytest.mark.parametrize(
    ("bus", "error"), [({}, "OSError: no access with <REDACTED>"), ({"max_samples": 0}, "OSError")]
)
def test_an_error_is_kept_without_its_secrets(bus, error, tmp_path):
    def fail(trainer, inputs):
        if trainer.state.global_step == 2:
            raise OSError("no access with hf_" + "a" * 34)

    with pytest.raises(OSError, match="no access"):
        stock.plain(tmp_path, bus, also=fail).train()
    assert facts_of(tmp_path).ending == Ending("raised", 2, error)


def test_the_heartbeat_goes_on_through_a_long_step_and_ends_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "HEARTBEAT_SECONDS", 0.01)
    beats = set()

    def wait_for_beats(trainer, inputs):
        [path] = tmp_path.glob("metricsbus/journals/*-heartbeat.json")
        deadline = time.monotonic() + 30
        while len(beats) < 3 and time.monotonic() < deadline:
            beat = json.loads(path.read_text())
            beats.add((beat["time"], beat["pid"]))
            time.sleep(0.01)

    stock.plain(tmp_path, also=wait_for_beats, max_steps=1).train()
    assert [pid for _, pid in beats] == [os.getpid()] * 3
    assert not list(tmp_path.glob("metricsbus/journals/*-heartbeat.json"))


def test_the_dtype_is_that_of_the_trainable_weights(tmp_path):
    model = tiny.model().to(torch.bfloat16).requires_grad_(False)
    model.model.norm.to(torch.float64).requires_grad_(True)
    model.model.norm.register_forward_hook(lambda module, args, output: output.bfloat16())
    stock.dpo(tmp_path, model=model, max_steps=1).train()
    assert facts_of(tmp_path).dtype == "float64"


@pytest.mark.parametrize("change", ["nothing", "group size", "resume=False", "no state", "format 2"])
def test_groups_keep_ids_of_their_own_across_a_resume(change, tmp_path):
    def train(bus, size, resume=None):
        options = {"num_generations": size, "per_device_train_batch_size": 6, "max_steps": 3, "save_steps": 1}
        stock.grpo(tmp_path, bus, data=tiny.prompts(12), **SAVING | options).train(resume)
        return load_run(tmp_path, "examples")

    whole = train({}, 2)
    assert sorted(whole.group) == [number // 2 for number in range(18)]
    state, size = tmp_path / "checkpoint-1" / "metricsbus_state.json", 3 if change == "group size" else 2
    if change == "no state":
        state.unlink()
    if change == "format 2":
        fields = {name: x for name, x in json.loads(state.read_text()).items() if not name.startswith("group")}
        state.write_text(json.dumps(fields | {"format": 2}))
    resumed = train({"resume": change != "resume=False"}, size, str(state.parent))
    groups = resumed.groupby("group").agg(rows=("step", "size"), steps=("step", "nunique"), asked=("prompt", "nunique"))
    assert list(groups.rows) == [2] * 3 + [size] * (12 // size) and {*groups.steps, *groups.asked} == {1}
    if change == "nothing":
        assert sorted(resumed.group) == sorted(whole.group)


def test_a_record_in_another_directory_resumes_and_finds_its_checkpoints(tmp_path):
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"

    def train(resume=None):
        options = {"per_device_train_batch_size": 2, "max_steps": 4, "logging_steps": 3} | SAVING
        stock.dpo(out, {"directory": elsewhere}, **options).train(resume)
        return [(row["step"], row["chosen"]) for row in lines(elsewhere, "samples")]

    assert train() == train(str(out / "checkpoint-2")) != []
    assert len(load_run(elsewhere, "examples")) == 8 and not (out / "metricsbus").exists()
    assert facts_of(elsewhere).checkpoints == {step: str(out / f"checkpoint-{step}") for step in (2, 4)}


@pytest.mark.parametrize("directory", ["", 7, "s3://bucket/run"])
def test_a_directory_that_is_no_folder_is_refused_at_once(directory):
    with pytest.raises(ValueError, match="directory is a folder"):
        MetricsBus(directory=directory)
