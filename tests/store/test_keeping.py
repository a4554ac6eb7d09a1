"""What a real run keeps, by its settings and by the state of its disk."""

import random
import threading
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from transformers import TrainerCallback

from metricsbus import load_run
from metricsbus.reader import open_run
from metricsbus.store import parquet, writer
from tests.promises.support import AfterStep
from tests.store import trainers
from tests.store.support import file_size_limit
from tests.store.trainers import TRAIN_ROWS, Witness, examples
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import lines, no_notices, notices, windows


def stored_text(out):
    """All that the Parquet files hold, spelled out."""
    return "".join(str(pq.read_table(path).to_pylist()) for path in Path(out).rglob("*.parquet"))


@pytest.mark.parametrize(
    ("name", "bus", "kept"),
    [
        ("dpo", {}, "text"),
        ("sft", {}, "numbers"),
        ("sft", {"keep": "text"}, "text"),
        ("grpo", {"keep": "numbers"}, "numbers"),
        ("grpo", {"max_samples": 0}, "numbers"),
        ("grpo", {"max_samples": 0, "keep": "text"}, "text"),
        ("dpo", {"keep": None}, None),
    ],
)
def test_keep_and_its_defaults(name, bus, kept, tmp_path):
    trainer = trainers.build(name, tmp_path, bus, max_steps=2)
    with no_notices():
        trainer.train()
    assert open_run(tmp_path).config["keep"] == kept
    if kept is None:
        with notices() as heard:
            assert load_run(tmp_path, "examples").empty and not stored_text(tmp_path)
        assert len(heard) == 1 and 'keep="text"' in heard[0] and lines(tmp_path, "samples")
        return
    trainers.assert_rows_give_the_logs(name, tmp_path)
    rows, stored = examples(tmp_path), stored_text(tmp_path)
    assert rows.prompt_id.notna().all() and ("prompt" in rows) == (kept == "text")
    assert {trainer.train_dataset[row]["prompt"] in stored for row in rows.dataset_row} == {kept == "text"}


def test_numbers_only_keeps_the_users_numbers_and_labels_and_none_of_their_text(tmp_path):
    def noting(completions, log_extra, **_):
        log_extra("note", ["private words"] * len(completions))
        log_extra("tries", [3] * len(completions))
        return [1.0] * len(completions)

    data = tiny.prompts(2).add_column("answer", ["private answer"] * 2)
    bus = {"keep": "numbers", "columns": ["answer", "number"], "slice_by": "source"}
    stock.grpo(tmp_path, bus, noting, data).evaluate()
    rows = examples(tmp_path).sort_values("number")
    assert rows[["number", "slice", "tries"]].values.tolist() == [[0, "x", 3]] * 2 + [[1, "y", 3]] * 2
    assert "private" not in stored_text(tmp_path) and set(rows.finish_reason) <= {"stop", "length"}


def test_text_is_whole_where_the_table_cuts_it_and_the_datasets_is_stored_once(tmp_path):
    trainer = trainers.build("dpo", tmp_path, {"max_chars": 2}, num_train_epochs=3, save_strategy="epoch")
    trainer.train()
    given = {
        row[name].removesuffix("<eos>") for row in trainer.train_dataset for name in ("prompt", "chosen", "rejected")
    }
    assert sorted(pd.read_parquet(tmp_path / "metricsbus/texts").text) == sorted(given)
    rows = examples(tmp_path)
    assert len(rows) == 3 * TRAIN_ROWS and {*rows.prompt, *rows.chosen, *rows.rejected} == given
    assert pd.read_parquet(tmp_path / "metricsbus/examples").prompt.isna().all()
    assert any("characters cut" in row["prompt"] for row in lines(tmp_path, "samples"))


def test_a_row_whose_redaction_fails_keeps_its_numbers_and_no_text(tmp_path):
    def redact(text):
        if "hhh" in text:
            raise ValueError(text)
        return text.replace("ggg", "[gone]")

    data = Dataset.from_list([{"prompt": "ab:", "chosen": text, "rejected": "c"} for text in ("aggg", "bhhh")])
    with notices() as heard:
        stock.dpo(tmp_path, {"redact": redact}, data).evaluate()
    assert len(heard) == 1 and "withheld" in heard[0] and "hhh" not in heard[0]
    redacted, withheld = examples(tmp_path).itertuples()
    assert redacted.chosen == "a[gone]" and pd.isna(withheld.prompt) and withheld.chosen_length == 5
    assert redacted.prompt_id == withheld.prompt_id and not {"ggg", "hhh"} & set(stored_text(tmp_path).split("'"))
    trainers.assert_rows_give_the_logs("dpo", tmp_path)


