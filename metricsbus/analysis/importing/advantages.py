"""A group's advantages: worked out where the files have none, and checked where they do."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from metricsbus.analysis.importing.files import Row
from metricsbus.analysis.importing.rewards import RewardColumns, is_finite, number_in

#: What verl adds to the standard deviation.
_EPSILON = 1e-6
#: Values closer than this differ only by float32's rounding.
_FLAT = 1e-4
#: The search for the columns that are no rewards grows steeply with their number.
_MOST_LEFT_OUT = 4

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


def group_size(pairs: Pairs) -> int | None:
    """The size of the largest equal groups in which one prompt's rows agree with their advantages, if any do.

    A batch holds several groups of one prompt if the data repeats it, or if only its pictures differ.
    """
    if follow_totals(pairs):
        return len(pairs)
    sizes = (size for size in range(len(pairs) // 2, 1, -1) if len(pairs) % size == 0)
    return next((n for n in sizes if all(are_one_group(pairs[at : at + n]) for at in range(0, len(pairs), n))), None)


def pairs_of(rows: Sequence[Row], rewards: RewardColumns, advantage: str) -> Pairs:
    return [(rewards.total_of(row), number_in(row, advantage)) for row in rows]


def columns_that_fit(groups: Sequence[Sequence[Row]], names: Sequence[str], advantage: str) -> Sequence[str]:
    """The most columns whose sum gives the groups' advantages. All of them if no choice does."""

    def fits(chosen: Sequence[str]) -> bool:
        rewards = RewardColumns(dict.fromkeys(chosen, 1.0), None, None)
        return all(group_size(pairs_of(rows, rewards, advantage)) for rows in groups)

    sizes = range(len(names), max(len(names) - _MOST_LEFT_OUT - 1, 0), -1)
    return next((chosen for size in sizes for chosen in combinations(names, size) if fits(chosen)), names)
