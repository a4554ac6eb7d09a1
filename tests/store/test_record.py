import errno
import fcntl
import json
import math

import numpy as np
import pytest

from metricsbus import load_run
from metricsbus.common.entry import Key
from metricsbus.common.notices import Notices
from metricsbus.reader import open_run
from metricsbus.store import backlog
from metricsbus.store import record as record_module
from metricsbus.store.record import Record
from tests.store.support import AWKWARD, entry, file_lines, file_size_limit

pytestmark = pytest.mark.filterwarnings("error::metricsbus.common.notices.MetricsBusWarning")


@pytest.fixture
def record(tmp_path):
    record = Record(tmp_path, Notices())
    record.begin_training({"args": {"rate": math.inf, "name": AWKWARD}}, None)
    yield record
    record.close()


def test_lines_are_strict_json_and_text_stays_as_typed(record):
    metrics = {"nan": math.nan, "array": np.ones(1), "text": AWKWARD, "huge": 10**400, AWKWARD: 2**70}
    record.write(entry(1, metrics=metrics, samples=[{"prompt": AWKWARD}, {"prompt": 1, "log_id": "mine"}]))
    record.close()
    run = open_run(record.folder)
    (log,), (table,) = run.logs(), run.samples()
    assert file_lines(record.folder)[0]["metrics"] == log.entry.metrics == metrics | {"nan": None, "array": [1]}
    assert table == (log.id, 1, "train", 1.0, [{"prompt": AWKWARD}, {"prompt": 1, "log_id_2": "mine"}])
    assert run.config == {"args": {"rate": None, "name": AWKWARD}}
    assert load_run(record.folder).set_index("key").value.dropna().to_dict() == {AWKWARD: 2.0**70}
    assert run.points().num_rows == 3


def test_a_key_means_what_was_declared_and_not_what_it_looks_like(record):
    keys = {
        "x/by_source/a/by_b/c": Key("train", "x", "source", "a/by_b/c"),
        "eval_x": Key("eval", "x"),
        "spelled otherwise": Key("eval_a", "y", "source", "z"),
    }
    plain = {name: Key("train", name) for name in ("test_pass_rate", "rewards/by_number/mean")}
    record.write(entry(1, metrics=dict.fromkeys(keys | plain, 1.0), keys=keys), evaluation="second")
    run = open_run(record.folder)
    (log,) = run.logs()
    assert (log.entry.keys, log.evaluation) == (keys, "second")
    points = run.points().select(["split", "name", "slice_column", "slice_value"]).to_pylist()
    assert [tuple(point.values()) for point in points] == list((keys | plain).values())


def test_a_sample_keeps_nan_and_inf_apart_from_missing(record):
    row = {"a": math.nan, "b": -math.inf, "c": None}
    record.write(entry(1, samples=[row]))
    record.close()
    (table,) = open_run(record.folder).samples()
    assert repr(table.rows) == repr([row]) and file_lines(record.folder, "samples")[0]["a"] is None


def test_config_can_be_added_later_but_not_by_a_later_evaluation(record, tmp_path):
    record.note_config(method="grpo")
    record.close()
    later = Record(tmp_path, Notices())
    later.begin_evaluation({"method": "dpo"})
    later.note_config(method="kto")
    assert open_run(tmp_path).config["method"] == "grpo" and "args" in open_run(tmp_path).config


def test_only_the_tables_asked_for_are_read(record):
    for score in range(3):
        record.write(entry(1, "eval", samples=[{"score": score}]))
    record.close()
    run = open_run(record.folder)
    assert [table.rows for table in run.samples([list(run.logs())[1].id])] == [[{"score": 1}]]


def test_a_file_cut_at_any_byte_loads_and_can_be_added_to(record):
    path = record.folder / "metrics.jsonl"
    record.write(entry(1)), record.write(entry(2))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert [log.entry.step for log in open_run(record.folder).logs()] in ([], [1], [1, 2])
        record.write(entry(3))
        assert [line["step"] for line in file_lines(record.folder)] == [1, 3][whole[:size].count(b"\n") == 0 :]


