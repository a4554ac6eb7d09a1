"""Small records with known contents."""

from metricsbus.entry import Entry
from metricsbus.notices import Notices
from metricsbus.sinks.record import Record

ALERT = {"name": "kl_spike", "message": "KL rose to 9 at step 2; <b>lower</b> the learning rate."}


def record(folder, entries):
    """Each entry is `(step, split, fields)`."""
    writer = Record(folder, Notices())
    for index, (step, split, fields) in enumerate(entries):
        writer.write(Entry(step=step, split=split, time=1000.0 + index, **fields))
    return folder


def exact(count, **metrics):
    return {"metrics": metrics, "counts": dict.fromkeys(metrics, count), "exactness": dict.fromkeys(metrics, "exact")}


def small(folder, scale=1):
    view = {"completion": {"text": ["sure", " unsure"], "logprob": [-0.01, -9.0], "entropy": [5.0, None]}}
    rows = [
        {"prompt": "apple", "completion": "sure unsure", "reward": 10, "answer": 1, "tokens": view},
        {"prompt": "Banana", "completion": "b", "reward": 9.5, "answer": "x"},
        {"prompt": "cherry", "completion": "c", "reward": None},
    ]
    sets = exact(5, eval_b_reward=0.75, eval_reward=0.5, **{"eval_b_reward/stderr": 0.125})
    slices = exact(2, **{"eval_a_reward/by_source/x": 0.0, "eval_a_reward/by_source/y": 0.5})
    return record(
        folder,
        [
            (1, "train", exact(8, reward=0.25 * scale) | {"samples": [{"prompt": "early banana", "reward": -1}]}),
            (2, "train", exact(6, reward=0.5 * scale) | {"samples": rows, "alerts": [ALERT]}),
            (2, "train", {"metrics": {"note": "text", "mine": float("nan"), "stock/reward": 0.4, "epoch": 1.0}}),
            (2, "eval_a", exact(5, eval_a_reward=0.25) | {"samples": [{"prompt": "held out"}]}),
            (2, "eval_a", slices),
            (2, "eval_b", sets),
        ],
    )
