"""After any series of kills, relaunches and resumes, the folder holds the surviving run, and nothing is deleted."""

import itertools
import json
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from metricsbus import load_run
from metricsbus.common.notices import Notices
from metricsbus.reader import open_run
from metricsbus.store import shard
from metricsbus.store.record import Record, Resume
from tests.store.support import Process, entry, file_lines, query

FORMAT_1 = Path(__file__).parent.parent / "formats" / "1"


def tags_in(files):
    cells = (dict(row) for file in files for row in pq.read_table(file)["other_columns"].to_pylist())
    return sorted(int(row["tag"]) for row in cells)


def assert_holds(process, folder=None):
    """The files themselves are right, not only what our reader makes of them."""
    folder = folder or process.nodes[0] / "metricsbus"
    assert [next(iter(line["metrics"].values())) for line in file_lines(folder)] == process.logs
    assert [line["tag"] for line in file_lines(folder, "samples")] == sorted(process.logs * 2)
    assert tags_in((folder / "examples").glob("*")) == process.examples
    if process.examples:
        expected = [(tag, f"prompt {tag % 5}") for tag in process.examples]
        assert query(folder, "SELECT tag, prompt FROM examples ORDER BY tag") == expected
        assert open_run(folder).gaps() == []


def assert_nothing_deleted(folder, logs, examples):
    records = [path.parent for path in folder.rglob("metrics.jsonl")]
    assert {next(iter(line["metrics"].values())) for record in records for line in file_lines(record)} == logs
    assert set(tags_in(folder.rglob("examples/*"))) == examples


@pytest.mark.filterwarnings("error::metricsbus.common.notices.MetricsBusWarning")
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 20))])
def test_any_series_of_attempts_leaves_the_surviving_run(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shard, "FILES_PER_MERGE", 2)
    choose, checkpoints, logs, examples = random.Random(seed), [], set(), set()
    for _ in range(7):
        process = Process(tmp_path, ranks=choose.randint(1, 3))
        # A baseline is kept by a fresh run, and set aside by a resume.
        if choose.random() < 0.3:
            process.evaluate()
            logs.update(process.logs), examples.update(process.examples)
        process.train(choose.choice(checkpoints) if checkpoints and choose.random() < 0.8 else None)
        saved = {}
        for action in choose.choices(["train", "eval", "save"], [3, 1, 2], k=choose.randint(0, 9)):
            if action == "save":
                saved[process.step] = process.save()
            else:
                process.log(action)
        checkpoints += saved.values()
        assert_holds(process.close())
        logs.update(process.logs), examples.update(process.examples)
    assert_nothing_deleted(tmp_path, logs, examples)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_point_of_a_resume_is_mended_by_the_next(tmp_path, monkeypatch, stride):
    monkeypatch.setattr(shard, "FILES_PER_MERGE", 2)
    first = Process(tmp_path / "start").train()
    checkpoints = [first.steps(1).save() for _ in range(5)]
    first.close()
    second = Process(tmp_path / "start").train(checkpoints[0]).steps(2).close()
    replace = Path.replace
    for moves in itertools.count(0, stride):
        folder, left = shutil.copytree(tmp_path / "start", tmp_path / str(moves)), iter(range(moves))

        def dying(path, target, left=left):
            if next(left, None) is None:
                raise Killed
            return replace(path, target)

        record, finished = Record(folder, Notices()), False
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Path, "replace", dying)
            finished = record.begin_training({}, Resume(3, checkpoints[2]["ancestry"]))
        record.close()
        assert_holds(Process(folder).train(checkpoints[moves % 5]).steps(1).close())
        assert set(tags_in(folder.rglob("examples/*"))) > {*first.examples, *second.examples}
        if finished:
            break
    assert moves > 6


def test_an_evaluation_before_the_checkpoint_stays_and_one_after_it_goes(tmp_path):
    first = Process(tmp_path).train().steps(2).log("eval")
    checkpoint = first.save()
    first.close().evaluate()
    assert_holds(Process(tmp_path).train(checkpoint).log("eval").steps(1).close())
    tables = [(table.step, len(table.rows)) for table in open_run(tmp_path).samples() if table.split == "eval"]
    assert tables == [(2, 2), (2, 2)]


def test_a_checkpoint_from_another_folder_starts_the_record_there(tmp_path):
    first = Process(tmp_path / "a").train().steps(2)
    checkpoint = first.save()
    Process(tmp_path / "b").train().steps(3).close()
    Process(tmp_path / "b").train(checkpoint).steps(2).close()
    assert load_run(tmp_path / "b").step.tolist() == load_run(tmp_path / "b", "examples").step.tolist() == [3, 4]
    assert_holds(first.close())


def test_a_checkpoint_made_without_the_bus_cuts_by_step(tmp_path):
    first = Process(tmp_path, ranks=2).train().steps(2)
    checkpoint = {"step": 2, "ancestry": None, "logs": first.logs, "examples": first.examples}
    first.steps(2).close()
    assert_holds(Process(tmp_path).train(checkpoint).steps(1).close())


