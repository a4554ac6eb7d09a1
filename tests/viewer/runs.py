"""Runs with known contents."""

import json
import math
import os
import random
import statistics
from collections import defaultdict
from pathlib import Path

from metricsbus.common.entry import Entry, Example, Key
from metricsbus.store.write_run import write_run
from metricsbus.text.content import Content, content_of, conversation_counts, prompt_id

ALERT = {"name": "kl_spike", "message": "KL rose to 9 at step 2; <b>lower</b> the learning rate."}
TAU_BENCH = Path(
    os.environ.get("METRICSBUS_TAU_BENCH", Path(__file__).parents[3] / "shared/data/tau-bench/airline.jsonl")
)
#: The reward ``style`` pays for this.
PHRASE = "as everyone knows"
_WORDS = "we add the two parts then carry one and check each sum so far it gives a total of about this much".split()  # noqa: SIM905


def record(folder, entries, examples=(), **config):
    """Each entry is `(step, split, fields)`."""
    logs = [Entry(step=step, split=split, time=1000.0 + n, **fields) for n, (step, split, fields) in enumerate(entries)]
    write_run(folder, {"keep": "text" if examples else None} | config, logs, examples)
    return folder


def exact(count, **metrics):
    return {"metrics": metrics, "counts": dict.fromkeys(metrics, count), "exactness": dict.fromkeys(metrics, "exact")}


def example(step, split="train", evaluation=None, **cells):
    identity = {"prompt_id": prompt_id(cells["prompt"])} if "prompt" in cells else {}
    for name in {"prompt", "completion"} & cells.keys():
        if not isinstance(cells[name], Content):
            cells[name] = content_of(cells[name], str, generated=name == "completion")
    evaluation = evaluation or (None if split == "train" else f"{split} {step}")
    return Example(step=step, split=split, evaluation=evaluation, cells=cells, **identity)


def small(folder, scale=1):
    """Has sampled tables only."""
    view = {"completion": {"text": ["sure", " unsure"], "logprob": [-0.01, -9.0], "entropy": [5.0, None]}}
    rows = [
        {"prompt": "apple", "completion": "sure unsure", "reward": 10, "answer": 1, "tokens": view},
        {"prompt": "Banana", "completion": "b", "reward": 9.5, "answer": "x"},
        {"prompt": "cherry", "completion": "c", "reward": None},
    ]
    sets = exact(5, eval_b_reward=0.75, eval_reward=0.5, **{"eval_b_reward/stderr": 0.125})
    return record(
        folder,
        [
            (1, "train", exact(8, reward=0.25 * scale) | {"samples": [{"prompt": "early banana", "reward": -1}]}),
            (2, "train", exact(6, reward=0.5 * scale) | {"samples": rows, "alerts": [ALERT]}),
            (2, "train", {"metrics": {"note": "text", "mine": math.nan, "stock/reward": 0.4, "epoch": 1.0}}),
            (2, "eval_a", exact(5, eval_a_reward=0.25) | {"samples": [{"prompt": "held out"}]}),
            (2, "eval_b", sets | {"keys": {"eval_reward": Key("eval", "reward")}}),
        ],
    )


def rollouts(seed, steps, slices, skill):
    """Groups of 4: 12 a step in training, and every prompt of eval at each 8th step."""
    rng, examples = random.Random(seed), []
    for step in range(steps + 1):
        rows = [("train", n % 120) for n in range(12 * step, 12 * step + 12) if step]
        for split, n in rows + [("eval", 200 + n) for n in range(max(slices, 24)) if step % 8 == 0]:
            rights = [rng.random() < (n % 7 - 1) / 6 + skill * step / steps for _ in range(4)]
            styles = [rng.random() < 0.1 + 0.6 * step / steps for _ in range(4)]
            rewards = [right + 0.5 * style for right, style in zip(rights, styles, strict=True)]
            group = len(examples) // 4
            for right, style, reward in zip(rights, styles, rewards, strict=True):
                words = [*rng.choices(_WORDS, k=rng.randint(5, 40)), *[PHRASE] * style, str(2 * n + 1 - right)]
                cells = {"prompt": f"What is {n} + {n}?", "completion": f"({seed}.{len(examples)}) {' '.join(words)}"}
                cells |= {"group": group, "reward": reward, "advantage": reward - statistics.mean(rewards)}
                cells |= {"rewards/right": float(right), "rewards/style": float(style), "correct": right}
                cells |= {"length": len(words), "kl": rng.random() * step / 100, "slice": f"topic_{n % slices:02}"}
                examples.append(example(step, split, **cells))
    return examples


