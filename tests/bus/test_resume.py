import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from transformers import TrainerCallback

from metricsbus import load_run
from tests.support import stock, tiny
from tests.support.ranks import context, run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows

SAMPLES = Path(__file__).parent.parent / "formats" / "1"
UNREPEATABLE = ("throughput/", "time/", "loss", "grad_norm")
SAVING = {"save_strategy": "steps", "save_steps": 2}


def dpo(out, size, resume=None, bus={}):  # noqa: B006
    # Before transformers 5, CPU ranks cannot load an optimizer's state.
    options = SAVING | {"per_device_train_batch_size": size, "logging_steps": 3, "save_only_model": True}
    trainer = stock.dpo(out, bus, tiny.pairs(23), **options)
    with no_notices():
        trainer.train(resume)
    return [{key: x for key, x in log.items() if not key.startswith(UNREPEATABLE)} for log in windows(trainer)]


def test_the_open_window_and_totals_resume_onto_other_ranks(tmp_path):
    whole = run_ranks(2, dpo, tmp_path, 3)[0]
    steps, rows = [line["step"] for line in lines(tmp_path)], lines(tmp_path, "samples")
    assert [log["step"] for log in whole] == [3, 4]
    state = tmp_path / "checkpoint-2" / "trainer_state.json"  # old transformers takes its batch size from here
    for ranks, size in ((3, 2), (1, 6)):
        state.write_text(json.dumps(json.loads(state.read_text()) | {"train_batch_size": size}))
        first, last = run_ranks(ranks, dpo, tmp_path, size, str(tmp_path / "checkpoint-2"))[0]
        assert_has(first, whole[0])
        assert_has(last, {key: x for key, x in whole[1].items() if key != "num_tokens"})  # one rank needs no filler
        assert [line["step"] for line in lines(tmp_path)] == steps
        again = lines(tmp_path, "samples")
        assert [(row["step"], row["chosen"]) for row in again] == [(row["step"], row["chosen"]) for row in rows]


def sixteen_a_step(out, bus, resume=None):
    data = tiny.pairs(4).map(lambda _: {"prompt": "abc:", "chosen": "abc", "rejected": "def"})
    trainer = stock.dpo(out, bus, data, per_device_train_batch_size=1, logging_steps=1, **SAVING)
    trainer.train(resume)
    return [log["num_tokens"] for log in windows(trainer)]


@pytest.mark.parametrize(("before", "after", "expected"), [({}, {}, 48), (None, {}, 48), ({}, {"resume": False}, 16)])
def test_num_tokens_goes_on_even_from_a_checkpoint_made_without_the_bus(before, after, expected, tmp_path):
    sixteen_a_step(tmp_path, before)
    with no_notices():
        assert sixteen_a_step(tmp_path, after, str(tmp_path / "checkpoint-2")) == [16, 32, expected, expected + 16]


