"""Lays the values that a window holds on one device end to end, so that one merge reduces them all."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.recording.alignment import Slices
from metricsbus.recording.statistics import Name
from metricsbus.tensors.devices import send


class FlatBuffer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: The number of each state that values go into.
        self.slots: dict[Name, int] = {}
        #: Where the values of each unsliced name are. The host knows, so the device is not asked.
        self.spans: list[tuple[str, slice]] = []
        self._values: list[Tensor] = []
        self._part_slots: list[int] = []
        #: The parts that have weights other than 1, and those whose values go to several slots.
        self._weights: list[tuple[slice, Tensor]] = []
        self._scattered: list[tuple[slice, Tensor]] = []
        self._size = 0

    def add(self, name: str, values: Tensor, weights: Tensor | None = None, slices: Slices | None = None) -> None:
        span = slice(self._size, self._size + values.shape[0])
        self._size = span.stop
        self._values.append(send(values, self.device))
        if weights is not None:
            self._weights.append((span, send(weights, self.device)))
        if slices is None:
            self._part_slots.append(self._slot((name, "", "")))
            self.spans.append((name, span))
        else:
            slots = self._tensor([self._slot((name, slices.column, label)) for label in slices.labels])
            self._part_slots.append(0)
            self._scattered.append((span, slots[send(slices.which, self.device)]))

    def add_numbers(self, numbers: Iterable[tuple[str, float, float]]) -> None:
        """Each is a name, a value and a weight."""
        by_name: dict[str, list[tuple[float, float]]] = {}
        for name, value, weight in numbers:
            by_name.setdefault(name, []).append((value, weight))
        for name, pairs in by_name.items():
            values, weights = torch.from_numpy(np.array(pairs, dtype=np.float64)).unbind(1)
            self.add(name, values, weights)

    def joined(self) -> tuple[Tensor, Tensor, Tensor]:
        """Every value in float64, its weight, and its slot."""
        # An empty float64 part makes the join convert each of the others straight to that.
        values = torch.cat([torch.empty(0, dtype=torch.float64, device=self.device), *self._values])
        weights = torch.ones_like(values)
        sizes = self._tensor([part.shape[0] for part in self._values])
        slots = self._tensor(self._part_slots).repeat_interleave(sizes, output_size=self._size)
        for whole, parts in ((weights, self._weights), (slots, self._scattered)):
            for span, part in parts:
                whole[span] = part
        return values, weights, slots

    def _slot(self, name: Name) -> int:
        return self.slots.setdefault(name, len(self.slots))

    def _tensor(self, numbers: Any) -> Tensor:
        return send(torch.from_numpy(np.asarray(numbers, dtype=np.int64)), self.device)
