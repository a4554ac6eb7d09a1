"""A run that is saved and stopped at any callback event, then resumed, equals one that never stopped."""

import os
import random
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from transformers import PrinterCallback, TrainerCallback

from metricsbus import load_run
from metricsbus.recording import window
from tests.bus.cluster_job import with_rows
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows

EVENTS = (
    *("on_train_begin", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_pre_optimizer_step"),
    *("on_optimizer_step", "on_step_end", "on_log", "on_prediction_step", "on_evaluate", "on_save", "on_epoch_end"),
)
UNREPEATABLE = ("throughput/", "time/", "step_time", "loss", "grad_norm", "train_", "total_flos", "learning_rate")


class Killed(BaseException):
    pass


class Interrupt(TrainerCallback):
    """Saves the ``number``-th time that ``event`` comes. Then it kills the run, or stops it as a JIT save does."""

    def __init__(self, trainer, event, number, kills):
        self.trainer, self.left, self.kills, self.step = trainer, number, kills, None
        setattr(self, event, self.count)

    def count(self, args, state, control, **_):
        self.left -= 1
        if self.left == 0:
            self.step = state.global_step
            self.trainer._save_checkpoint(self.trainer.model, trial=None)
            if self.kills:
                raise Killed
            control.should_training_stop, control.should_save = True, False


def build(method, out):
    """Six steps of two microbatches in two epochs, with a log, an evaluation and a checkpoint after some."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"gradient_accumulation_steps": 2, "max_steps": 6, "logging_steps": 3, "save_only_model": True}
    options |= {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 3}
    options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    if method == "dpo":
        trainer = stock.dpo(out, {"slice_by": "source"}, tiny.pairs(12 * ranks), tiny.pairs(4, 1), **options)
    else:  # TRL shuffles a second epoch otherwise after a resume
        trainer = stock.grpo(
            out, data=tiny.prompts(6 * ranks), evals=tiny.prompts(2, 1), shuffle_dataset=False, **options
        )
    trainer.remove_callback(PrinterCallback)
    return trainer


def outcome(out):
    logs = {line["step"]: line for line in lines(out, split="train") if "loss" in line["metrics"]}
    examples = load_run(out, "examples").query("split == 'train'")
    columns = [name for name in ("step", "prompt", "chosen", "completion", "group") if name in examples]
    tables = [(row["step"], row["prompt"]) for row in lines(out, "samples", "train")]
    return logs, sorted(map(tuple, examples[columns].to_numpy().tolist())), tables


def barrier():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def interrupted(method, out, event, number, kills):
    """The step of the checkpoint that the run was resumed from."""
    trainer = build(method, out)
    trainer.add_callback(interrupt := Interrupt(trainer, event, number, kills))
    try:
        trainer.train()
    except Killed:
        assert kills
    barrier()
    build(method, out).train(str(out / f"checkpoint-{interrupt.step}"))
    barrier()
    return interrupt.step


def scenarios(seed, count):
    """The events in a random order, each at a random one of its first occurrences."""
    rng = random.Random(seed)
    most = {"on_train_begin": 1, "on_epoch_begin": 2, "on_epoch_end": 1, "on_log": 2, "on_evaluate": 1, "on_save": 1}
    most |= {"on_prediction_step": 1}
    events = [*rng.sample(EVENTS, len(EVENTS)), *rng.choices(EVENTS[2:7], k=count)][:count]
    return [
        (rng.choice(["dpo", "grpo"]), event, rng.randint(1, most.get(event, 5)), rng.random() < 0.5) for event in events
    ]


def run_all(out, cases):
    warnings.simplefilter("ignore", FutureWarning)
    with no_notices():
        for method in ("dpo", "grpo"):
            build(method, out / method).train()
        return [interrupted(method, out / str(n), *rest) for n, (method, *rest) in enumerate(cases)]


def compare(out, cases, steps, same_tables):
    whole = {method: outcome(out / method) for method in ("dpo", "grpo")}
    for number, (case, step) in enumerate(zip(cases, steps, strict=True)):
        (logs, examples, tables), (whole_logs, whole_examples, whole_tables) = (
            outcome(out / str(number)),
            whole[case[0]],
        )
        assert examples == whole_examples, case
        key = "rewards/margins" if case[0] == "dpo" else "reward"
        assert sum(log["counts"][key] for log in logs.values()) == len(examples), case
        assert logs[6]["metrics"]["num_tokens"] == whole_logs[6]["metrics"]["num_tokens"], case
        if (case[1], step) == ("on_step_end", 3):  # saved before that step's log, which the Trainer does not make up
            continue
        assert logs.keys() == whole_logs.keys(), case
        assert tables == whole_tables or not same_tables, case
        for at, log in whole_logs.items():
            expected = {name: x for name, x in log["metrics"].items() if not name.startswith(UNREPEATABLE)}
            found = {name: logs[at]["metrics"].get(name) for name in expected}
            assert found == pytest.approx(expected, rel=1e-5, abs=1e-6), case


@pytest.mark.trl_latest
def test_on_one_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(window, "MAX_HELD", 1000)  # so that values are also reduced within a step
    cases = [*scenarios(seed=0, count=12), ("dpo", "on_step_begin", 5, False), ("grpo", "on_optimizer_step", 5, False)]
    compare(tmp_path, cases, run_all(tmp_path, cases), same_tables=True)


@pytest.mark.trl_latest
@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_on_two_ranks(seed, tmp_path):
    cases = [*scenarios(seed, count=2 if seed == 1 else 12), ("dpo", "on_pre_optimizer_step", 3, True)]
    compare(tmp_path, cases, run_ranks(2, run_all, tmp_path, cases, timeout=800)[0], same_tables=False)


def counting(out, first, steps):
    """An epoch of the 16 numbers from ``first`` on takes two steps."""
    options = {"per_device_train_batch_size": 8 // int(os.environ.get("WORLD_SIZE", 1)), "save_only_model": True}
    return stock.plain(out, data=stock.numbers(range(first, first + 16)), max_steps=steps, **options)


def saved_in_the_third_step(out):
    """On two ranks, this made tests/formats/3/mid_step."""
    trainer = counting(out, 1, steps=3)
    trainer.add_callback(Interrupt(trainer, "on_pre_optimizer_step", 3, kills=False))
    trainer.train()


def test_the_sample_of_format_3_with_a_file_for_each_rank_resumes(tmp_path):
    saved_in_the_third_step(tmp_path / "first")
    checkpoint = tmp_path / "first" / "checkpoint-2"
    shutil.copytree(Path(__file__).parents[1] / "formats/3/mid_step", checkpoint, dirs_exist_ok=True)
    trainer = counting(tmp_path / "second", 101, steps=4)
    with no_notices():
        trainer.train(str(checkpoint))
    assert_has(windows(trainer)[0], {"rows": 32, "x": (8.5 + 108.5) / 2})


def saved_at_different_events(out):
    trainer = build("dpo", out)
    event = ("on_pre_optimizer_step", "on_optimizer_step")[trainer.args.process_index]
    trainer.add_callback(Interrupt(trainer, event, 3, kills=False))
    trainer.train()


@pytest.mark.trl_latest
def test_the_ranks_files_resume_onto_one_rank_and_a_missing_one_is_named(tmp_path):
    run_ranks(2, saved_at_different_events, tmp_path)
    checkpoint = tmp_path / "checkpoint-2"

    def resume():
        with notices() as said:
            build("dpo", tmp_path).train(str(checkpoint))
        logs, examples, _ = outcome(tmp_path)
        return [log["counts"]["rewards/margins"] for log in logs.values()], len(examples), said

    assert resume() == ([8 + 8 + 4, 12], 32, [])
    (checkpoint / "metricsbus_rank_1.json").unlink()
    counts, stored, [said] = resume()
    assert (counts, stored) == ([4 + 4 + 4, 12], 32) and "metricsbus_rank_1.json is missing" in said


def saved_at_the_start(out):
    def trainer():
        return stock.plain(out, also=with_rows, save_only_model=True, data=stock.numbers(range(8)))

    first = trainer()
    first.add_callback(Interrupt(first, "on_train_begin", 1, kills=True))
    with pytest.raises(Killed):
        first.train()
    barrier()
    trainer().train(str(out / "checkpoint-0"))


def test_a_checkpoint_before_the_first_step_leaves_no_gap(tmp_path):
    run_ranks(2, saved_at_the_start, tmp_path)
    with no_notices():
        assert sorted(load_run(tmp_path, "examples").x) == list(range(8))
