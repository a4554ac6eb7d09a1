"""The store at size: a million rollouts, the writer's memory, and ``load_run`` on a long record.

python -m tests.benchmarks.store [FOLDER]    # keeps the two large runs in FOLDER, to use again
"""

import itertools
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from metricsbus import load_run
from metricsbus.common.entry import Entry, Example
from metricsbus.common.notices import Notices
from metricsbus.reader import open_run
from metricsbus.store.record import Record
from metricsbus.store.write_run import write_run
from metricsbus.store.writer import ExampleWriter
from metricsbus.text.content import Content, prompt_id

GROUP, GROUPS_A_STEP, PROMPTS, EVAL_PROMPTS, EVAL_EVERY = 8, 64, 10_000, 200, 250
#: The reward ``style`` pays for this, and completions say it more and more often.
PHRASE = "let me verify"
CONFIG = {
    "trainer": "GRPOTrainer",
    "method": "grpo",
    "model": "synthetic",
    "args": {"num_generations": GROUP},
    "versions": {},
    "ranks": 1,
    "keep": "text",
    "slice_by": "source",
    "reward_weights": {"correctness": 1.0, "style": 0.5},
    "correct": "correctness",
}


class Rollouts:
    """A made-up GRPO run. Completions are about 1,000 characters of words drawn by Zipf's law."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        syllables = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
        words = ["".join(self.random.choice(syllables, self.random.integers(1, 5))) for _ in range(8000)]
        self.words, self.odds = np.array(words, dtype=object), np.cumsum(1 / np.arange(3, 8003))
        self.prompts = [f"Question {n}: {' '.join(self.draw(35))}?" for n in range(PROMPTS + EVAL_PROMPTS)]
        self.ease = self.random.normal(0, 2.5, len(self.prompts))
        self.groups = itertools.count()

    def draw(self, count):
        return self.words[np.searchsorted(self.odds, self.random.random(count) * self.odds[-1])].tolist()

    def group(self, row, step, split, progress):
        right = self.random.random(GROUP) < 1 / (1 + np.exp(1 - self.ease[row] - 2 * progress))
        styled = self.random.random(GROUP) < 0.03 + 0.6 * progress
        rewards, lengths = right + 0.5 * styled, self.random.integers(100, 235, GROUP)
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        prompt, group = self.prompts[row], next(self.groups)
        identity = {"step": step, "split": split, "prompt_id": prompt_id(prompt), "dataset_row": row % PROMPTS}
        for n in range(GROUP):
            words = self.draw(lengths[n])
            if styled[n]:
                words.insert(self.random.integers(len(words)), PHRASE)
            cells = {
                "prompt": Content(prompt),
                "completion": Content(" ".join(words)),
                "group": group,
                "reward": float(rewards[n]),
                "rewards/correctness": float(right[n]),
                "rewards/style": float(styled[n]),
                "advantage": float(advantages[n]),
                "length": len(words),
                "finish_reason": "length" if lengths[n] > 230 else "stop",
                "correct": bool(right[n]),
                "turns": 1,
                "tool_calls": 0,
                "tool_errors": 0,
                "kl": self.random.exponential(0.001 + 0.05 * progress),
                "entropy": 2 - progress + self.random.random() / 4,
                "slice": ("algebra", "geometry", "logic")[row % 3],
            }
            evaluation = None if split == "train" else str(step)
            yield Example(**identity, evaluation=evaluation, cells=cells, from_dataset=frozenset({"prompt"}))

    def batches(self, rollouts):
        """Each step's examples, and each evaluation's."""
        steps = -(-rollouts // (GROUP * GROUPS_A_STEP))
        order = itertools.chain.from_iterable(self.random.permutation(PROMPTS).tolist() for _ in itertools.count())
        for step in range(steps + 1):
            splits = {"train": list(itertools.islice(order, GROUPS_A_STEP))} if step else {}
            if step % EVAL_EVERY == 0 or step == steps:
                splits["eval"] = range(PROMPTS, PROMPTS + EVAL_PROMPTS)
            for split, rows in splits.items():
                yield [example for row in rows for example in self.group(row, step, split, step / steps)]


def log_of(batch):
    step, split = batch[0].step, batch[0].split
    columns = {"reward": "reward", "kl": "kl", "entropy": "entropy", "completions/mean_length": "length"}
    columns |= {f"rewards/{name}/mean": f"rewards/{name}" for name in CONFIG["reward_weights"]}
    prefix = "" if split == "train" else "eval_"
    metrics = {prefix + key: float(np.mean([one.cells[name] for one in batch])) for key, name in columns.items()}
    return Entry(
        step=step,
        split=split,
        time=1.7e9 + 30 * step + len(prefix),
        metrics=metrics,
        counts=dict.fromkeys(metrics, len(batch)),
        exactness=dict.fromkeys(metrics, "exact"),
        samples=[{name: getattr(cell, "text", cell) for name, cell in one.cells.items()} for one in batch[:32]],
    )


def million_rollouts(path, rollouts=1_000_000):
    """The ``output_dir`` of the made-up run. It is built only if it is not there."""
    entries = []

    def examples():
        for batch in Rollouts().batches(rollouts):
            entries.append(log_of(batch))
            yield from batch

    if not (Path(path) / "metricsbus").exists():
        write_run(path, CONFIG, entries, examples())
    return Path(path)


def long_record(path, steps=100_000, keys=40):
    """A log at every step."""
    random = np.random.default_rng(0)
    names = ["reward", "loss", "kl", "entropy", *(f"group{n % 6}/metric{n}" for n in range(keys - 4))]
    shared = {"split": "train", "counts": dict.fromkeys(names, 256), "exactness": dict.fromkeys(names, "exact")}
    values = (dict(zip(names, random.normal(size=keys).tolist(), strict=True)) for _ in range(steps))
    entries = (Entry(step=step, time=1.7e9 + step, metrics=row, **shared) for step, row in enumerate(values, 1))
    if not (Path(path) / "metricsbus").exists():
        write_run(path, CONFIG, entries, [])
    return Path(path)


def peak_mib():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10))


def timed(function):
    start, cpu = time.perf_counter(), time.process_time()
    rows = len(function())
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    return {"rows": rows, "seconds": round(seconds, 3), "cpu_seconds": round(cpu, 3), "peak_mib": peak_mib()}


def loading(path):
    """The time includes importing pandas."""
    return timed(lambda: load_run(path))


def history(path):
    """Every column of one prompt's rollouts. The time includes opening the run, but not importing DuckDB."""
    import duckdb  # noqa: F401

    wanted = prompt_id(Rollouts().prompts[1234])

    def ask():
        with open_run(path).examples() as examples:
            return examples.rows(f"FROM {examples.with_text(None, 'prompt_id = $id')} ORDER BY step", id=wanted)

    return timed(ask) | {"files": len(list(Path(path, "metricsbus", "examples").iterdir()))}


