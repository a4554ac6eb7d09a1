"""Measuring that is put off, so that several small microbatches can be measured as one.

Straight after a forward pass the CPU's caches are cold, and the same few operations take far longer.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from metricsbus.recording.batch import Batch

#: No more microbatches than this wait, and no more token places, padding included.
MAX_WAITING = 64
MAX_PLACES = 2**15


class Later(NamedTuple):
    """The rest of a report. It holds no graph, only small per-token tensors, and the settings of its own step."""

    #: Takes what was ``seen`` of one microbatch, or of several.
    measure: Callable[[list[Any]], None]
    seen: Any
    places: int
    #: Neighbours that agree in this may be measured as one. None agrees with nothing.
    kind: Any = None


class Waiting:
    def __init__(self) -> None:
        self._items: list[tuple[Batch | None, Later]] = []
        self._places = 0

    def add(self, batch: Batch | None, later: Later) -> bool:
        """Gives whether it is time to measure."""
        self._items.append((batch, later))
        self._places += later.places
        return len(self._items) >= MAX_WAITING or self._places >= MAX_PLACES

    def clear(self) -> None:
        self._items, self._places = [], 0

    def runs(self, joining: bool) -> Iterator[tuple[Batch | None, list[Later]]]:
        """Hand everything over, in order: each run of neighbours that can be measured as one, and its examples."""
        items = self._items
        self.clear()
        start = 0
        while start < len(items):
            first, lead = items[start]
            batches, run, largest = [first] if first else [], [lead], lead.places
            for batch, later in items[start + 1 :] if joining and lead.kind is not None else ():
                largest = max(largest, later.places)  # all are padded to the longest
                fits = largest * (len(run) + 1) <= MAX_PLACES
                if not (fits and later.kind == lead.kind and first and batch and first.joins(batch)):
                    break
                batches.append(batch)
                run.append(later)
            start += len(run)
            yield Batch.joined(batches) if len(run) > 1 else first, run


def join(parts: Sequence[Tensor], sides: int = 1) -> Tensor:
    """Tensors that are ``[rows]`` or ``[rows, time]`` as one, padded on the right with zeros.

    With 2 ``sides``, as pairs have, every first half comes before every second half.
    """
    if len(parts) == 1:
        return parts[0]
    if len({part.shape for part in parts}) == 1:
        whole = torch.stack(tuple(parts))
    else:
        whole = pad_sequence([part.t() for part in parts]).permute(1, 2, 0)
    return whole.unflatten(1, (sides, -1)).transpose(0, 1).contiguous().flatten(0, 2)
