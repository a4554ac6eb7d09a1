"""The record on a cluster's storage: odd mounts, a small budget, many ranks, stale locks and lost files."""

import json
import random
import subprocess
import sys
import threading
import time
import zlib
from contextlib import contextmanager

import pytest

from metricsbus import load_run
from metricsbus.common.notices import Notices
from metricsbus.store import file_list, journal, lines, shard, tables
from metricsbus.store.budget import Budget
from metricsbus.store.facts import facts_path, heartbeat_path
from metricsbus.store.folder import read_manifest
from metricsbus.store.record import Record, Resume
from tests.promises.support import AfterStep, constant, spelling_grpo
from tests.store.mount import OBJECT_STORE, mounted
from tests.store.support import Process, entry, file_lines
from tests.support import stock, tiny
from tests.support.runs import no_notices, notices, windows

SAVING = {"max_steps": 4, "logging_steps": 2, "save_strategy": "steps", "save_steps": 3}


def with_tables(out, bus, **config):
    def also(trainer, inputs):
        trainer.metrics.samples(prompt=[f"row {x}" for x in inputs["x"]])

    return stock.plain(out, bus, also=also, **SAVING | config)


def gaps(folder):
    return journal.gaps(folder / "metricsbus", read_manifest(folder / "metricsbus").ancestry)


@pytest.mark.parametrize("refuses", [OBJECT_STORE, ("append",), ("replace", "rename")])
def test_a_mount_that_lacks_something_gets_one_warning_before_the_first_step(tmp_path, refuses, recwarn):
    before_step = []
    trainer = with_tables(tmp_path, {})
    record_rows = trainer.also
    trainer.also = lambda inputs: before_step.append(len(recwarn)) or record_rows(inputs)
    with mounted(tmp_path / "metricsbus", refuses):
        assert trainer.train().global_step == 4
    [(position, message)] = [(n, str(w.message)) for n, w in enumerate(recwarn) if "metricsbus:" in str(w.message)]
    assert position < before_step[0] and "directory=" in message
    assert ("cannot append" in message, "rename" in message) == ("append" in refuses, "rename" in refuses)
    assert len(list(tmp_path.glob("metricsbus/unfinished/*"))) <= 2  # the probe's files, where nothing can be deleted


def test_with_a_directory_a_run_on_such_a_mount_is_recorded_and_resumes(tmp_path):
    out, bus = tmp_path / "out", {"directory": tmp_path / "scratch"}
    whole = with_tables(tmp_path / "whole", {})
    whole.train()
    # The Trainer's own files go straight to their names.
    with mounted(out, ("append", "replace", "rename")), no_notices():
        with_tables(out, bus).train()
        (resumed := with_tables(out, bus)).train(str(out / "checkpoint-3"))
    assert not (out / "metricsbus").exists() and windows(resumed)[-1]["x"] == windows(whole)[-1]["x"]
    for table in ("samples", "examples"):
        found, expected = (
            load_run(tmp_path / name, table, columns=["step", "prompt"]) for name in ("scratch", "whole")
        )
        assert found.equals(expected)


