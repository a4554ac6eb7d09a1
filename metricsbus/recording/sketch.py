"""A quantile sketch with logarithmic buckets, after DDSketch (Masson et al., 2019).

It is written here because it has to fill on the device, with no read. Merging adds the buckets' weights, so it
loses nothing. A quantile is within 1% of the true one, for magnitudes from 1e-9 to 1e12; smaller ones count as 0.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

ERROR = 0.01
SMALLEST = 1e-9
LARGEST = 1e12
MAX_BINS = 64

_GROWTH = (1 + ERROR) / (1 - ERROR)
_SIDE = math.ceil(math.log(LARGEST / SMALLEST, _GROWTH))
SIZE = 2 * _SIDE + 1

#: The buckets in use, rising, and the weight in each.
Buckets = tuple[np.ndarray, np.ndarray]


def bucket_of(values: Tensor) -> Tensor:
    steps = ((values.abs() / SMALLEST).log() / math.log(_GROWTH)).ceil().clamp(0, _SIDE)
    return (steps * values.sign()).nan_to_num(0.0).long() + _SIDE


def sparse(dense: np.ndarray) -> Buckets:
    used = np.flatnonzero(dense)
    return used, dense[used]


def merge(parts: Sequence[Buckets]) -> Buckets:
    return sparse(np.bincount(np.concatenate([at for at, _ in parts]), np.concatenate([n for _, n in parts])))


def quantile(buckets: Buckets, share: float, low: float, high: float) -> float:
    """The smallest value with at least ``share`` of the weight at or below it."""
    below = np.cumsum(buckets[1])
    return float(_centres(buckets[0], low, high)[np.searchsorted(below, share * below[-1] * (1 - 1e-12))])


def histogram(buckets: Buckets, low: float, high: float) -> dict[str, list[float]]:
    """Bins of equal width between the true minimum and maximum."""
    centres = _centres(buckets[0], low, high)
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-100):
        half = max(0.5, abs(low) * ERROR)
        edges = np.array([low - half, high + half])
    else:
        edges = np.linspace(low, high, min(MAX_BINS, max(8, 2 * len(centres))) + 1)
    return {"edges": edges.tolist(), "counts": np.histogram(centres, edges, weights=buckets[1])[0].tolist()}


def _centres(at: np.ndarray, low: float, high: float) -> np.ndarray:
    steps = at - _SIDE
    return np.clip(np.sign(steps) * SMALLEST * _GROWTH ** np.abs(steps) * (1 - ERROR), low, high)
