"""The callback and the mixin on a plain Trainer. These need no TRL, and also run on the oldest transformers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from metricsbus import MetricsBus, MetricsMixin, current
from tests.support import stock
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows


class Current(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        current().mean("x", inputs["x"])
        return super().compute_loss(model, inputs, return_outputs)


class Heard(TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


@pytest.mark.parametrize("way", ["add_callback", "class", "callbacks", "mixin", "mixin and callback", "pickled"])
@pytest.mark.parametrize("call", ["train", "evaluate", "predict"])
def test_every_way_in_and_every_first_call(way, call, tmp_path):
    kind = stock.Recording if "mixin" in way else Current
    trainer = stock.plain(tmp_path, {} if way == "callbacks" else None, kind=kind)
    if way not in ("callbacks", "mixin"):
        bus = {"class": MetricsBus, "pickled": pickle.loads(pickle.dumps(MetricsBus()))}.get(way, MetricsBus())
        trainer.add_callback(bus)
    with no_notices():
        result = trainer.predict(trainer.eval_dataset).metrics if call == "predict" else getattr(trainer, call)()
    key, split = {"train": ("x", "train"), "evaluate": ("eval_x", "eval"), "predict": ("test_x", "test")}[call]
    assert (windows(trainer)[0] if call == "train" else result)[key] == 7
    line = lines(tmp_path)[0]
    assert (line["format"], line["split"], line["metrics"][key], line["counts"][key]) == (3, split, 7, 13)


def test_nothing_is_left_on_the_trainer_and_removing_the_callback_undoes_it(tmp_path):
    trainer, other = stock.plain(tmp_path, {}, kind=Current), stock.plain(tmp_path / "other", kind=Current)
    trainer.train(), other.train()
    assert vars(trainer).keys() == vars(other).keys() and "x" not in windows(other)[:1]
    assert not (tmp_path / "other" / "metricsbus").exists()
    trainer.remove_callback(MetricsBus)
    assert "eval_x" not in trainer.evaluate()


def test_an_error_in_training_unbinds(tmp_path):
    trainer = stock.plain(tmp_path, also=lambda trainer, inputs: trainer.metrics.mean("wrong", [1, 2, 3]))
    with pytest.raises(ValueError, match="'wrong' has shape"):
        trainer.train()
    assert "training_step" not in vars(trainer) and current() is not trainer.metrics


def windowed(out):
    def also(trainer, inputs):
        if trainer.is_world_process_zero() and trainer.model.training:
            trainer.log({"note": 1.0})

    heard = Heard()
    options = {"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 2, "gradient_accumulation_steps": 2}
    trainer = stock.plain(
        out, evals=stock.numbers([100] * 3), also=also, callbacks=[heard], per_device_train_batch_size=1, **options
    )
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    trainer.train()
    assert [log for log in heard.logs if "x" in log] == [
        {k: v for k, v in log.items() if k != "step"} for log in windows(trainer)
    ]
    return [(log["step"], log["x"], log["rows"]) for log in windows(trainer)], trainer.state.log_history


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (1, [(2, 2.5, 4), (4, 6.5, 4), (6, 10.5, 4), (7, 13, 1)]),
        (2, [(2, 4.5, 8), (4, 11, 5)]),
        (3, [(2, 6.5, 12), (3, 13, 1)]),
    ],
)
def test_neither_an_evaluation_nor_one_ranks_log_drains_a_window_and_the_last_is_logged(ranks, expected, tmp_path):
    by_rank = run_ranks(ranks, windowed, tmp_path)
    assert [found for found, _ in by_rank] == [expected] * ranks
    history = by_rank[0][1]
    assert {log["eval_x"] for log in history if "eval_loss" in log} == {100}
    assert all(log.keys() == {"note", "epoch", "step"} for log in history if "note" in log)
    assert [line["metrics"] | {"step": line["step"]} for line in lines(tmp_path)] == history


def test_with_logging_off_the_summary_has_the_whole_run(tmp_path):
    assert_has(stock.plain(tmp_path, logging_strategy="no").train().metrics, {"x": 7, "rows": 13})


def test_eval_sets_prefixes_and_the_pooled_value(tmp_path):
    trainer = stock.plain(tmp_path, evals={"a": stock.numbers([0, 0, 0]), "b": stock.numbers([4])})
    assert_has(trainer.evaluate(), {"a_x": 0, "b_x": 4, "x": 1, "rows": 4, "loss": 4}, "eval_")
    assert trainer.predict(stock.numbers([1])).metrics["test_x"] == 1
    assert trainer.evaluate(stock.numbers([0]), None, "check")["check_x"] == 0
    assert [line["split"] for line in lines(tmp_path)] == ["eval_a", "eval_b", "test", "check"]
    assert lines(tmp_path)[1]["counts"]["eval_x"] == 4


@pytest.mark.parametrize("metric", ["eval_a_step", "eval_b_step", "eval_step"])
def test_our_keys_pick_the_best_checkpoint_and_stop_early(metric, tmp_path):
    def also(trainer, inputs):
        trainer.metrics.mean("step" if not trainer.model.training else "other", abs(trainer.state.global_step - 2))

    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    options |= {"metric_for_best_model": metric, "greater_is_better": False, "load_best_model_at_end": True}
    evals = {"a": stock.numbers([1]), "b": stock.numbers([2])}
    trainer = stock.plain(tmp_path, evals=evals, also=also, callbacks=[EarlyStoppingCallback(2)], **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert [(log["step"], log["rows"]) for log in windows(trainer)] == [(4, 8)]


def test_a_nan_loss_that_the_trainer_hides_is_counted_and_can_stop_the_run(tmp_path, capsys):
    class Breaking(stock.Recording):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss + torch.nan if self.state.global_step == 1 else loss

    trainer = stock.plain(tmp_path, {"stop_on": ["nonfinite"]}, kind=Breaking, logging_steps=3)
    trainer.train()
    [log] = windows(trainer)
    assert log["nonfinite/loss"] == 1 and np.isfinite(log["loss"]) and trainer.state.global_step == 3
    [alert] = lines(tmp_path)[0]["alerts"]
    assert alert["name"] == "nonfinite" and capsys.readouterr().err.count(alert["message"]) == 1


def test_the_history_holds_plain_floats_and_can_be_checkpointed(tmp_path):
    def also(trainer, inputs):
        trainer.metrics.mean("a", torch.tensor(1.0))
        trainer.metrics.mean("b", inputs["x"].bfloat16())
        trainer.metrics.max("c", np.float32(2))

    trainer = stock.plain(tmp_path, also=also, save_strategy="epoch", logging_steps=1)
    trainer.train()
    assert {type(log[key]) for log in windows(trainer) for key in "abc"} == {float}
    assert (tmp_path / "checkpoint-7" / "trainer_state.json").exists()


def test_the_training_loss_stays_the_trainers_and_the_eval_loss_can_be_made_exact(tmp_path):
    def also(trainer, inputs):
        trainer.metrics.mean("loss", inputs["x"].square())
        trainer.metrics.mean("learning_rate", 5)

    ours, theirs = stock.plain(tmp_path, also=also), stock.plain(tmp_path / "bare", kind=Trainer, logging_steps=7)
    with notices() as heard:
        ours.train(), theirs.train()
    assert_has(windows(ours)[0], {key: windows(theirs)[0][key] for key in ("loss", "learning_rate")})
    assert ours.evaluate()["eval_loss"] == 63 and lines(tmp_path)[-1]["exactness"]["eval_loss"] == "exact"
    assert len(heard) == 1 and "'learning_rate'" in heard[0]


def test_training_twice_and_two_trainers_keep_apart(tmp_path):
    inner = stock.plain(tmp_path / "inner", data=stock.numbers([50]))

    class Nested(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            assert inner.evaluate()["eval_x"] == 50

    outer = stock.plain(tmp_path, {}, kind=Current, callbacks=[Nested()])
    outer.evaluate()
    for _ in range(2):
        outer.train()
        assert [log["x"] for log in windows(outer)] == [7]
    assert [line["split"] for line in lines(tmp_path)] == ["train", "train"]
    assert (tmp_path / "metricsbus/superseded/1/metrics.jsonl").read_text().count("\n") == 3
    outer.log({"afterwards": 1})
    assert lines(tmp_path)[-1]["metrics"]["afterwards"] == 1
    assert copy.deepcopy(outer.pop_callback(MetricsBus))._session is None


def sliced(out, **options):
    def also(trainer, inputs):
        trainer.metrics.samples(prompt=inputs["x"], score=inputs["x"])

    trainer = stock.plain(out, {"slice_by": "source", "columns": ["source"]}, also=also, **options)
    trainer.train()
    return windows(trainer)[0], trainer.evaluate()


def sliced_with_each_loader(out):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "num_train_epochs": 2}
    torch.multiprocessing.set_start_method("fork", force=True)
    return [sliced(out, **options) for options in (workers, {"accelerator_config": {"split_batches": True}}, {})]


def test_slices_and_columns_reach_what_the_trainer_dropped(tmp_path):
    for train, evaluated in run_ranks(2, sliced_with_each_loader, tmp_path)[0]:
        assert_has(train, {"x/by_source/odd": 7, "x/by_source/even": 7})
        assert_has(evaluated, {"rows/by_source/odd": 7, "rows/by_source/even": 6}, "eval_")
    rows = lines(tmp_path, "samples", "eval")
    assert [(row["prompt"], row["source"]) for row in rows] == [
        (x["x"], x["source"]) for x in stock.numbers(range(1, 14))
    ]


@pytest.mark.parametrize("bus", [{"slice_by": "origin"}, {"columns": ["origin"]}])
def test_an_unknown_column_lists_the_known_ones(bus, tmp_path):
    trainer = stock.plain(tmp_path, bus, also=lambda trainer, inputs: trainer.metrics.samples(x=inputs["x"]))
    with pytest.raises(ValueError, match="'origin'; the known columns are labels, source, x"):
        trainer.evaluate()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"max_samples": -1}, "max_samples"),
        ({"max_chars": 0}, "max_chars"),
        ({"slice_by": ["a"]}, "slice_by"),
        ({"redact": "secret"}, "redact"),
        ({"correct": 1}, "correct"),
        ({"columns": "step"}, "'step'"),
        ({"sinks": [print]}, "write"),
        ({"diagnostics": ["speed"]}, "'speed'.*throughput"),
        ({"alerts": {"kl": 1}}, "'kl'.*kl_spike"),
        ({"alerts": {"kl_spike": "high"}}, "'kl_spike' is a number"),
        ({"alerts": False, "stop_on": "kl_spike"}, "turned off"),
    ],
)
def test_a_bad_setting_is_refused_at_once(options, says):
    with pytest.raises((TypeError, ValueError), match=says):
        MetricsBus(**options)


def test_misuse_is_named(tmp_path):
    with pytest.raises(TypeError, match="before the trainer"):
        type("Backwards", (Trainer, MetricsMixin), {})
    with pytest.raises(RuntimeError, match="flushed by its MetricsBus"):
        stock.plain(tmp_path).metrics.flush()
    with pytest.raises(ValueError, match="2 MetricsBus callbacks"):
        stock.plain(tmp_path, {}, callbacks=[MetricsBus()]).train()
