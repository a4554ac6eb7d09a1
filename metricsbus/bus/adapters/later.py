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
    #: Whether those that follow refer to this one, as updates do to their rollout.
    leads: bool = False


_Item = tuple[Batch | None, Later]


class Waiting:
    def __init__(self) -> None:
        self._items: list[_Item] = []
        self._places = 0

    def add(self, batch: Batch | None, later: Later) -> bool:
        """Gives whether it is time to measure."""
        self._items.append((batch, later))
        self._places += later.places
        return len(self._items) >= MAX_WAITING or self._places >= MAX_PLACES

    def clear(self) -> None:
        self._items, self._places = [], 0

    def runs(self, joining: bool) -> Iterator[tuple[Batch | None, list[Later]]]:
        """Hand everything over: each run that can be measured as one, and its examples."""
        items = self._items
        self.clear()
        leaders = [item for item in items if item[1].leads]
        if joining and len(leaders) > 1 and _run_length(leaders) == len(leaders):
            # As one, they can all go before any of their followers, which so become neighbours too.
            first = next(place for place, (_, later) in enumerate(items) if later.leads)
            items = items[:first] + leaders + [item for item in items[first:] if not item[1].leads]
        while items:
            length = _run_length(items) if joining else 1
            run, items = items[:length], items[length:]
            batch = Batch.joined([batch for batch, _ in run if batch]) if length > 1 else run[0][0]
            yield batch, [later for _, later in run]


def _run_length(items: list[_Item]) -> int:
    """How many of the first items can be measured as one."""
    (first, head), largest = items[0], 0
    for length, (batch, later) in enumerate(items):
        largest = max(largest, later.places)  # all are padded to the longest
        alike = head.kind is not None and later.kind == head.kind and first and batch and first.joins(batch)
        if not alike or largest * (length + 1) > MAX_PLACES:
            return max(length, 1)
    return len(items)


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
