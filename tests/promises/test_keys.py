"""The trainer's keys and the user's survive, as they were spelled."""

import pytest
import torch
from trl.experimental.orpo import ORPOTrainer

from metricsbus import MetricsBus, current, load_run
from tests.promises import trainers
from tests.promises.support import AfterStep, Keeping, constant
from tests.support import stock, tiny
from tests.support.runs import assert_has, lines, notices, windows

BEST = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
BEST |= {"load_best_model_at_end": True}


def logging(values):
    def by_number(number, log_metric, **_):
        for key, value in values.items():
            log_metric(key, value)
        return stock.by_number(number)

    return by_number


@pytest.mark.parametrize("key", ["pass@1", "准确率 (%)"])
def test_a_key_that_we_could_not_spell_picks_the_best_model(key, tmp_path):
    trainer = stock.grpo(tmp_path, rewards=logging({key: 0.25}), metric_for_best_model=key, max_steps=1, **BEST)
    trainer.train()
    assert trainer.state.best_metric == 0.25


def test_keys_that_differ_only_in_odd_characters_stay_apart(tmp_path):
    values = {"len>3": 10, "len<3": 20, "len_3": 30, "准确率": 1, "格式": 0, "a b": 2, "a  b": 3, "x" * 300: 4}
    values |= {"x" * 301: 5, "~hidden": 6, "~step_loss": 7, "~diagnostic/groups/mixed": 8, "": 9}
    trainer = stock.grpo(tmp_path, rewards=logging(values), max_steps=2, logging_steps=2)
    trainer.train()
    assert_has(windows(trainer)[0], values)
    assert_has(trainer.evaluate(), values, "eval_")
    for split in ("train", "eval"):
        loaded = load_run(tmp_path, splits=split)
        assert_has(dict(zip(loaded.key, loaded.value, strict=True)), values)


def test_reward_functions_keep_their_names(tmp_path):
    rewards = [constant("准确率", 1.0), constant("格式", 0.0), constant("is it right?", 2.0)]
    theirs, ours = (stock.grpo(tmp_path, bus, rewards).evaluate() for bus in (None, {}))
    expected = {key: value for key, value in theirs.items() if key.startswith("eval_rewards/")}
    assert len(expected) == 6
    assert_has(ours, expected)


def test_when_the_weights_turn_nan_the_earlier_checkpoint_is_the_best(tmp_path):
    def trained(out, bus):
        def ruin(step):
            for parameter in trainer.model.parameters() if step == 2 else ():
                parameter.data.fill_(torch.nan)

        trainer = stock.dpo(out, bus, metric_for_best_model="rewards/accuracies", max_steps=2, **BEST)
        trainer.add_callback(AfterStep(ruin))
        trainer.train()
        assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
        return [log for log in trainer.state.log_history if "eval_loss" in log][-1]

    theirs, ours = trained(tmp_path / "bare", None), trained(tmp_path, {})
    assert theirs.keys() <= ours.keys()
    key, line = "eval_rewards/accuracies", lines(tmp_path, split="eval")[-1]
    assert (ours[key], line["counts"][key], line["exactness"][key]) == (theirs[key], 0, "trainer")


def test_a_users_value_wins_over_a_diagnostic_of_that_name(tmp_path):
    values = {"pass_at_1": 0.25, "groups/mixed": 7, "reward/stderr": 8, "throughput/padding_share": 9, "time/step": 10}

    def recording(number, **_):
        current().mean("pass_at_2", [0.125] * len(number))
        current().max("groups/all_right", [11.0] * len(number))
        return [0.0] * len(number)

    trainer = stock.grpo(tmp_path, rewards=[logging(values), recording], max_steps=2, logging_steps=2)
    trainer.train()
    values = values | {"pass_at_2": 0.125, "groups/all_right": 11}
    assert_has(windows(trainer)[0], values)
    assert_has(trainer.evaluate(), values | {"groups/all_wrong": 1 / 5}, "eval_")


def test_a_users_key_that_looks_like_a_count_of_broken_values_stops_nothing(tmp_path):
    def recording(number, **_):
        current().sum("nonfinite/answers", [1] * len(number))
        return [0.0] * len(number)

    rewards = [logging({"nonfinite/parsed": 3}), recording]
    trainer = stock.grpo(tmp_path, {"stop_on": ["nonfinite"]}, rewards, max_steps=2, logging_steps=1)
    trainer.train()
    assert [log["nonfinite/parsed"] for log in windows(trainer)] == [3, 3]
    assert all(log["nonfinite/answers"] > 0 for log in windows(trainer))
    assert load_run(tmp_path, "alerts").empty


