import random
import sys
import threading
import time

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest

from metricsbus import load_run
from metricsbus.common.notices import Notices
from metricsbus.reader import open_run
from metricsbus.store import shard
from metricsbus.store import writer as writer_module
from metricsbus.store.record import Record, Resume
from metricsbus.store.writer import ExampleWriter
from metricsbus.text.content import Content
from tests.store.support import Process, add, ask, example, file_size_limit, new_writer, query

pytestmark = pytest.mark.filterwarnings("error::metricsbus.common.notices.MetricsBusWarning")


def noise(size, seed=0):
    return Content(random.Random(seed).randbytes(size // 2).hex())


def test_examples_reach_the_disk_with_no_checkpoint_or_close(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "FLUSH_SECONDS", 0.05)
    writer = new_writer(tmp_path)
    add(writer, example(reward=1.0))
    deadline = time.monotonic() + 60
    while not open_run(tmp_path).has_examples and time.monotonic() < deadline:
        time.sleep(0.01)
    assert query(tmp_path, "SELECT reward FROM examples") == [(1.0,)]
    writer.close()


def test_make_runs_off_the_thread_which_ends_at_close_and_starts_again(tmp_path):
    writer, threads = new_writer(tmp_path), []
    for step in (1, 2):
        writer.add(lambda _, step=step: threads.append(threading.current_thread()) or [example(step)], 1, 0)
        writer.close()
        threads[-1].join(60)
        assert not threads[-1].is_alive()
    assert query(tmp_path, "SELECT step FROM examples ORDER BY example_id") == [(1,), (2,)]


def test_files_are_merged_under_an_open_reader_and_stay_few(tmp_path):
    writer = new_writer(tmp_path)
    for step in range(1, 74):
        add(writer, example(step, prompt=Content(f"p{step}"), **{f"rewards/{step % 3}": 1.0}))
        writer.checkpoint(step)
        if step == 7:
            early = open_run(tmp_path).examples()
    assert len(list((tmp_path / "metricsbus/examples").iterdir())) <= 3  # 73 is 64 + 8 + 1
    writer.close()
    assert ask(early, "SELECT step, prompt FROM examples ORDER BY 1") == [(n, f"p{n}") for n in range(1, 8)]
    assert query(tmp_path, "SELECT step, prompt FROM examples ORDER BY 1") == [(n, f"p{n}") for n in range(1, 74)]
    assert query(tmp_path, 'SELECT sum("rewards/0"), sum("rewards/1") FROM examples') == [(24, 25)]
    assert [len(list((tmp_path / "metricsbus" / name).iterdir())) for name in ("examples", "texts")] == [1, 1]


def test_a_reader_sees_each_row_once_while_files_are_written_and_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "FILES_PER_MERGE", 2)
    process = Process(tmp_path).train().steps(1)
    process.save()
    training = threading.Thread(target=lambda: [process.steps(1).save() for _ in range(60)])
    training.start()
    try:
        seen = 0
        while training.is_alive():
            ((rows, last, prompts),) = query(tmp_path, "SELECT count(*), max(step), count(prompt) FROM examples")
            assert rows == last == prompts >= seen
            seen = rows
    finally:
        training.join()
        process.close()


def test_pandas_and_duckdb_read_the_folder_whatever_the_users_columns_hold(tmp_path):
    writer = new_writer(tmp_path)
    for step, value in enumerate([None, 1, 0.5, "text", Content("more"), True]):
        add(
            writer, example(step, completion=Content("c"), reward=step, mine=value, length=value, **{"rewards/f": None})
        )
        writer.checkpoint(step)
    writer.close()
    folder = tmp_path / "metricsbus/examples"
    frame = pd.read_parquet(folder)
    assert frame.reward.tolist() == list(range(6)) and set(frame.completion) == {"c"} and "rewards/f" in frame
    rows = duckdb.sql(f"SELECT other_columns['mine'] FROM '{folder}/*.parquet' ORDER BY step").fetchall()
    assert [value for (value,) in rows] == [None, "1", "0.5", '"text"', '"more"', "true"]
    assert {pq.read_metadata(file).row_group(0).column(0).compression for file in folder.iterdir()} == {"ZSTD"}


def test_dataset_text_and_images_are_stored_once_over_epochs_ranks_and_resumes(tmp_path):
    prompts, resume = [Content(f"prompt {n}", images={f"{n % 2:x}": b"jpeg %d" % (n % 2)}) for n in range(6)], None
    for first in (1, 4):
        record = Record(tmp_path, Notices())
        attempt = record.begin_training({}, resume)
        writers = [ExampleWriter(attempt, rank, 2, budget_bytes=10**9, notices=Notices()) for rank in range(2)]
        for step in range(first, first + 3):
            for rank, writer in enumerate(writers):
                add(writer, *[example(step, prompt=prompt) for prompt in prompts[(step + rank) % 2 :: 2]] * 2)
                writer.checkpoint(step)
        resume = Resume(step, record.ancestry())
        for closing in (*writers, record):
            closing.close()
    assert sorted(pd.read_parquet(tmp_path / "metricsbus/texts").text) == [prompt.text for prompt in prompts]
    assert len(pd.read_parquet(tmp_path / "metricsbus/images")) == 2 and open_run(tmp_path).image("1") == b"jpeg 1"
    assert load_run(tmp_path, "examples").prompt.value_counts().tolist() == [12] * 6


def test_past_the_budget_numbers_go_on_and_text_stops_also_after_a_resume(tmp_path):
    resume, budget = None, 200_000
    for first in (1, 31):
        record, notices = Record(tmp_path, Notices()), Notices()
        attempt = record.begin_training({"keep": "text"}, resume)
        with pytest.warns(UserWarning, match="have used their disk budget of 0.0002 GB") as heard:
            writer = ExampleWriter(attempt, 0, 1, budget_bytes=budget, notices=notices)
            for step in range(first, first + 30):
                add(writer, example(step, completion=noise(20_000, step), reward=1.0))
            writer.checkpoint(step)
            writer.close()
        assert len(heard) == 1
        resume = Resume(step, record.ancestry())
        record.close()
    ((rewards, stop),) = query(tmp_path, "SELECT sum(reward), min(step) FILTER (completion IS NULL) FROM examples")
    assert rewards == 60
    assert 0.9 * budget < sum(file.stat().st_size for file in tmp_path.rglob("*.parquet")) < 1.2 * budget
    assert open_run(tmp_path).gaps() == [
        f"The disk budget ran out at step {stop}, so later examples may have numbers only."
    ]


def test_a_stuck_disk_holds_nobody_up_and_what_does_not_fit_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_QUEUED_BYTES", 3_500_000)
    writer, unstuck = new_writer(tmp_path), threading.Event()
    writer.add(lambda _: unstuck.wait(60) and [example(0)], 1, 10**6)
    with pytest.warns(UserWarning) as heard:
        for step in range(1, 10):
            add(writer, example(step), example(step), size=10**6)
        with monkeypatch.context() as patch:
            patch.setattr(writer_module, "WAIT_SECONDS", 0.01)
            writer.checkpoint(9)
        writer.checkpoint(9)
        assert not open_run(tmp_path).has_examples
        unstuck.set()
        writer.close()
    slow, stuck, lost = (str(warning.message) for warning in heard)
    assert "cannot keep up" in slow and "in the background" in stuck and "14 examples are missing" in lost
    with pytest.warns(UserWarning, match="14 examples were lost because writing could not keep up"):
        assert load_run(tmp_path, "examples").step.tolist() == [0, 1, 1, 2, 2]


def test_a_full_disk_loses_only_what_it_refuses_and_a_resume_forgets_later_losses(tmp_path):
    process = Process(tmp_path).train()
    (writer,) = process.writers
    checkpoints = []
    with pytest.warns(UserWarning) as heard:
        for step, limit in enumerate([10**9, 40_000, 10**9, 40_000], 1):
            process.step = step
            with file_size_limit(limit):
                add(writer, *[example(step, prompt=noise(200_000, step // 2))] * 3)
                checkpoints.append(process.save())
        process.close()
    assert len(heard) == 2 and "cannot write examples" in str(heard[0].message)
    assert open_run(tmp_path).gaps() == ["6 examples were lost because the disk refused them."]
    # The text that was refused at step 2 is not taken for stored at step 3.
    assert query(tmp_path, "SELECT DISTINCT step, length(prompt) FROM examples ORDER BY 1") == [(1, 2e5), (3, 2e5)]
    assert not list((tmp_path / "metricsbus/unfinished").iterdir())
    Process(tmp_path).train(checkpoints[2]).close()
    assert open_run(tmp_path).gaps() == ["3 examples were lost because the disk refused them."]


@pytest.mark.parametrize("make", [lambda _: 1 / 0, lambda _: sys.exit(), lambda _: [example(step="one")] * 2])
def test_a_batch_that_cannot_be_made_is_counted_and_the_rest_are_kept(tmp_path, make):
    writer = new_writer(tmp_path)
    with pytest.warns(UserWarning) as heard:
        add(writer, example(1)), writer.add(make, 2, 0), writer.add(make, 2, 0), add(writer, example(2))
        writer.close()
    assert len(heard) == 2 and query(tmp_path, "SELECT step FROM examples ORDER BY 1") == [(1,), (2,)]
    assert open_run(tmp_path).gaps()[0].startswith("4 examples were lost because turning them into rows raised")
