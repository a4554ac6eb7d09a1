"""The store at size: a million rollouts, the writer's memory, and ``load_run`` on a long record.

python -m tests.benchmarks.store [FOLDER]    # keeps the two large runs in FOLDER, to use again
"""

import itertools
from pathlib import Path

import numpy as np

from metricsbus.content import Content, prompt_id
from metricsbus.entry import Entry, Example
from metricsbus.store.run import write_run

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
