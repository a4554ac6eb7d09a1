"""A quantile sketch with logarithmic buckets, after DDSketch (Masson et al., 2019).

It is written here because it has to fill on the device, with no read. Merging adds the buckets' weights, so it
loses nothing. A quantile is within 1% of the true one, for magnitudes from 1e-9 to 1e12; smaller ones count as 0.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

ERROR = 0.01
SMALLEST = 1e-9
LARGEST = 1e12
MAX_BINS = 64
#: Reductions that keep a sketch. Only the first logs quantiles as well as the histogram.
SKETCHED = ("histogram", "distribution")

_GROWTH = (1 + ERROR) / (1 - ERROR)
_SIDE = math.ceil(math.log(LARGEST / SMALLEST, _GROWTH))
SIZE = 2 * _SIDE + 1

#: The buckets in use, rising, and the weight in each.
Buckets = tuple[np.ndarray, np.ndarray]


class Sketches:
    """The sketch of each name, filled on the device of its values. A name with few values keeps just those."""

    def __init__(self) -> None:
        #: ``[2, n]``: buckets, which may repeat, and their weights.
        self._entries: dict[tuple[str, torch.device], Tensor] = {}

    def copy(self) -> "Sketches":
        other = Sketches()
        other._entries = dict(self._entries)
        return other

    def add(self, values: Tensor, weights: Tensor, spans: Sequence[tuple[str, slice]]) -> None:
        if not spans:
            return
        own_values, own_weights = (torch.cat([whole[span] for _, span in spans]) for whole in (values, weights))
        fresh = torch.stack([bucket_of(own_values).to(weights.dtype), own_weights])
        for (name, _), entries in zip(spans, fresh.split([s.stop - s.start for _, s in spans], 1), strict=True):
            earlier = self._entries.get((name, values.device))
            entries = entries.clone() if earlier is None else torch.cat([earlier, entries], 1)
            if entries.shape[1] > SIZE:
                summed = weights.new_zeros(SIZE).index_add_(0, entries[0].long(), entries[1])
                entries = torch.stack([torch.arange(SIZE, dtype=summed.dtype, device=summed.device), summed])
            self._entries[name, values.device] = entries

    def read(self) -> dict[str, Buckets]:
        """With one read from each device."""
        parts: dict[str, list[Buckets]] = {}
        for device in {device for _, device in self._entries}:
            held = {name: entries for (name, where), entries in self._entries.items() if where == device}
            ends = np.cumsum([entries.shape[1] for entries in held.values()])
            on_host = np.split(torch.cat(list(held.values()), 1).cpu().numpy(), ends[:-1], 1)
            for name, (buckets, weights) in zip(held, on_host, strict=True):
                parts.setdefault(name, []).append((buckets.astype(np.int64), weights))
        return {name: merge(buckets) for name, buckets in parts.items()}


def bucket_of(values: Tensor) -> Tensor:
    steps = ((values.abs() / SMALLEST).log() / math.log(_GROWTH)).ceil().clamp(0, _SIDE)
    return (steps * values.sign()).nan_to_num(0.0).long() + _SIDE


def merge(parts: Sequence[Buckets]) -> Buckets:
    dense = np.bincount(np.concatenate([at for at, _ in parts]), np.concatenate([n for _, n in parts]))
    used = np.flatnonzero(dense)
    return used, dense[used]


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
