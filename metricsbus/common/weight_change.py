"""How far training has moved the weights, as seen on a small fixed sample of them."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class WeightChange:
    """The sample at one log. Adam moves a weight by up to about the learning rate in each step.

    This is no logged key: the sample depends on how the weights are sharded, and starts anew at a resume.
    """

    #: The step after which the sample was first read: 0, or that of the checkpoint that the run resumed from.
    since: int
    #: That of most sampled weights. Where the optimizer keeps float32 copies of half-precision weights, it is float32.
    dtype: str
    #: The sampled weights, summed over ranks.
    count: int
    #: The share that is NaN or infinite. These count as 0 in all that follows.
    nonfinite: float
    #: The mean absolute value.
    size: float
    #: The share that differs from its value at ``since``. It stays low if rounding swallows the updates.
    moved: float
    #: The mean absolute difference from the values at ``since``.
    distance: float
    #: The mean absolute difference from the values at the log before.
    update: float


def merge_ranks(changes: Iterable[WeightChange | None]) -> WeightChange | None:
    """One value for the samples of all ranks. None if no rank has one."""
    known = [change for change in changes if change is not None]
    if not known:
        return None
    count = sum(change.count for change in known)
    means = {
        name: sum(getattr(change, name) * change.count for change in known) / count
        for name in ("nonfinite", "size", "moved", "distance", "update")
    }
    return WeightChange(known[0].since, known[0].dtype, count, **means)