@pytest.mark.parametrize(
    "damage",
    [
        b"junk",
        b"\xff\xfe",
        b"[1]",
        b"null",
        b"[" * 5000,
        {"metrics": [1]},
        {"counts": {"x": "many"}},
        {"exactness": 1},
        {"keys": [[1]]},
        {"alerts": [1]},
        {"histograms": {"x": 1}},
        {"step": "1"},
        {"step": 10**30},
        {"split": None},
        {"time": []},
        {"format": "1"},
    ],
    ids=lambda damage: str(damage)[:30],
)
def test_a_damaged_line_is_skipped_with_a_warning_that_names_it(record, damage):
    record.write(entry(1, metrics={"x": 1}))
    if isinstance(damage, dict):
        damage = json.dumps(file_lines(record.folder)[0] | damage).encode()
    with (record.folder / "metrics.jsonl").open("ab") as file:
        file.write(damage + b"\n")
    record.write(entry(2, metrics={"x": 2}))
    with pytest.warns(UserWarning, match=r"line 2 of .*metrics\.jsonl is damaged"):
        assert [log.entry.step for log in open_run(record.folder).logs()] == [1, 2]
        assert set(load_run(record.folder).value) == {1, 2} and load_run(record.folder, "alerts").empty
    record.begin_training({}, record_module.Resume(1))
    assert damage in b"".join(path.read_bytes() for path in record.folder.rglob("metrics.jsonl"))


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json"])
def test_a_newer_format_asks_for_an_upgrade(record, name):
    (record.folder / name).write_text('{"format": 4}\n')
    with pytest.raises(ValueError, match=f"{name} has format 4, newer than 3: upgrade"):
        load_run(record.folder)


def test_metrics_do_not_wait_behind_samples_and_the_end_says_what_was_lost(record):
    with file_size_limit(40_000), pytest.warns(UserWarning) as heard:
        for step in range(1, 9):
            record.write(entry(step, metrics={"x": step}, samples=[{"text": "a" * 15_000}]))
        record.close()
    assert len(heard) == 2 and "holding its logs" in str(heard[0].message)
    assert "6 sampled tables could not be written" in str(heard[1].message)
    assert load_run(record.folder).step.tolist() == list(range(1, 9))
    assert "6 sampled tables were lost because the disk refused them." in open_run(record.folder).gaps()
    record.begin_training({}, None)
    record.write(entry(1, samples=[{"text": "new"}]))
    record.close()
    assert load_run(record.folder, "samples").text.tolist() == ["new"] and len(open_run(record.folder).gaps()) == 1


def test_held_logs_are_written_in_order_when_there_is_room_and_only_so_many_are_held(record, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_HELD_BYTES", 3500)
    with file_size_limit(10), pytest.warns(UserWarning, match="holding its logs"):
        for step in range(1, 6):
            record.write(entry(step, metrics={"x" * 900: step}))
    record.write(entry(6, metrics={"x": 6}))
    assert load_run(record.folder).step.tolist() == [3, 4, 5, 6]
    with pytest.warns(UserWarning, match="2 logs could not be written"):
        record.close()


def test_a_run_that_began_on_a_full_disk_sets_the_old_one_aside_when_it_ends(record):
    record.write(entry(1, metrics={"old": 1}))
    with file_size_limit(10), pytest.warns(UserWarning, match="cannot set old logs aside"):
        record.begin_training({}, None)
    record.write(entry(1, metrics={"new": 1}))
    record.close()
    assert load_run(record.folder).key.tolist() == ["new"]
    assert load_run(record.folder / "superseded/1").key.tolist() == ["old"]


def test_an_output_dir_that_cannot_be_made_only_warns(tmp_path):
    (tmp_path / "file").touch()
    record = Record(tmp_path / "file" / "run", Notices())
    with pytest.warns(UserWarning) as heard:
        record.begin_training({}, None)
        record.write(entry(1))
        assert record.load_window(record.save_window([], 1)) is None and record.ancestry()
        record.close()
    assert "1 logs could not be written" in str(heard[-1].message)


def test_a_file_system_without_locks_only_warns(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    record = Record(tmp_path, Notices())
    with pytest.warns(UserWarning, match="cannot lock"):
        record.begin_training({}, None)
    record.write(entry(1, metrics={"x": 1}))
    assert load_run(tmp_path).value.tolist() == [1]


def test_a_window_is_found_in_the_output_dir_or_beside_the_checkpoint(record, tmp_path):
    windows = [{"rows": [AWKWARD, math.inf]}, ["second"]]
    names = [record.save_window(rows, 1) for rows in windows]
    record.begin_training({}, None)
    assert [record.load_window(name) for name in names] == windows
    other = Record(tmp_path / "other", Notices())
    assert other.load_window(names[1]) is None
    assert other.load_window(names[1], tmp_path / "checkpoint-1") == windows[1]
