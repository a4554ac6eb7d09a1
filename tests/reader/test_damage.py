"""Whatever is missing or damaged, a command gives what it can, and names what it lacks."""

import random
import shutil

import msgspec
import pytest

from metricsbus import load_run
from metricsbus.cli import main
from metricsbus.common.notices import Notices
from metricsbus.reader import files, open_run
from metricsbus.store import shard
from metricsbus.store.facts import Ending, Facts, facts_path
from metricsbus.store.folder import FORMAT
from metricsbus.store.record import Record
from metricsbus.store.writer import ExampleWriter
from metricsbus.viewer.run_data import open_runs
from tests.analysis.made import group
from tests.store.support import add, ask, entry

STEPS, RANKS = 6, 2


def step_of(rank, step, rng):
    groups = (group(f"{rng.random() if n else 0} " * 8, step, [0.0, 1.0], kl=rng.random()) for n in range(20))
    return [example for one in groups for example in one]


def start(folder):
    record = Record(folder, Notices())
    attempt = record.begin_training({"method": "grpo", "keep": "text"})
    return record, [ExampleWriter(attempt, rank, RANKS, budget_bytes=10**9, notices=Notices()) for rank in range(RANKS)]


def train(record, writers, steps):
    for step in steps:
        for rank, writer in enumerate(writers):
            add(writer, *step_of(rank, step, random.Random(step * RANKS + rank)))
            writer.checkpoint(step)
        record.write(entry(step, metrics={"reward": 0.5}))


def finish(record, writers):
    for one in (*writers, record):
        one.close()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(*(writing := start(folder)), range(1, STEPS + 1))
    finish(*writing)
    [link] = open_run(folder).ancestry
    ended = Facts(FORMAT, ending=Ending("finished", STEPS))
    facts_path(folder / "metricsbus", link.attempt).write_bytes(msgspec.json.encode(ended) + b"\n")
    return folder


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run") / "metricsbus"


def said_by_each_command(run, capsys):
    for command in (["check"], ["explain"], ["prompts"], ["compare", f"{run}@3"]):
        assert main([*command, str(run)]) in (0, 3), capsys.readouterr().err
        yield "".join(capsys.readouterr().out.split())
    yield "".join("".join(open_runs([run])[0].summary()["notes"]).split())


def zero(path, start):
    data = bytearray(path.read_bytes())
    data[start : start + 600] = bytes(len(data[start : start + 600]))
    path.write_bytes(data)


@pytest.mark.parametrize("directory", ["examples", "texts"])
@pytest.mark.parametrize("harm", ["removed", "zeroed", "emptied"])
def test_every_command_names_the_file(directory, harm, run, capsys):
    path = min((run / directory).iterdir())
    {"removed": path.unlink, "zeroed": lambda: zero(path, 700), "emptied": lambda: path.write_bytes(b"")}[harm]()
    assert [said for said in said_by_each_command(run, capsys) if path.name not in said] == []
    with pytest.warns(UserWarning, match=path.name):
        rows = load_run(run, "examples")
    assert 0 < rows["prompt"].notna().sum() < STEPS * RANKS * 40


@pytest.mark.parametrize("name", ["texts", "run.json", "metrics.jsonl"])
def test_a_missing_part_of_the_record_is_named(name, run, capsys):
    (shutil.rmtree if name == "texts" else type(run).unlink)(run / name)
    assert [said for said in said_by_each_command(run, capsys) if name not in said] == []


def test_zeroed_bytes_are_never_read_as_values(run):
    path, rng = min((run / "examples").iterdir()), random.Random(0)
    intact = path.read_bytes()
    for start in rng.sample(range(len(intact) - 600), 20):
        path.write_bytes(intact)
        zero(path, start)
        assert any(path.name in gap for gap in open_run(run).gaps())


def test_in_a_run_too_large_to_check_at_once_a_failed_query_finds_the_file(run, monkeypatch):
    monkeypatch.setattr(files, "CHECKED_BYTES", 0)
    zero(path := min((run / "examples").iterdir()), 4)
    opened = open_run(run)
    assert opened.gaps() == []
    assert 0 < len(ask(opened.examples(), "FROM examples")) < STEPS * RANKS * 40
    assert opened.gaps() == [f"{path} is damaged, so its examples are left out."]


def test_an_open_run_keeps_its_rows_while_the_ranks_merge_and_add_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "FILES_PER_MERGE", 2)
    train(*(writing := start(tmp_path)), range(1, 4))
    run = open_run(tmp_path)
    examples, query = run.examples(), "SELECT example_id, prompt FROM examples ORDER BY 1"
    before, names = ask(examples, query), set((run.folder / "examples").iterdir())
    train(*writing, range(4, 9))
    finish(*writing)
    assert names.isdisjoint((run.folder / "examples").iterdir())
    assert len(before) == 3 * RANKS * 40 and ask(examples, query) == before and run.gaps() == []