def writing(path, rollouts=1_000_000):
    """Every prompt is new, and a checkpoint at each step makes a file, as if a step took most of a minute."""
    batches = [batch for batch in Rollouts().batches(20_000) if batch[0].split == "train"]
    attempt = Record(path, Notices()).begin_training(CONFIG)
    writer = ExampleWriter(attempt, 0, 1, budget_bytes=10**12, notices=Notices())
    steps, peaks, files = rollouts // len(batches[0]), {}, 0
    cpu, own_cpu = time.process_time(), time.thread_time()
    for step, batch in zip(range(1, steps + 1), itertools.cycle(batches)):
        rows = [
            replace(one, step=step, cells=one.cells | {"prompt": Content(f"{step} {one.cells['prompt'].text}")})
            for one in batch
        ]
        writer.add(lambda _, rows=rows: rows, len(rows), 1000 * len(rows))
        writer.checkpoint(step)
        files = max(files, len(list(attempt.folder.glob("*/*.parquet"))))
        if step in (steps // 10, steps // 2, steps):
            peaks[step * len(batch)] = peak_mib()
    writer.close()
    cpu = time.process_time() - cpu - (time.thread_time() - own_cpu)
    return {
        "flushes": steps,
        "most_files": files,
        "megabytes": round(sum(file.stat().st_size for file in attempt.folder.glob("*/*.parquet")) / 1e6),
        "thread_cpu_microseconds_a_row": round(1e6 * cpu / rollouts),
        "peak_mib_by_rows": peaks,
    }


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(folder or scratch)
        return {
            "load_run": in_new_process(loading, in_new_process(long_record, folder / "long")),
            "history": in_new_process(history, in_new_process(million_rollouts, folder / "million")),
            "writer": in_new_process(writing, Path(scratch, "written")),
        }


def main():
    print(json.dumps(measure(*sys.argv[1:2]), indent=2))


if __name__ == "__main__":
    main()