def test_format_1_resumes_even_after_a_relaunch_set_it_aside(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    saved = file_lines(tmp_path / "metricsbus")[0]["time"]
    before = {name: file_lines(tmp_path / "metricsbus", name) for name in ("metrics", "samples")}
    Process(tmp_path).train().steps(1).close()
    assert {name: file_lines(tmp_path / "metricsbus/superseded/1", name) for name in before} == before
    record = Record(tmp_path, Notices())
    record.begin_training({}, Resume(10, None, saved))
    record.write(entry(11, samples=[{"a": 1}]))
    record.close()
    for name, lines in before.items():
        *kept, new = file_lines(tmp_path / "metricsbus", name)
        assert kept and kept == [line for line in lines if line["time"] <= saved] and new["step"] == 11


def test_nodes_with_their_own_disks_say_what_they_lack_and_join_by_copying(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    first = Process(a, b, ranks=4).train().steps(2)
    checkpoint = first.save()
    first.steps(2).close()
    assert "ranks 1, 3 (of 4 ranks) are missing" in open_run(a).gaps()[0]
    assert "ranks 0, 2 (of 4 ranks) are missing" in open_run(b).gaps()[0]
    stale = shutil.copytree(b, tmp_path / "stale")
    second = Process(a, b, ranks=2).train(checkpoint).steps(1).close()
    assert_holds(second, shutil.copytree(a, shutil.copytree(b, tmp_path / "both"), dirs_exist_ok=True) / "metricsbus")
    # A node that took no part in the resume still has the rows that it cut.
    third = Process(a).train(checkpoint).steps(1).close()
    shutil.copytree(a, stale, dirs_exist_ok=True)
    assert load_run(stale, "examples").tag.sort_values().tolist() == third.examples


def test_two_runs_at_once_are_kept_apart_and_either_can_be_resumed(tmp_path):
    first = Process(tmp_path).train().steps(1)
    with pytest.warns(UserWarning, match="another run is writing.*concurrent/1"):
        second = Process(tmp_path).train().steps(2)
    checkpoint = second.save()
    assert_holds(first.steps(1).close())
    assert_holds(second.steps(1).close(), tmp_path / "metricsbus/concurrent/1")
    assert_holds(Process(tmp_path).train(checkpoint).steps(1).close())
    assert_holds(second, tmp_path / "metricsbus/concurrent/1")


def test_a_later_script_that_only_evaluates_does_not_pass_for_the_baseline(tmp_path):
    baseline = Process(tmp_path).evaluate().train().steps(1).close().logs[0]
    later = Process(tmp_path).evaluate()
    run = open_run(tmp_path)
    points = [(row["split"], row["value"]) for row in run.points().to_pylist() if row["step"] == 0]
    assert points == [("eval", baseline), ("eval (later)", later.logs[0])]
    splits = ["eval", "train", "eval (later)"]
    assert [log.entry.split for log in run.logs()] == [table.split for table in run.samples()] == splits
    assert query(tmp_path, "SELECT split FROM examples ORDER BY tag") == [(split,) for split in splits]
    assert list(run.logs())[-1].entry.key("eval_tag") == ("eval (later)", "tag", "", "")
    assert load_run(tmp_path).split.tolist() == ["eval", "train", "eval"]
    assert_holds(Process(tmp_path).train().steps(1).close())


def test_a_baseline_from_another_trainer_stays_if_nothing_was_trained(tmp_path):
    baseline = Process(tmp_path).evaluate()
    process = Process(tmp_path)
    process.logs, process.examples = baseline.logs, baseline.examples
    assert_holds(process.train().steps(1).close())


_DOOMED = """
import json, os, sys, time
from metricsbus.store import shard, writer
from tests.store.support import Process

shard.FILES_PER_MERGE, writer.FLUSH_SECONDS = 2, 0.01
process = Process(sys.argv[1], ranks=2).train().steps(3)
checkpoint = process.save()
# Like a loader's worker, this outlives the kill. It ends when the test closes its input.
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(json.dumps(checkpoint), flush=True)
while True:
    print(process.log().step, flush=True)
    time.sleep(0.005)
"""


@pytest.mark.parametrize("steps", [20, *(pytest.param(steps, marks=pytest.mark.slow) for steps in (1, 7, 45))])
def test_kill_9_frees_the_folder_and_keeps_all_up_to_the_checkpoint(tmp_path, steps):
    command = [sys.executable, "-c", _DOOMED, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=FORMAT_1.parents[2]) as child:
        try:
            checkpoint = json.loads(child.stdout.readline())
            with pytest.warns(UserWarning, match="another run is writing"):
                Process(tmp_path).train().close()
            last = [int(child.stdout.readline()) for _ in range(steps)][-1]
        finally:
            child.kill()
        child.wait()
        tags = load_run(tmp_path, "examples").tag
        assert tags.is_unique and set(tags) >= set(checkpoint["examples"]) and load_run(tmp_path).step.max() >= last
        assert_holds(Process(tmp_path, ranks=3).train(checkpoint).close())
    assert not list((tmp_path / "metricsbus/unfinished").iterdir())