def test_past_the_budget_text_stops_with_one_warning_and_stays_stopped_after_a_resume(tmp_path):
    def train(steps, resume):
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": steps}
        with notices() as heard:
            trainers.build("grpo", tmp_path, {"disk_budget_gb": 25e-6}, **saving).train(resume)
        assert len(heard) == 1 and "disk budget of 2.5e-05 GB" in heard[0]
        with notices() as heard:
            rows = load_run(tmp_path, "examples")
        return rows, heard

    rows, heard = train(5, None)
    stop = rows[rows.completion.isna()].step.min()
    assert 1 < stop < 5 and heard == [
        f"metricsbus: The disk budget ran out at step {stop}, so later examples may have numbers only."
    ]
    rows, again = train(7, True)
    assert again == heard and list(rows.completion.isna()) == list(rows.prompt.isna()) == list(rows.step >= stop)
    assert list(rows.groupby("step").reward.mean()) == pytest.approx(
        list(load_run(tmp_path).query("key == 'reward'").value)
    )


def test_a_stuck_disk_holds_up_no_step_and_what_is_dropped_is_counted(tmp_path, monkeypatch):
    stuck, free, write = threading.Event(), threading.Event(), parquet.write_part

    def write_once_free(*args):
        stuck.set()
        free.wait()
        write(*args)

    monkeypatch.setattr(parquet, "write_part", write_once_free)
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.0)
    monkeypatch.setattr(writer, "GATHER_SECONDS", 0.0)
    monkeypatch.setattr(writer, "MAX_QUEUED_BYTES", 8_000)
    trainer = trainers.build("grpo", tmp_path, {}, witness := Witness(), max_steps=12)
    # The disk comes back only after the last step, so a step that waited for it would hang.
    trainer.add_callback(AfterStep(lambda step: free.set() if step == 12 else stuck.wait()))
    with notices() as heard:
        trainer.train()
    with notices() as read:
        kept = len(load_run(tmp_path, "examples"))
    lost = len(witness.seen) - kept
    assert kept > 0 and lost > 0 and len(windows(trainer)) == 12
    assert len(heard) == 2 and "cannot keep up" in heard[0] and f"{lost} examples are missing" in heard[1]
    assert len(read) == 1 and f"{lost} examples were lost" in read[0]


def test_a_full_disk_ends_no_run_and_the_reader_is_told_what_it_refused(tmp_path):
    trainer = trainers.build("dpo", tmp_path, {"max_samples": 0}, logging_strategy="no")
    with notices() as heard, file_size_limit(4_000):
        assert trainer.train().global_step == 8
    assert any(f"{2 * TRAIN_ROWS} examples are missing" in message for message in heard)
    assert not [path for path in tmp_path.glob("metricsbus/*/*") if path.parent.name != "journals"]
    trainer.evaluate()
    with notices() as read:
        assert set(load_run(tmp_path, "examples").split) == {"eval"}
    assert any(f"{2 * TRAIN_ROWS} examples were lost because the disk refused them" in message for message in read)


def resident_mib_at_each_save(out):
    rng, found = random.Random(0), []

    class Measure(TrainerCallback):
        def on_save(self, *args, **kwargs):
            found.append(int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024)

    def record(trainer, inputs):
        trainer.metrics.samples(completion=[rng.randbytes(4_096).hex(" ", 3) for _ in inputs["x"]])

    sizes = {"per_device_train_batch_size": 32, "max_steps": 600, "save_strategy": "steps", "save_steps": 20}
    stock.plain(out, {}, stock.numbers(range(32)), also=record, callbacks=[Measure()], **sizes).train()
    return found


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the resident size from /proc")
def test_the_writers_memory_does_not_grow_with_the_run(tmp_path):
    [resident] = run_ranks(1, resident_mib_at_each_save, tmp_path)
    # The last 400 steps store 117 MiB of text. The first 200 include a merge.
    assert max(resident[10:]) - max(resident[:10]) < 30, resident
    assert len(examples(tmp_path, columns="step")) == 600 * 32
