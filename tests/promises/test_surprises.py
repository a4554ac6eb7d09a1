"""No hang, no moved weight and no late error; and a wrong argument is named at once."""

import copy
import gc
import os
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from transformers import Trainer, TrainerCallback

from metricsbus import MetricsBus, Recorder, current, load_run
from tests.promises.support import AfterStep, Keeping, alerts, constant
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, notices, weights, windows


class Measuring(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        current().mean("x", inputs["x"])
        current().samples(x=inputs["x"])
        return super().compute_loss(model, inputs, *args, **kwargs)


def with_a_bus_on_rank_0(out):
    stock.plain(out, {} if os.environ["RANK"] == "0" else None, kind=Measuring, logging_steps=1).train()


@pytest.mark.slow
def test_a_bus_on_rank_0_alone_is_an_error_that_says_what_to_do(tmp_path):
    with pytest.raises(AssertionError, match="every rank"):
        run_ranks(2, with_a_bus_on_rank_0, tmp_path, timeout=120)


class Noisy(torch.utils.data.Dataset):
    """Each read draws from the dataset's own generator and from the global ones."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        noise = self.rng.normal() + np.random.normal() + torch.randn(()).item()
        return {"x": index + noise, "labels": 1.0, "source": "odd" if index % 2 else "even"}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_draws_random_numbers_trains_to_the_same_weights(workers, tmp_path):
    def trained(bus):
        options = {"dataloader_num_workers": workers, "num_train_epochs": 2, "learning_rate": 0.1}
        trainer = stock.plain(tmp_path, bus, Noisy(), kind=Measuring, **options)
        with notices() as heard:
            trainer.train()
        return weights(trainer.model), windows(trainer), heard

    bare, _, _ = trained(None)
    ours, [log], heard = trained({"slice_by": "source", "columns": ["source"]})
    assert ours == bare
    assert {"x/by_source/odd", "x/by_source/even"} <= log.keys() and not heard


@pytest.mark.parametrize("bus", [{"slice_by": "source"}, {"columns": ["source"]}], ids=str)
@pytest.mark.parametrize("sets", ["one", "several"])
def test_a_column_that_only_the_training_set_has_is_named_before_the_first_step(bus, sets, tmp_path):
    lacking = tiny.pairs(3).remove_columns("source")
    evals = lacking if sets == "one" else {"whole": tiny.pairs(3), "lacking": lacking}
    trainer, early = stock.dpo(tmp_path, bus, evals=evals, eval_strategy="epoch"), []

    class Listening(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 0:
                early.extend(str(warning.message) for warning in caught if "'source'" in str(warning.message))

    trainer.add_callback(Listening())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert len(early) == sum("'source'" in str(warning.message) for warning in caught) == 1
    assert lines(tmp_path, split="eval" if sets == "one" else "eval_lacking")
    assert "source" in load_run(tmp_path, "samples") or "rewards/margins/by_source/x" in windows(trainer)[0]


@pytest.mark.parametrize("make", [stock.plain, stock.dpo], ids=["plain", "dpo"])
def test_a_callback_may_copy_the_trainer(make, tmp_path):
    copies = []
    trainer = make(tmp_path, {}, max_steps=2, logging_steps=2, per_device_train_batch_size=2)
    trainer.add_callback(AfterStep(lambda step: copies.append(copy.deepcopy(trainer))))
    trainer.train()
    assert [weights(one.model) for one in copies] == [weights(trainer.model)] * 2
    key = "x" if make is stock.plain else "rewards/margins"
    assert lines(tmp_path)[0]["counts"][key] == 4

    # The copy is a trainer of its own: it evaluates its own model, and leaves the original's record alone.
    before, twin = lines(tmp_path), copies[0]
    twin.args.output_dir = str(tmp_path / "twin")
    for parameter in twin.model.parameters():
        parameter.data.zero_()
    assert twin.evaluate()["eval_loss"] != pytest.approx(make(tmp_path / "bare", None).evaluate()["eval_loss"])
    assert lines(tmp_path) == before


@pytest.mark.parametrize("make", [stock.plain, stock.dpo, stock.grpo], ids=["plain", "dpo", "grpo"])
def test_a_bus_that_is_kept_does_not_keep_the_model(make, tmp_path):
    bus = MetricsBus()
    trainer = make(tmp_path, None, max_steps=1, **{"kind": Measuring} if make is stock.plain else {})
    trainer.add_callback(bus)
    trainer.train()
    trainer.evaluate()
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None
    again = stock.plain(tmp_path / "again", callbacks=[bus])
    assert again.evaluate()["eval_x"] == 7 and lines(tmp_path / "again")


@pytest.mark.parametrize(("before", "after", "value"), [("mean", "max", 1), ("histogram", "sum", 4), ("sum", "std", 0)])
def test_a_key_whose_reduction_changes_across_a_resume_starts_afresh(before, after, value, tmp_path):
    def trainer_with(reduction, number):
        def also(trainer, inputs):
            getattr(trainer.metrics, reduction)("changed", torch.full_like(inputs["x"], number))

        return stock.plain(tmp_path, also=also, max_steps=4, save_strategy="steps", save_steps=2)

    trainer_with(before, 50).train()
    trainer = trainer_with(after, 1)
    with notices() as heard:
        trainer.train(str(tmp_path / "checkpoint-2"))
    assert_has(windows(trainer)[0], {"changed": value, "rows": 8})
    assert len(heard) == 1 and "'changed'" in heard[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("alerts", "off"), ("alerts", ["kl"]), ("alerts", 0.5), ("resume", "path"), ("sinks", "wandb")),
        *(("sinks", ["wandb"]), ("columns", 3), ("columns", [3]), ("audit", "no"), ("console", "false")),
        *(("keep", "all"), ("keep", True), ("stop_on", True), ("diagnostics", 1), ("diagnostics", "off")),
        *(("max_samples", "8"), ("max_chars", 1.5), ("adapter", "grpo"), ("redact", True)),
    ],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        MetricsBus(**{name: value})


def test_a_recorder_given_a_column_in_the_accelerators_place_says_so():
    with pytest.raises(TypeError, match="accelerator"):
        Recorder("source")


@pytest.mark.parametrize(("listed", "raised"), [(["kl_spike"], set()), (["kl_spike", "no_signal"], {"no_signal"})])
def test_a_list_of_alerts_turns_the_others_off_and_none_means_no_columns(listed, raised, tmp_path):
    bus = {"alerts": listed, "columns": None, "sinks": None, "stop_on": None}
    stock.grpo(tmp_path, bus, constant("flat", 0.0), logging_steps=1).train()
    assert alerts(tmp_path).keys() == raised


def test_steps_do_not_wait_for_a_slow_sink(tmp_path):
    last_step, in_time = threading.Event(), []

    class Slow(Keeping):
        def write(self, entry):
            in_time.append(last_step.wait(5))
            super().write(entry)

    sink, ending = Slow(), AfterStep(lambda step: last_step.set() if step == 7 else None)
    stock.plain(tmp_path, {"sinks": [sink]}, callbacks=[ending], logging_steps=1).train()
    assert all(in_time) and [entry.step for entry in sink.entries] == [1, 2, 3, 4, 5, 6, 7, 7]


@pytest.mark.parametrize("verb", ["write", "close"])
def test_a_sink_that_exits_is_named_and_nothing_waits_for_it(verb, tmp_path):
    def leave(*_):
        raise SystemExit(1)

    sound = Keeping()
    with notices() as heard:
        stock.plain(tmp_path, {"sinks": [type("Leaving", (Keeping,), {verb: leave})(), sound]}, logging_steps=1).train()
    assert len(heard) == 1 and "Leaving raised SystemExit" in heard[0]
    assert len(sound.entries) == len(lines(tmp_path)) == 8