@pytest.mark.parametrize("logs", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_the_budget_bounds_all_the_text_of_a_run(tmp_path, logs):
    rng, budget = random.Random(0), 200_000

    def rollout(prompts, trainer):
        tokenizer = trainer.processing_class
        said = [tokenizer(rng.randbytes(500).hex())["input_ids"] for _ in prompts]
        return {"prompt_ids": [stock.encoded(tokenizer, x) for x in prompts], "completion_ids": said, "logprobs": None}

    config = {"max_steps": logs, "max_completion_length": 1000}
    bus = {"disk_budget_gb": budget / 1e9}
    with notices() as heard:
        spelling_grpo(tmp_path, bus, tiny.prompts(4), constant("one", 1.0), rollout, **config).train()
    rows = file_lines(tmp_path / "metricsbus", "samples")
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1_000_000
    assert sum(len(json.dumps(row, separators=(",", ":"))) for row in rows if "completion" in row) <= budget / 4
    assert len(rows[0]["completion"]) == 1000 and {row["step"] for row in rows} == set(range(1, logs + 1))
    assert sum("disk budget" in message for message in heard) == (logs == 60)


def test_tables_lose_their_token_views_then_their_text_and_a_resume_keeps_count(tmp_path):
    row = {"prompt_id": "p", "reward": 1.0, "completion": "c" * 1000, "tokens": {"completion": {"text": ["c"] * 1000}}}
    resume, budget, folder = None, Budget.of(25e-6, has_tables=True, has_examples=False), tmp_path / "metricsbus"
    for steps in (range(1, 6), range(6, 30)):
        record = Record(tmp_path, Notices(), budget)
        attempt = record.begin_training({}, resume)
        with notices() as heard:
            for step in steps:
                record.write(entry(step, samples=[row]))
            window = record.save_window(["w" * 3000], step)
            resume = Resume(step, record.ancestry())
            record.close()
        assert (len(heard), window is None) == ((0, False) if step == 5 else (1, True))
    rows = file_lines(folder, "samples")
    views, texts = ([row["step"] for row in rows if name in row] for name in ("tokens", "completion"))
    # Lines take 5,147 bytes with a view and 1,112 without, or a digit more, and the window 3,038.
    assert views == [1, 2] and texts == list(range(1, 13))
    assert [(row["prompt_id"], row["reward"]) for row in rows] == [("p", 1.0)] * 29
    assert [sentence.split(",")[0] for sentence in journal.table_gaps(folder, attempt.manifest.ancestry)] == [
        "From step 3 on",
        "From step 13 on",
    ]


def test_the_training_thread_writes_no_table(tmp_path):
    with mounted(tmp_path) as operations:
        with_tables(tmp_path, {}).train()
    for file in ("samples.jsonl", "windows/"):
        threads = {one.thread for one in operations if file in one.path and one.name in ("append", "write")}
        assert threads and threading.current_thread() not in threads


def test_a_disk_that_hangs_on_tables_holds_up_no_step_and_what_is_dropped_is_counted(tmp_path, monkeypatch):
    free, append = threading.Event(), lines.append

    def append_once_free(path, data):
        assert path.name != "samples.jsonl" or free.wait(60)
        append(path, data)

    monkeypatch.setattr(lines, "append", append_once_free)
    monkeypatch.setattr(tables, "MAX_QUEUED", 2)
    trainer = with_tables(tmp_path, {}, max_steps=6, logging_steps=1, save_strategy="no")
    trainer.add_callback(AfterStep(lambda step: step == 6 and free.set()))
    with notices() as heard:
        trainer.train()
    kept = {row["step"] for row in file_lines(tmp_path / "metricsbus", "samples")}
    assert kept - {6} == {1, 2} and len(heard) == 1 and f"{6 - len(kept)} sampled tables" in heard[0]
    assert gaps(tmp_path) == [
        f"{6 - len(kept)} sampled tables were lost because writing could not keep up with training."
    ]


def test_a_resume_writes_only_the_lines_that_it_cuts(tmp_path):
    first = Process(tmp_path).train().steps(20)
    checkpoint, path = first.save(), tmp_path / "metricsbus/samples.jsonl"
    kept = path.read_bytes()
    first.steps(2).close()
    whole, inode = path.read_bytes(), path.stat().st_ino
    Process(tmp_path).train(checkpoint).close()
    assert (path.read_bytes(), path.stat().st_ino) == (kept, inode)
    assert kept + (tmp_path / "metricsbus/superseded/1/samples.jsonl").read_bytes() == whole


def test_facts_and_heartbeats_follow_their_attempt(tmp_path):
    first = Process(tmp_path).train().steps(1)
    checkpoint, folder = first.save(), tmp_path / "metricsbus"
    files = [path_of(folder, checkpoint["ancestry"][0]["attempt"]) for path_of in (facts_path, heartbeat_path)]
    for file in files:
        file.write_text('{"format":3}\n')
    first.close()
    Process(tmp_path).train().close()
    assert all((folder / "superseded/1/journals" / file.name).exists() and not file.exists() for file in files)
    Process(tmp_path).train(checkpoint).close()
    assert all(file.exists() for file in files)


def operations_of_a_run(folder, ranks):
    """Three rounds of writing, a resume from the second, and a fourth."""
    with mounted(folder) as operations:
        first = Process(folder, ranks=ranks).train()
        checkpoints = [first.steps(1).save() for _ in range(3)]
        first.close()
        last = Process(folder, ranks=ranks).train(checkpoints[1]).steps(1).close()
    rows = load_run(folder, "examples")
    assert sorted(zip(rows.tag, rows.prompt, strict=True)) == [(tag, f"prompt {tag % 5}") for tag in last.examples]
    return len(operations)


@pytest.mark.parametrize("ranks", [21, pytest.param(128, marks=pytest.mark.slow)])
def test_file_operations_grow_with_the_ranks(tmp_path, ranks):
    few, many = operations_of_a_run(tmp_path / "few", 10), operations_of_a_run(tmp_path / "many", ranks)
    assert many / ranks < 1.1 * few / 10


_HOLD_LOCK = """
import fcntl, sys
fcntl.lockf(file := open(sys.argv[1], "ab"), fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def lock_left_in(folder):
    command = [sys.executable, "-S", "-c", _HOLD_LOCK, folder / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with notices():
            yield


def assert_opens(folder, process):
    assert list(load_run(folder).value) == process.logs
    assert sorted(load_run(folder, "examples").tag) == process.examples


def test_after_locks_are_left_behind_the_run_that_opens_is_the_resumed_one(tmp_path):
    root, first = tmp_path / "metricsbus", Process(tmp_path).train().steps(2)
    checkpoint = first.save()
    first.steps(1).close()
    with lock_left_in(root):
        second = Process(tmp_path).train(checkpoint).steps(2)
        checkpoint = second.save()
        assert_opens(tmp_path, second.close())
        assert_opens(tmp_path, Process(tmp_path).train(checkpoint).steps(1).close())
        assert [path.name for path in (root / "concurrent").iterdir()] == ["1"]
        with lock_left_in(root / "concurrent/1"):
            last = Process(tmp_path).train(checkpoint).steps(1)
            checkpoint = last.save()
            assert_opens(tmp_path, last.close())
    later = Process(tmp_path)
    later.logs, later.examples = last.logs, last.examples
    assert_opens(tmp_path, later.evaluate())
    assert_opens(tmp_path, home := Process(tmp_path).train(checkpoint).steps(1).close())
    assert [line["metrics"]["tag"] for line in file_lines(root)] == home.logs


def test_a_run_that_still_writes_keeps_its_folder_from_one_that_resumes_its_checkpoint(tmp_path):
    first = Process(tmp_path).train().steps(1)
    with notices():
        second = Process(tmp_path).train(first.save()).steps(1)
    first.steps(1)
    second.steps(1).save()
    assert_opens(tmp_path / "metricsbus/concurrent/1", second.close())
    assert_opens(tmp_path, first.close())


@pytest.mark.parametrize("age", [10, 1000])
def test_a_fresh_start_takes_over_from_a_locked_run_only_once_its_heartbeat_has_stopped(tmp_path, age):
    root, first = tmp_path / "metricsbus", Process(tmp_path).train().steps(1).close()
    heartbeat = {"format": 3, "time": time.time() - age, "host": "lost", "pid": 1}
    heartbeat_path(root, read_manifest(root).ancestry[-1].attempt).write_text(json.dumps(heartbeat))
    with lock_left_in(root):
        second = Process(tmp_path).train().steps(2).close()
    assert_opens(tmp_path, second if age == 1000 else first)


@pytest.mark.parametrize("seed", range(3))
def test_each_file_has_its_checksum_and_any_that_is_lost_is_told(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shard, "FILES_PER_MERGE", 2)
    rng, checkpoints, folder = random.Random(seed), [None], tmp_path / "metricsbus"
    for _ in range(3):
        process = Process(tmp_path, ranks=2).train(rng.choice(checkpoints))
        checkpoints = [*filter(None, checkpoints), *(process.steps(1).save() for _ in range(rng.randint(2, 5)))]
        process.close()
    assert gaps(tmp_path) == []
    checksums = file_list.checksums(folder, read_manifest(folder).ancestry)
    for path in [*folder.glob("examples/*"), *folder.glob("texts/*")]:
        name, data = path.relative_to(folder).as_posix(), path.read_bytes()
        assert checksums[name] == zlib.crc32(data)
        path.unlink()
        [sentence] = gaps(tmp_path)
        assert name in sentence
        path.write_bytes(data)
