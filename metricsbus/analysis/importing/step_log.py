"""The log of one imported step, from groups that come one at a time. A step may be larger than memory."""

import math
from collections.abc import Mapping
from dataclasses import replace

from metricsbus.analysis.importing.logs import Group, Measured, measure_groups, sample_groups, sample_rows
from metricsbus.common.entry import Entry

#: A step with more rows is measured in parts. Its log then lacks the rewards' shares, which cannot be merged.
ROWS_PER_PART = 20_000


class StepLog:
    def __init__(self, weights: Mapping[str, float]) -> None:
        self._weights = weights
        self._waiting: list[Group] = []
        self._rows = 0
        self._sample: list[Group] = []
        self._measured: Measured | None = None

    def add(self, group: Group) -> None:
        if self._rows >= ROWS_PER_PART:
            self._measure()
        self._waiting.append(group)
        self._rows += len(group)

    def entry(self, time: float) -> Entry:
        self._measure()
        first, measured = self._sample[0][0], self._measured or {}
        prefix = "" if first.split == "train" else f"{first.split}_"
        return Entry(
            step=first.step,
            split=first.split,
            time=time,
            metrics={prefix + key: float(value) for key, (value, _) in measured.items()},
            counts={prefix + key: count for key, (_, count) in measured.items()},
            exactness={prefix + key: "exact" for key in measured},
            # Every column of a file is in its tables, the answers too.
            samples=sample_rows([[replace(example, roles={}) for example in group] for group in self._sample]),
        )

    def _measure(self) -> None:
        part = measure_groups(self._waiting, self._weights)
        self._measured = part if self._measured is None else _merged(self._measured, part)
        self._sample = sample_groups([*self._sample, *self._waiting])
        self._waiting, self._rows = [], 0


def _merged(a: Measured, b: Measured) -> Measured:
    merged: Measured = {}
    for key in [key for key in a | b if not key.endswith("/share")]:
        parts = [side[key] for side in (a, b) if key in side]
        count = sum(count for _, count in parts)
        if key.startswith("nonfinite/"):
            merged[key] = sum(value for value, _ in parts), count
        elif key == "reward_std" or key.endswith("/std"):
            merged[key] = _deviation(a, b, key, "reward" if key == "reward_std" else f"{key[:-3]}mean")
        else:
            merged[key] = sum(value * count for value, count in parts) / count, count
    return merged


def _deviation(a: Measured, b: Measured, key: str, mean_key: str) -> tuple[float, int]:
    sides = [(*side[mean_key], side.get(key, (0.0, 0))[0]) for side in (a, b) if mean_key in side]
    count = sum(n for _, n, _ in sides)
    centre = sum(mean * n for mean, n, _ in sides) / count
    squares = sum((n - 1) * deviation**2 + n * (mean - centre) ** 2 for mean, n, deviation in sides)
    return math.sqrt(squares / (count - 1)), count