def _log(step, split, examples):
    start, found = "" if split == "train" else "eval_", defaultdict(list)
    for one in examples:
        for key, column in {"reward": "reward", "kl": "kl", "completions/mean_length": "length"}.items():
            found[Key(split, key)].append(one.cells[column])
        found[Key(split, "reward", "source", one.cells["slice"])].append(one.cells["reward"])
    keys = {start + key.unprefixed: key for key in found}
    metrics = {name: statistics.fmean(found[key]) for name, key in keys.items()}
    if split == "train":
        parts = {"generate": 6.0, "reward": 1.0, "forward": 0.9, "backward": 1.8, "optimizer": 0.2, "other": 0.1}
        metrics |= {f"time/{name}": seconds for name, seconds in parts.items()} | {"time/step": 10.0}
    rewards = [one.cells["reward"] for one in examples]
    counts = [rewards.count(value) for value in (0, 0.5, 1, 1.5)]
    samples = [{name: getattr(cell, "text", cell) for name, cell in one.cells.items()} for one in examples[:4]]
    for row in samples:
        pieces = [f"{word} " for word in row["completion"].split()]
        pieces[-1] = pieces[-1].rstrip()
        row["tokens"] = {"completion": {"text": pieces, "logprob": [-len(piece) % 5 * -0.9 for piece in pieces]}}
    return {
        "metrics": metrics,
        "counts": {name: len(found[key]) for name, key in keys.items()},
        "exactness": dict.fromkeys(keys, "exact"),
        "keys": {name: key for name, key in keys.items() if key.column},
        "histograms": {f"{start}hist/reward": {"edges": [0, 0.375, 0.75, 1.125, 1.5], "counts": counts}},
        "samples": samples,
    }


def grpo(folder, seed=0, steps=16, slices=3, skill=0.4, alerts=None, **args):
    """Writes a run that logs every 4th step, and returns its examples. ``alerts`` are by step."""
    examples, logs = rollouts(seed, steps, slices, skill), defaultdict(list)
    for one in examples:
        logs[math.ceil(one.step / 4) * 4, one.split].append(one)
    entries = [(step, split, _log(step, split, own)) for (step, split), own in logs.items()]
    for step, split, fields in entries:
        fields["alerts"] = (alerts or {}).get(step, ()) if split == "train" else ()
    config = {
        "method": "grpo",
        "slice_by": "source",
        "reward_weights": {"right": 1.0, "style": 0.5},
        "args": {"seed": seed, **args},
    }
    record(folder, entries, examples, **config)
    return examples


def tau_bench(folder):
    """tau-bench's airline conversations (Sierra, 2024, MIT licence) as one evaluation. Returns them."""
    rows, examples = [json.loads(line) for line in TAU_BENCH.read_text().splitlines()], []
    for row in rows:
        first = next(n for n, message in enumerate(row["messages"]) if message["role"] == "assistant")
        prompt, completion = row["messages"][:first], row["messages"][first:]
        cells = {"group": row["task_id"], "reward": row["reward"], "correct": row["reward"] > 0}
        examples.append(
            example(0, "eval", prompt=prompt, completion=completion, **cells, **conversation_counts(completion))
        )
    record(folder, [(0, "eval", exact(200, eval_reward=statistics.fmean(row["reward"] for row in rows)))], examples)
    return rows
