import resource
import signal
import threading

import pytest
from transformers import TrainerCallback

from metricsbus.sinks import dispatch
from tests.support import stock
from tests.support.ranks import run_ranks
from tests.support.runs import lines, notices, windows


class Collecting:
    def __init__(self, fault=lambda: None):
        self.steps, self.closed, self.fault = [], 0, fault

    def write(self, entry):
        self.fault()
        self.steps.append(entry.step)

    def close(self):
        self.closed += 1


EVERY_LOG = [1, 2, 3, 4, 5, 6, 7, 7]


def test_a_sink_that_raises_warns_once_and_spares_the_others(tmp_path):
    broken, sound = Collecting(lambda: 1 / 0), Collecting()
    with notices() as heard:
        stock.plain(tmp_path, {"sinks": [broken, sound]}, logging_steps=1).train()
    assert len(heard) == 1 and "Collecting raised ZeroDivisionError" in heard[0]
    assert [line["step"] for line in lines(tmp_path)] == sound.steps == EVERY_LOG and sound.closed == 1


def test_training_does_not_wait_for_a_stalled_sink_which_later_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "PATIENCE", 0.05)
    release, closed = threading.Event(), threading.Event()
    stalled = Collecting(release.wait)
    stalled.close = closed.set
    with notices() as heard:
        stock.plain(tmp_path, {"sinks": [stalled]}, logging_steps=1).train()
    assert len(heard) == 1 and "took more than" in heard[0]
    assert [line["step"] for line in lines(tmp_path)] == EVERY_LOG and stalled.steps == []
    release.set()
    assert closed.wait(60) and stalled.steps == EVERY_LOG


def test_the_record_is_written_before_a_reporter_runs_and_its_error_is_its_own(tmp_path):
    class Reporter(TrainerCallback):
        def on_log(self, *args, **kwargs):
            raise ConnectionError("the reporter's own")

    trainer = stock.plain(tmp_path, logging_steps=1)
    trainer.callback_handler.callbacks.insert(0, Reporter())
    with pytest.raises(ConnectionError):
        trainer.train()
    assert [line["metrics"]["rows"] for line in lines(tmp_path)] == [2]


def test_rows_whose_redaction_raises_are_withheld(tmp_path):
    def also(trainer, inputs):
        trainer.metrics.samples(prompt=[str(int(x)) for x in inputs["x"]])

    trainer = stock.plain(tmp_path, {"redact": lambda text: text * (1 // (int(text) % 2))}, also=also)
    with notices() as heard:
        assert trainer.evaluate()["eval_rows"] == 13
    assert len(heard) == 1 and [int(row["prompt"]) for row in lines(tmp_path, "samples")] == [1, 3, 5, 7, 9, 11, 13]


def with_a_full_disk(out):
    """A limit on file size fails a write part-way, as a full disk does."""

    class Disk(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (2, 5):
                assert len(lines(out)) == 1
                size = (out / "metricsbus" / "metrics.jsonl").stat().st_size
                resource.setrlimit(resource.RLIMIT_FSIZE, (size + 50 if state.global_step == 2 else -1, -1))

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    trainer = stock.plain(out, callbacks=[Disk()], logging_steps=1)
    trainer.pop_callback(next(type(c) for c in trainer.callback_handler.callbacks if "Printer" in type(c).__name__))
    with notices() as heard:
        trainer.train()
    return heard, len(windows(trainer))


def test_a_full_disk_warns_once_and_loses_nothing_once_there_is_room(tmp_path):
    [(heard, logged)] = run_ranks(1, with_a_full_disk, tmp_path)
    assert len(heard) == 1 and "cannot write to" in heard[0] and logged == 7
    assert [line["step"] for line in lines(tmp_path)] == EVERY_LOG


def sinks_by_rank(out):
    sink = Collecting()
    stock.plain(out, {"sinks": [sink]}).evaluate()
    return sink.steps


def test_only_the_main_process_writes(tmp_path):
    assert run_ranks(2, sinks_by_rank, tmp_path) == [[0], []] and len(lines(tmp_path)) == 1