def test_a_value_of_compute_metrics_wins_over_a_diagnostic_of_that_name(tmp_path):
    values = {"throughput/padding_share": 9.0, "exact match": 0.5}
    rows = [{"input_ids": [2, 3, 4], "labels": [2, 3, 4]}] * 2
    trainer = stock.plain(tmp_path, {}, rows, kind=stock.Trainer)
    trainer.model = trainer.model_wrapped = tiny.model()
    trainer.label_names, trainer.compute_metrics = ["labels"], lambda _: dict(values)
    assert_has(trainer.evaluate(), values, "eval_")


def test_a_users_own_loss_takes_the_place_of_the_eval_loss_as_it_does_without_the_bus(tmp_path):
    trainer = stock.plain(tmp_path)
    trainer.compute_metrics = lambda _: {"loss": 5.0}
    assert trainer.evaluate()["eval_loss"] == trainer.predict(trainer.eval_dataset).metrics["test_loss"] == 5
    assert stock.grpo(tmp_path, rewards=logging({"loss": 50.0})).evaluate()["eval_loss"] == 50
    assert set(load_run(tmp_path).query("key == 'loss'").exactness) == {"trainer"}


def test_10_001_keys(tmp_path):
    values = {f"task {n}": n for n in range(10_001)}
    trainer = stock.grpo(tmp_path, rewards=logging(values), max_steps=1, logging_steps=1)
    with notices():
        trainer.train()
    assert_has(windows(trainer)[0], values)
    assert_has(lines(tmp_path)[0]["metrics"], values)


@pytest.mark.parametrize(
    "kept", [{"tokens": 3}, "text", None, (1.0, 2.0), torch.ones(2)], ids=lambda x: type(x).__name__
)
def test_a_subclass_may_keep_anything_in_its_lists(kept, tmp_path):
    class Hoarding(ORPOTrainer):
        def store_metrics(self, metrics, train_eval="train"):
            super().store_metrics(metrics | {"details": kept}, train_eval)

        def log(self, logs, *args, **kwargs):
            held = self._stored_metrics["train" if "loss" in logs else "eval"].pop("details", [])
            logs["held"] = sum(item is kept for item in held)
            super().log(logs, *args, **kwargs)

    recipe = trainers.RECIPES["orpo"]
    config = {"per_device_train_batch_size": 2, "max_steps": 3, "logging_steps": 3}
    trainer = trainers.build(recipe, Hoarding, tmp_path, recipe.rows(6, 0), recipe.rows(2, 0), None, **config)
    trainer.add_callback(MetricsBus())
    with notices():
        trainer.train()
    assert windows(trainer)[0]["held"] == 3 and "details" not in windows(trainer)[0]


def test_a_subclass_may_keep_a_dict_where_trl_keeps_a_list(tmp_path):
    class Reducing(stock.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._stored_metrics = {"train": {}, "eval": {}}

        def compute_loss(self, model, inputs, *args, **kwargs):
            kept = self._stored_metrics["train"].setdefault("rows", {"values": [], "reduction": sum})
            kept["values"].append(len(inputs["x"]))
            return super().compute_loss(model, inputs, *args, **kwargs)

        def log(self, logs, *args, **kwargs):
            logs |= {key: kept["reduction"](kept["values"]) for key, kept in self._stored_metrics["train"].items()}
            self._stored_metrics["train"].clear()
            super().log(logs, *args, **kwargs)

    trainer = stock.plain(tmp_path, {}, kind=Reducing, logging_steps=7)
    trainer.train()
    assert windows(trainer)[0]["rows"] == lines(tmp_path)[0]["metrics"]["rows"] == 13


def test_a_keys_spelling_says_nothing_of_its_split_or_slice(tmp_path):
    values = {"test_pass_rate": 0.5, "eval_budget": 2, "train_share": 3, "cost/by_hand/total": 4}
    sink = Keeping()
    stock.grpo(tmp_path, {"sinks": [sink], "slice_by": "source"}, logging(values), logging_steps=5).train()
    loaded = load_run(tmp_path)
    assert set(loaded.split) == {"train"}
    assert_has(dict(zip(loaded.key, loaded.value, strict=True)), values | {"rewards/by_number/mean": 2})
    entry = sink.entries[0]
    for key in (*values, "rewards/by_number/mean"):
        assert entry.key(key) == ("train", key, "", "")
    assert entry.key("rewards/by_number/mean/by_source/x") == ("train", "rewards/by_number/mean", "source", "x")
