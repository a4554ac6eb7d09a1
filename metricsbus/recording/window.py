"""One rank's values since the last log. They are held as they come and reduced together, on their own device."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsbus.recording import keys, sketch
from metricsbus.recording.samples import SampleBuffer
from metricsbus.recording.statistics import Name, Table, as_states, merge, merge_named

MAX_KEYS = 10_000
#: Values are reduced once this many are held. A call counts as ``CALL_COST`` values, for its Python objects.
MAX_HELD = 2**20
CALL_COST = 512
#: Reductions that keep a sketch. Only the first logs quantiles as well as the histogram.
SKETCHED = ("histogram", "distribution")

_CPU = torch.device("cpu")


class Slices(NamedTuple):
    column: str
    labels: Sequence[str]
    #: For each value, its place in ``labels``.
    which: Tensor


@cache
def float64_device(device: torch.device) -> torch.device:
    """``device``, or the host if it has no float64, as on MPS and some XPUs."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError):
        return _CPU
    return device


class Window:
    def __init__(self, max_samples: int = 0) -> None:
        self.reductions: dict[str, str] = {}
        self.reweighted: set[str] = set()
        self.samples = SampleBuffer(max_samples)
        self._tensors: list[tuple[str, Tensor, Tensor | None, Slices | None]] = []
        self._numbers: list[tuple[str, float, float]] = []
        self._held = 0
        self._states: dict[torch.device, tuple[tuple[Name, ...], Tensor]] = {}
        self._sketches: dict[tuple[str, torch.device], Tensor] = {}
        self._overflowed: set[str] = set()
        self._lock = threading.Lock()  # DataParallel records from several threads

    def declare(self, key: str, reduction: str) -> None:
        keys.check_key(key)
        if key not in self.reductions and len(self.reductions) >= MAX_KEYS:
            raise ValueError(f"{key!r} is past the limit of {MAX_KEYS} keys a log; to split by a value, use slice_by=.")
        if (known := self.reductions.setdefault(key, reduction)) != reduction:
            raise ValueError(f"{key!r} was recorded with {known}(); give {reduction}() a key of its own.")

    def add(self, key: str, values: Tensor, weights: Tensor | None = None, slices: Slices | None = None) -> None:
        """Hold flat tensors that nobody else will change."""
        self._tensors.append((key, values, weights, slices))
        self._held += CALL_COST + values.numel()
        if self._held > MAX_HELD:
            self._reduce()

    def add_number(self, key: str, value: float, weight: float) -> None:
        self._numbers.append((key, value, weight))
        self._held += CALL_COST
        if self._held > MAX_HELD:
            self._reduce()

    def table(self) -> Table:
        """Everything so far, read from the devices. The window stays open."""
        self._reduce()
        parts = [(names, states.cpu()) for names, states in self._states.values()]
        if not parts:
            return Table()
        names, states, overflowed = merge_named(parts) if len(parts) > 1 else (*parts[0], set())
        dense: dict[str, np.ndarray] = {}
        for (key, _), counts in self._sketches.items():
            dense[key] = dense.get(key, 0) + counts.cpu().numpy()
        return Table(
            dict(self.reductions),
            names,
            states.numpy(),
            {key: sketch.sparse(counts) for key, counts in dense.items()},
            frozenset(self.reweighted),
            frozenset(self._overflowed | overflowed),
        )

    def _reduce(self) -> None:
        with self._lock:
            self._held = 0
            # Slices, not swaps: another thread may be appending.
            tensors, numbers = self._tensors[:], self._numbers[:]
            del self._tensors[: len(tensors)], self._numbers[: len(numbers)]
            # Joining only like with like keeps every digit: int64 beside float32 would become float32.
            alike = defaultdict(list)
            for item in tensors:
                _, values, weights, _ = item
                alike[values.device, values.dtype, None if weights is None else weights.dtype].append(item)
            piles: dict[torch.device, _Pile] = {}
            for (origin, _, _), items in alike.items():
                device = float64_device(origin)
                piles.setdefault(device, _Pile(device)).add_tensors(items)
            if numbers:
                piles.setdefault(_CPU, _Pile(_CPU)).add_numbers(numbers)
            for device, pile in piles.items():
                self._absorb(device, pile)

    def _absorb(self, device: torch.device, pile: "_Pile") -> None:
        values, weights, slots = (torch.cat(part) for part in zip(*pile.parts, strict=True))
        columns = as_states(values, weights)
        fresh = (tuple(pile.slots), merge(columns, slots, len(pile.slots)))
        if device in self._states or any(column for _, column, _ in pile.slots):
            names, states, overflowed = merge_named(filter(None, [self._states.get(device), fresh]))
            fresh = (names, states)
            self._overflowed |= overflowed
        self._states[device] = fresh
        for (key, column, _), slot in pile.slots.items():
            if not column and self.reductions[key] in SKETCHED:
                own, weight = pile.select(slot, values, columns[0])
                counts = self._sketches.get((key, device))
                counts = values.new_zeros(sketch.SIZE) if counts is None else counts
                self._sketches[key, device] = counts.index_add(0, sketch.bucket_of(own), weight)


class _Pile:
    """All the held values of one device in a row, each with its weight and the slot of its state."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.slots: dict[Name, int] = {}
        self.parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self._host_slots: list[np.ndarray] = []

    def add_tensors(self, items: list[tuple[str, Tensor, Tensor | None, Slices | None]]) -> None:
        names, tensors, weights, slices = zip(*items, strict=True)
        values = self._wide(torch.cat(tensors))
        weight = torch.ones_like(values) if weights[0] is None else self._wide(torch.cat(weights))
        self._add(values, weight, np.repeat(self._slots_of(names), [tensor.numel() for tensor in tensors]))
        for key, own, own_weight, by in items if any(slices) else ():
            if by is not None:
                slots = [self.slots.setdefault((key, by.column, label), len(self.slots)) for label in by.labels]
                own = self._wide(own)
                own_weight = torch.ones_like(own) if own_weight is None else self._wide(own_weight)
                self.parts.append((own, own_weight, self._sent(np.array(slots))[by.which.to(self.device)]))
                self._host_slots.append(np.full(len(own), -1))

    def add_numbers(self, numbers: list[tuple[str, float, float]]) -> None:
        names, values, weights = zip(*numbers, strict=True)
        both = torch.from_numpy(np.array([values, weights], dtype=np.float64))
        self._add(both[0], both[1], self._slots_of(names))

    def select(self, slot: int, *tensors: Tensor) -> list[Tensor]:
        """The elements of one slot. The host knows where they are, so the device is not asked."""
        where = self._sent(np.flatnonzero(np.concatenate(self._host_slots) == slot))
        return [tensor.index_select(0, where) for tensor in tensors]

    def _add(self, values: Tensor, weights: Tensor, slots: np.ndarray) -> None:
        self.parts.append((values, weights, self._sent(slots)))
        self._host_slots.append(slots)

    def _slots_of(self, names: Sequence[str]) -> np.ndarray:
        slot = {key: self.slots.setdefault((key, "", ""), len(self.slots)) for key in dict.fromkeys(names)}
        return np.fromiter(map(slot.__getitem__, names), np.int64, len(names))

    def _wide(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device).double()

    def _sent(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)
