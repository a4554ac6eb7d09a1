"""A value over the steps of a run, and the test for a stretch in which a share is too high.

The unit is a prompt at one step: a group of completions, or a pair. Completions of one prompt are alike, so counting
each of them would overstate the evidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

#: Faults that are there from the start are looked for in this many steps.
FIRST_STEPS = 10


@dataclass(frozen=True)
class Series:
    """Sums over the units in each bin. A bin is one step of the examples, or the steps between two logs."""

    first: np.ndarray
    last: np.ndarray
    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    @staticmethod
    def of_units(steps: np.ndarray, values: np.ndarray) -> "Series":
        """A bin for each step. NaN is left out."""
        known = np.isfinite(values)
        bins, index = np.unique(steps[known], return_inverse=True)
        sums = (np.bincount(index, values[known] ** power, len(bins)) for power in range(3))
        return Series(bins, bins, *sums)

    @staticmethod
    def of_bins(bins: Sequence[Sequence[float]]) -> "Series":
        first, last, count, total, squares = np.array(bins, dtype=float).reshape(-1, 5).T
        return Series(first.astype(int), last.astype(int), count, total, squares)

    def __len__(self) -> int:
        return len(self.count)

    def __getitem__(self, bins: slice | np.ndarray) -> "Series":
        return Series(self.first[bins], self.last[bins], self.count[bins], self.total[bins], self.squares[bins])

    @property
    def units(self) -> float:
        return float(self.count.sum())

    @property
    def mean(self) -> float:
        """NaN if it is empty, so that no comparison holds."""
        return float(self.total.sum()) / units if (units := self.units) else math.nan

    @property
    def variance(self) -> float:
        return max(float(self.squares.sum()) / units - self.mean**2, 0.0) if (units := self.units) else math.nan

    @property
    def means(self) -> np.ndarray:
        return self.total / self.count

    def between(self, first: float, last: float | None = None) -> "Series":
        """The bins that have any of these steps."""
        return self[(self.last >= first) & (self.first <= (math.inf if last is None else last))]

    def head(self, units: float) -> "Series":
        """The fewest first bins that have this many units, or else all."""
        return self[: int(np.searchsorted(self.count.cumsum(), units)) + 1]

    def tail(self, units: float) -> "Series":
        return self[max(len(self) - 1 - int(np.searchsorted(self.count[::-1].cumsum(), units)), 0) :]

    def scaled(self, zero: float, one: float) -> "Series":
        """With these two values moved to 0 and 1."""
        span = one - zero
        squares = self.squares - 2 * zero * self.total + zero**2 * self.count
        return Series(self.first, self.last, self.count, (self.total - zero * self.count) / span, squares / span**2)


class HighStretch(NamedTuple):
    step: int
    #: None if it lasts to the end.
    until: int | None
    share: float
    #: The share before it. None if it is there from the start.
    before: float | None


def divergence(share: np.ndarray | float, expected: np.ndarray | float) -> np.ndarray:
    """The Kullback-Leibler divergence of two shares. n units stray that far with a chance below exp(-n * this)."""
    p, q = np.clip(share, 1e-12, 1 - 1e-12), np.clip(expected, 1e-12, 1 - 1e-12)
    return p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))


def best_run(gains: np.ndarray) -> tuple[int, int]:
    """The start and stop of the run of items with the highest sum: [-1, 2, -1, 3, -2] gives (1, 4)."""
    sums = np.concatenate([[0.0], gains.cumsum()])
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    return stop - int(sums[stop::-1].argmin()), stop


def high_stretch(shares: Series, usual: float, least: float, group_size: float = 1) -> HighStretch | None:
    """The steps in which the share is at least ``least``, and too far above ``usual`` to be chance.

    Give ``group_size`` for a share of completions. Those of one prompt are taken to have a correlation of one half.
    """
    weight = 2 * group_size / (group_size + 1)
    start, stop = best_run(shares.total - (usual + 2 * least) / 3 * shares.count)
    if start == stop:
        return None
    if (level := (shares[start:stop].mean + usual) / 2) > least:
        start, stop = best_run(shares.total - level * shares.count)
    peak = shares[start:stop].mean

    def is_alike(part: Series) -> bool:
        return not part.units or part.mean >= least or weight * part.units * divergence(part.mean, peak) < 3

    start, stop = 0 if is_alike(shares[:start]) else start, len(shares) if is_alike(shares[stop:]) else stop
    inside = shares[start:stop]
    if outside := shares.units - inside.units:
        usual = max(usual, (shares.total.sum() - inside.total.sum()) / outside)
    # There is only one way to be there from the start, but a long run has many stretches to be unlucky in.
    is_from_start = start == 0 and (stop == len(shares) or inside.last[-1] - inside.first[0] + 1 >= FIRST_STEPS)
    needed = 6 if is_from_start else 9 + math.log(shares.last[-1] + 1)
    if inside.mean < max(least, usual) or weight * inside.units * divergence(inside.mean, usual) < needed:
        return None
    until = None if stop == len(shares) else int(inside.last[-1])
    return HighStretch(int(inside.first[0]), until, inside.mean, shares[:start].mean if start else None)
