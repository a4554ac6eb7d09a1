"""Reading at a cluster's size: a run from 256 ranks against the same rows from 2, and a run with 1 GB of dataset text.

python -m tests.benchmarks.reading [FOLDER]    # keeps the runs in FOLDER, to use again
"""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from metricsbus import load_run
from metricsbus.common.entry import Entry, Example
from metricsbus.common.notices import Notices
from metricsbus.store.record import Record
from metricsbus.store.write_run import write_run
from metricsbus.store.writer import ExampleWriter
from metricsbus.text.content import Content, prompt_id
from tests.benchmarks import store

ROLLOUTS, FLUSHES = 1_000_000, 10
PAIRS, TEXT_BYTES = 25_000, 10**9


def written_by_ranks(folder):
    """The same rows from 2 ranks and from 256, each with a real writer. ``live`` is the latter before its end."""
    if (folder / "live").exists():
        return
    runs = []
    for ranks in (2, 256):
        attempt = (record := Record(folder / f"ranks{ranks}", Notices())).begin_training(store.CONFIG)
        writers = [ExampleWriter(attempt, n, ranks, budget_bytes=10**12, notices=Notices()) for n in range(ranks)]
        runs.append((record, writers))
    batches = store.Rollouts().batches(ROLLOUTS)
    while stretch := list(itertools.islice(batches, ROLLOUTS // 500 // FLUSHES)):
        for record, writers in runs:
            for batch in stretch:
                record.write(store.log_of(batch), batch[0].evaluation)
            for rank, writer in enumerate(writers):
                shares = (b[rank * len(b) // len(writers) : (rank + 1) * len(b) // len(writers)] for b in stretch)
                rows = list(itertools.chain.from_iterable(shares))
                writer.add(lambda _, rows=rows: rows, len(rows), 0)
                writer.checkpoint(stretch[-1][0].step)
    time.sleep(5)  # for the last merges
    shutil.copytree(folder / "ranks256", folder / "live")
    for record, writers in runs:
        for one in (*writers, record):
            one.close()


def long_pairs(path):
    words, rng = store.Rollouts(), random.Random(0)
    passages = [" ".join(words.draw(TEXT_BYTES // PAIRS // 10)) for _ in range(500)]

    def text(number):
        return Content(f"{number} {rng.choice(passages)[rng.randrange(500) :][: TEXT_BYTES // PAIRS // 3]}")

    def examples():
        for row in range(PAIRS):
            step, margin = row // 100 + 1, rng.gauss(row / PAIRS, 1) * (row >= 100)
            cells = {name: text(row) for name in ("prompt", "chosen", "rejected")}
            numbers = {"chosen_reward": margin, "rejected_reward": 0.0, "margin": margin}
            numbers |= {f"{side}_length": rng.randrange(2000, 3000) for side in ("chosen", "rejected")}
            identity = {"prompt_id": prompt_id(f"{row % (PAIRS // 2)}"), "dataset_row": row}
            yield Example(step=step, split="train", **identity, cells=cells | numbers, from_dataset=frozenset(cells))

    logs = [Entry(step=step, split="train", time=step, metrics={"loss": 0.6}) for step in range(1, PAIRS // 100 + 1)]
    if not path.exists():
        write_run(path, {"method": "dpo", "keep": "text"}, logs, examples())


def loading(path):
    """The MiB that loading one step adds, once the libraries are imported."""
    import duckdb  # noqa: F401
    import pandas  # noqa: F401

    before = store.peak_mib()
    assert len(load_run(path, "examples", steps=7)) == 100
    return store.peak_mib() - before


def commands(run, scratch, step):
    """Each one's seconds, CPU seconds and peak MiB."""
    found = {}
    arguments = {"compare": [f"{run}@{step}", run], "report": [run, "--output", f"{scratch}/report.html"]}
    for name in ("check", "explain", "prompts", "compare", "report"):
        started = time.perf_counter()
        command = [sys.executable, "-m", "metricsbus", name, *map(str, arguments.get(name, [run]))]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert os.waitstatus_to_exitcode(status) in (0, 3), command
        found[name] = time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    return found


def ranks(folder, scratch):
    store.in_new_process(written_by_ranks, folder)
    few = commands(folder / "ranks2", scratch, 0)
    for run, label in (("ranks256", "finished"), ("live", "live")):
        print(f"256 ranks, {label}: {len(list((folder / run).rglob('*.parquet'))):,} files; the target is 2x")
        for name, (seconds, cpu, _) in commands(folder / run, scratch, 0).items():
            peer, peer_cpu, _ = few[name]
            print(
                f"  {name:<8}{seconds:6.1f} s against {peer:5.1f} s: {seconds / peer:.2f}x, CPU {cpu / peer_cpu:.2f}x"
            )


def text(folder, scratch):
    store.in_new_process(long_pairs, folder / "pairs")
    print(
        f"1 GB of text: loading 100 rows adds {store.in_new_process(loading, folder / 'pairs')} MiB; the target is 100"
    )
    peaks = {name: round(mib) for name, (_, _, mib) in commands(folder / "pairs", scratch, 125).items()}
    print(f"  peak MiB, against 1,536: {json.dumps(peaks)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (ranks, text):
            part(Path(sys.argv[1] if sys.argv[1:] else scratch), scratch)
