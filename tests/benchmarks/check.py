"""``metricsbus check`` on a million rollouts.

python -m tests.benchmarks.check [FOLDER]    # keeps the run in FOLDER, to use again
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from metricsbus.store.write_run import write_run
from metricsbus.text.content import Content
from tests.benchmarks import store


class WithAnswers(store.Rollouts):
    """The store's made-up run, with an answer column that the completions give, so that every check has work."""

    def group(self, row, step, split, progress):
        for example in super().group(row, step, split, progress):
            said = row % 997 if example.cells["correct"] else 1000 + self.random.integers(100)
            cells = {
                "answer": Content(str(row % 997)),
                "completion": Content(f"{example.cells['completion'].text} = {said}"),
            }
            yield replace(
                example,
                cells=example.cells | cells,
                from_dataset=frozenset({"prompt", "answer"}),
                roles={"answer": "dataset"},
            )


def million_rollouts(path, rollouts=1_000_000):
    entries = []

    def examples():
        for batch in WithAnswers().batches(rollouts):
            entries.append(store.log_of(batch))
            yield from batch

    if not (Path(path) / "metricsbus").exists():
        write_run(path, store.CONFIG, entries, examples())
    return Path(path)


def checking(path):
    """The time includes importing DuckDB and opening the run."""
    start, cpu = time.perf_counter(), time.process_time()
    from metricsbus.checks import check

    result = check(path)
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(time.process_time() - cpu, 1),
        "peak_mib": store.peak_mib(),
        "problems": [problem["name"] for problem in result["problems"]],
        "checked": len(result["checked"]),
    }


def measure(folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        path = store.in_new_process(million_rollouts, Path(folder or scratch) / "million")
        return store.in_new_process(checking, path)


def main():
    print(json.dumps(measure(*sys.argv[1:2]), indent=2))


if __name__ == "__main__":
    main()
