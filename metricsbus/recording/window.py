"""One rank's values since the last log. They are held as they come and reduced together, on their own device."""

import threading
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsbus.recording import sketch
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
        #: By key, device and dtypes: values, or pairs of values and weights. Only like is joined with like, which
        #: keeps every digit: int64 beside float32 would become float32.
        self.streams: dict[tuple[str, torch.device, torch.dtype, torch.dtype | None], list[Any]] = {}
        self._sliced: list[tuple[str, Tensor, Tensor | None, Slices]] = []
        self._numbers: list[tuple[str, Sequence[float], float]] = []
        self._held = 0
        self._states: dict[torch.device, tuple[tuple[Name, ...], Tensor]] = {}
        self._sketches: dict[tuple[str, torch.device], Tensor] = {}
        self._overflowed: set[str] = set()
        self._lock = threading.Lock()  # DataParallel records from several threads

    def declare(self, key: str, reduction: str) -> None:
        if key not in self.reductions and len(self.reductions) >= MAX_KEYS:
            raise ValueError(f"{key!r} is past the limit of {MAX_KEYS} keys a log; to split by a value, use slice_by=.")
        if (known := self.reductions.setdefault(key, reduction)) != reduction:
            raise ValueError(f"{key!r} was recorded with {known}(); give {reduction}() a key of its own.")

    def add(self, key: str, values: Tensor, weights: Tensor | None = None, slices: Slices | None = None) -> None:
        """Hold flat tensors that nobody else will change."""
        stream = self.streams.setdefault(
            (key, values.device, values.dtype, None if weights is None else weights.dtype), []
        )
        stream.append(values if weights is None else (values, weights))
        if slices is not None:
            self._sliced.append((key, values, weights, slices))
        self._held += CALL_COST + values.numel()
        if self._held > MAX_HELD:
            self._reduce()

    def add_copy(self, key: str, values: Tensor) -> None:
        """``add`` for a flat tensor that its owner may change, or for a key that gets nothing but scalars."""
        kind = (key, values.device, values.dtype, None)
        stream = self.streams.get(kind) or self.streams.setdefault(kind, [])
        stream.append((values.detach() if values.requires_grad else values).clone())
        self._held += CALL_COST + values.numel()
        if self._held > MAX_HELD:
            self._reduce()

    def add_numbers(self, key: str, values: Sequence[float], weight: float) -> None:
        """Hold Python numbers, each with this weight."""
        self._numbers.append((key, values, weight))
        self._held += CALL_COST + len(values)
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
        with self._lock, torch.inference_mode():
            self._held = 0
            piles = {device: _Pile(device) for device in {_CPU, *(float64_device(s[1]) for s in list(self.streams))}}
            for (key, device, _, weighted), stream in list(self.streams.items()):
                if items := _taken(stream):
                    values, weights = (items, None) if weighted is None else zip(*items, strict=True)
                    piles[float64_device(device)].add(key, _joined(values), _joined(weights) if weights else None)
            for key, values, weights, slices in _taken(self._sliced):
                piles[float64_device(values.device)].add(key, values, weights, slices)
            if numbers := _taken(self._numbers):
                piles[_CPU].add_numbers(numbers)
            for device, pile in piles.items():
                if pile.slots:
                    self._absorb(device, pile)

    def _absorb(self, device: torch.device, pile: "_Pile") -> None:
        values, weights, slots = pile.joined()
        columns = as_states(values, weights)
        fresh = (tuple(pile.slots), merge(columns, slots, len(pile.slots)))
        if device in self._states or any(column for _, column, _ in pile.slots):
            names, states, overflowed = merge_named(filter(None, [self._states.get(device), fresh]))
            fresh = (names, states)
            self._overflowed |= overflowed
        self._states[device] = fresh
        for (key, column, _), slot in pile.slots.items():
            if not column and self.reductions[key] in SKETCHED:
                own, weight = (torch.cat([part[span] for span in pile.spans(slot)]) for part in (values, columns[0]))
                counts = self._sketches.get((key, device))
                counts = values.new_zeros(sketch.SIZE) if counts is None else counts
                self._sketches[key, device] = counts.index_add(0, sketch.bucket_of(own), weight)


def _taken(items: list[Any]) -> list[Any]:
    """Empty the list in a way that loses nothing if another thread is adding to it."""
    taken = items[:]
    del items[: len(taken)]
    return taken


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if not parts[0].ndim:
        return torch.stack(tuple(parts))
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


class _Pile:
    """All the held values of one device in a row, each with its weight and the slot of its state."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.slots: dict[Name, int] = {}
        self._values: list[Tensor] = []
        self._weights: list[Tensor | None] = []
        #: For each part, its one slot; for a sliced part, -1, with each value's slot in ``_scattered``.
        self._part_slots: list[int] = []
        self._scattered: list[tuple[int, Tensor]] = []

    def add(self, key: str, values: Tensor, weights: Tensor | None = None, slices: Slices | None = None) -> None:
        if slices is None:
            self._part_slots.append(self._slot((key, "", "")))
        else:
            slots = self._sent([self._slot((key, slices.column, label)) for label in slices.labels])
            self._scattered.append((len(self._values), slots[slices.which.to(self.device)]))
            self._part_slots.append(-1)
        if values.device != self.device:
            values, weights = values.to(self.device), weights if weights is None else weights.to(self.device)
        self._values.append(values)
        self._weights.append(weights)

    def add_numbers(self, numbers: list[tuple[str, Sequence[float], float]]) -> None:
        by_key: dict[str, tuple[list[float], list[float]]] = {}
        for key, given, weight in numbers:
            values, weights = by_key.setdefault(key, ([], []))
            values += given
            weights += [weight] * len(given)
        for key, lists in by_key.items():
            both = np.array(lists, dtype=np.float64)
            self.add(key, torch.from_numpy(both[0]), torch.from_numpy(both[1]))

    def joined(self) -> tuple[Tensor, Tensor, Tensor]:
        sizes = [part.shape[0] for part in self._values]
        self._ends = [0, *accumulate(sizes)]
        # An empty float64 part makes the join convert each of the others straight to that.
        wide = torch.empty(0, dtype=torch.float64, device=self.device)
        values = torch.cat([wide, *self._values])
        weights = torch.ones_like(values)
        for part, own in enumerate(self._weights):
            if own is not None:
                weights[self._ends[part] : self._ends[part + 1]] = own
        slots = self._sent(np.repeat(self._part_slots, sizes))
        for part, own in self._scattered:
            slots[self._ends[part] : self._ends[part + 1]] = own
        return values, weights, slots

    def spans(self, slot: int) -> list[slice]:
        """Where one slot's values are. The host knows, so the device is not asked."""
        return [slice(self._ends[n], self._ends[n + 1]) for n, own in enumerate(self._part_slots) if own == slot]

    def _slot(self, name: Name) -> int:
        return self.slots.setdefault(name, len(self.slots))

    def _sent(self, slots: Any) -> Tensor:
        return torch.from_numpy(np.asarray(slots, dtype=np.int64)).to(self.device, non_blocking=True)
