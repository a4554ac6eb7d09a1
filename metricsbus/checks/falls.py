"""Finds the stretch of steps in which a reward fell by more than sampling error explains.

Every stretch, at lengths that grow by half, is compared with the steps before it. The test is a quasi-binomial
likelihood ratio on the reward scaled to 0..1. Unlike a t-test, it is not fooled by one failed prompt in a run that
solves nearly all.
"""

import math
from typing import NamedTuple

import numpy as np

from metricsbus.checks.series import Series, best_run, divergence

#: A policy wanders as it learns, and a large batch shows even that. A fall must be this share of ``Scale.unit``.
LEAST_FALL = 0.3
_LEAST_UNITS = 4
_BLOCK_UNITS = 8
#: In standard errors: what the steps before a fall must show by themselves, and the price of also looking after it.
_LEAST_ALONE, _SECOND_LOOK = 3.0, 0.25


class Scale(NamedTuple):
    """Of the rewards of single completions, over the whole run."""

    low: float
    high: float
    deviation: float

    @property
    def unit(self) -> float:
        """The deviation, which alone would be too small in a run that solves nearly everything or nothing."""
        return max(self.deviation, (self.high - self.low) / 3)

    def position(self, value: float) -> float:
        """0 at the lowest reward, and 1 at the highest."""
        return (value - self.low) / (self.high - self.low) if self.high > self.low else math.nan


class Fall(NamedTuple):
    step: int
    #: None if it has not come back.
    until: int | None
    before: float
    during: float
    #: The first step of those that it is compared with.
    since: int
    #: How many standard errors it is.
    errors: float


def find_fall(rewards: Series, scale: Scale) -> Fall | None:
    """It takes so many standard errors that a run of this length has them once in 1,000 by chance."""
    if len(rewards) < 2 or scale.high <= scale.low:
        return None
    scaled = rewards.scaled(scale.low, scale.high)
    least = LEAST_FALL * scale.unit / (scale.high - scale.low)
    found, (since, gap, start, stop) = _strongest(scaled, least)
    if found < math.sqrt(2 * math.log(1000 * max(rewards.last[-1], 10))):
        return None
    before, during = rewards[since:gap].mean, rewards[start:stop].mean
    for _ in range(2):
        after_first = rewards[since + 1 :]
        begin, end = best_run((0.55 * before + 0.45 * during) * after_first.count - after_first.total)
        start, stop = since + 1 + begin, since + 1 + end
        before, during = rewards[since : min(gap, start)].mean, rewards[start:stop].mean
    # A lucky last step is no recovery.
    has_passed = rewards[stop:].units >= _BLOCK_UNITS and len(rewards) - stop >= 2
    until = int(rewards.last[stop - 1]) if has_passed else None
    return Fall(int(rewards.first[start]), until, before, during, int(rewards.first[since]), found)


def _strongest(scaled: Series, least: float) -> tuple[float, tuple[int, ...]]:
    """The standard errors of the clearest fall, and its bins: the start and stop before it, and its own."""
    size = len(scaled)
    sums = np.zeros((3, size + 1))
    sums[:, 1:] = np.cumsum([scaled.count, scaled.total, scaled.squares], axis=1)
    starts, dispersion = np.tile(np.arange(1, size), 4), _dispersion(sums)
    best: tuple[float, tuple[int, ...]] = (0.0, (0, 0, 0, 0))
    for length in np.unique(np.ceil(1.5 ** np.arange(math.log(size, 1.5) + 1)).astype(int)):
        # Three windows just before the stretch, and one further back for a slow decline.
        widths = np.repeat([length // 4 + 1, length, 4 * length + 4, length], size - 1)
        gaps = np.maximum(starts - np.repeat([0, 0, 0, length], size - 1), 1)
        edges = np.stack([np.maximum(gaps - widths, 0), gaps, starts, np.minimum(starts + length, size)])
        before, during = sums[:, edges[1]] - sums[:, edges[0]], sums[:, edges[3]] - sums[:, edges[2]]
        high, low = before[1] / before[0], during[1] / during[0]
        is_large = (high > low) & ((high - low >= least) | (low <= high / 2)) & (during[0] >= _LEAST_UNITS)
        if is_large.any():
            # As many steps after it add to the evidence, if it came back. With equal widths, a trend cancels out.
            after = sums[:, np.minimum(edges[3] + edges[1] - edges[0], size)] - sums[:, edges[3]]
            alone, around = (
                _standard_errors(usual[:, is_large], during[:, is_large], dispersion)
                for usual in (before, before + after)
            )
            errors = np.where(alone > _LEAST_ALONE, np.maximum(alone, around - _SECOND_LOOK), alone)
            best = max(best, (float(errors.max()), tuple(edges[:, is_large][:, errors.argmax()].tolist())))
    return best


def _standard_errors(before: np.ndarray, during: np.ndarray, dispersion: float) -> np.ndarray:
    count, total, squares = np.stack([before, during], axis=1)
    means = total / count
    deviance = 2 * (count * divergence(means, total.sum(0) / count.sum(0))).sum(0)
    local = (squares - total * means).sum(0) / np.maximum((total * (1 - means)).sum(0), 1e-9)
    ratio = deviance / np.clip(np.maximum(local, dispersion), 1e-3, 1)
    # The dispersion is estimated, so the ratio is a squared t. This is Wallace's approximation of its z.
    freedom = 2 * count.sum(0)
    return np.sign(means[0] - means[1]) * np.sqrt(freedom * np.log1p(np.maximum(ratio, 0) / freedom))


def _dispersion(sums: np.ndarray) -> float:
    """The variance between neighbouring units, as a share of what it would be if each were only 0 or 1."""
    edges = np.searchsorted(sums[0], np.arange(0, sums[0, -1] - _BLOCK_UNITS / 2, _BLOCK_UNITS))
    count, total, squares = np.diff(sums[:, np.unique([0, *edges, sums.shape[1] - 1])])
    means = total / count
    greatest = (total * (1 - means)).sum()
    spread = ((squares - total * means) * count / np.maximum(count - 1, 1)).sum()
    return float(spread / greatest) if greatest > 1e-9 else 0.1
