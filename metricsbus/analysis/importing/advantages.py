"""A group's advantages: worked out where the files have none, and checked where they do."""

from collections.abc import Sequence

import numpy as np

from metricsbus.analysis.importing.rewards import is_finite

#: What verl adds to the standard deviation.
_EPSILON = 1e-6
#: Values closer than this differ only by float32's rounding.
_FLAT = 1e-4

#: Each completion's total reward and advantage.
Pairs = Sequence[tuple[float | None, float | None]]


def advantages_of(totals: Sequence[float | None]) -> list[float | None]:
    """GRPO's: the distance from the group's mean, in standard deviations. It is 0 without a reward."""
    scored = np.array([total for total in totals if is_finite(total)])
    if len(set(scored)) < 2:
        return [0.0] * len(totals)
    mean, scale = float(scored.mean()), float(scored.std(ddof=1)) + _EPSILON
    return [(total - mean) / scale if is_finite(total) else 0.0 for total in totals]


def follow_totals(pairs: Pairs) -> bool:
    """Whether the advantages rise with the totals along a straight line, as they do however they were scaled."""
    known = np.array([pair for pair in pairs if all(map(is_finite, pair))], dtype=float)
    if len(known) < 2:
        return True
    centred = known - known.mean(axis=0)
    spreads = np.abs(centred).max(axis=0)
    if spreads.min() < _FLAT:  # scaling can magnify rounding, so only a wide spread on the other side counts
        return bool(spreads.max() < 0.1)
    totals, advantages = (centred / spreads).T
    return bool(np.abs(totals - advantages).max() < 0.01)


def are_one_group(pairs: Pairs) -> bool:
    """Whether the advantages follow the totals and also add up to 0."""
    return abs(sum(advantage or 0 for _, advantage in pairs)) < _FLAT * len(pairs) and follow_totals(pairs)