def test_a_window_cut_short_by_the_end_of_a_run_is_whole_once_it_goes_on(tmp_path):
    options = {"logging_steps": 4, "restore_callback_states_from_checkpoint": True} | SAVING
    stock.plain(tmp_path, max_steps=2, **options).train()
    assert [(line["step"], line["metrics"].get("rows")) for line in lines(tmp_path)] == [(2, 4), (2, None)]
    stock.plain(tmp_path, max_steps=4, **options).train(resume_from_checkpoint=True)
    assert [(line["step"], line["metrics"].get("rows")) for line in lines(tmp_path)] == [(4, 8), (4, None)]


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda text: text[:40], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"states": [[', '"states": [[1, '), "is damaged"),
        (lambda text: text.replace('"format": 3', '"format": 4'), "has format 4"),
    ],
)
def test_unreadable_state_is_named_and_training_resumes(damage, says, tmp_path):
    stock.plain(tmp_path, **SAVING).train()
    state = tmp_path / "checkpoint-6" / "metricsbus_state.json"
    state.write_text(damage(state.read_text()))
    trainer = stock.plain(tmp_path, **SAVING)
    with notices() as heard:
        trainer.train(str(state.parent))
    assert len(heard) == 1 and f"{state} {says}" in heard[0] and windows(trainer)[0]["rows"] == 1


def test_a_checkpoint_holds_only_redacted_text(tmp_path):
    def also(trainer, inputs):
        trainer.metrics.samples(prompt="a secret")

    bus = {"redact": lambda text: text.replace("secret", "[hidden]") + "!"}
    stock.plain(tmp_path, bus, also=also, **SAVING).train()
    stock.plain(tmp_path, bus, also=also, **SAVING).train(str(tmp_path / "checkpoint-2"))
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [row["prompt"] for row in lines(tmp_path, "samples")] == ["a [hidden]!"] * 13


def recording_everything(trainer, inputs):
    """What made the samples in tests/formats/1."""
    trainer.metrics.histogram("spread", inputs["x"])
    trainer.metrics.std("deviation", inputs["x"])
    trainer.metrics.min("nothing", inputs["x"], mask=inputs["x"] < 0)
    trainer.metrics.mean("scalar", 2.0)
    trainer.metrics.samples(prompt=[f"<b>{x:g}</b>" for x in inputs["x"].tolist()], completion="é", score=inputs["x"])


def test_format_1_still_opens_whole(tmp_path):
    def run(resume=None):
        trainer = stock.plain(tmp_path, {"slice_by": "source"}, also=recording_everything, **SAVING)
        with no_notices():
            trainer.train(resume)
        return {key: x for key, x in windows(trainer)[0].items() if not key.startswith(UNREPEATABLE)}

    whole = run()
    shutil.copy(SAMPLES / "metricsbus_state.json", tmp_path / "checkpoint-2")
    assert run(str(tmp_path / "checkpoint-2")) == pytest.approx(whole)
    assert len(lines(tmp_path, "samples")) == len(load_run(SAMPLES, "samples")) == 13
    stored = lines(SAMPLES)[0]
    assert_has(stored["metrics"], {key: x for key, x in whole.items() if key != "step"})
    assert stored["histograms"] == lines(tmp_path)[0]["histograms"]
    assert len(load_run(SAMPLES)) > 0


def killable(out, started):
    class Started(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            started.set()

    def whole(folder):
        try:
            return json.loads((folder / "trainer_state.json").read_text())["global_step"]
        except (OSError, ValueError):
            return 0

    latest = max(out.glob("checkpoint-*"), key=whole, default=None)
    options = {"max_steps": 150, "logging_steps": 2, "save_strategy": "steps", "save_steps": 7, "num_train_epochs": 99}
    trainer = stock.plain(
        out, data=stock.numbers(range(12)), also=recording_everything, callbacks=[Started()], **options
    )
    trainer.train(str(latest) if latest and whole(latest) else None)


def test_after_kill_9_the_record_loads_and_a_resume_neither_repeats_nor_loses_a_step(tmp_path):
    rng, killed = random.Random(0), 0
    for delay in [*(rng.uniform(0.02, 0.2) for _ in range(6)), None]:
        started = context.Event()
        process = context.Process(target=killable, args=(tmp_path, started))
        process.start()
        assert started.wait(120)
        if delay is not None:
            time.sleep(delay)
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL)
        process.join(120)
        killed += process.exitcode == -signal.SIGKILL
        if (tmp_path / "metricsbus" / "metrics.jsonl").exists():
            load_run(tmp_path)
    assert killed and process.exitcode == 0 and not multiprocessing.active_children()
    logged = [(line["step"], line["metrics"]["rows"]) for line in lines(tmp_path) if "rows" in line["metrics"]]
    assert logged == [(step, 4) for step in range(2, 151, 2)]
    assert [row["step"] for row in lines(tmp_path, "samples")] == [step for step, _ in logged for _ in range(4)]
