"""One rank's values since the last log. The window alone leaves out filler and applies slices."""

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsbus.observations.batch import Batch
from metricsbus.recording import alignment
from metricsbus.recording.alignment import Slices
from metricsbus.recording.flat_buffer import FlatBuffer
from metricsbus.recording.sketch import SKETCHED, Sketches
from metricsbus.recording.statistics import Name, Table, as_states, merge, merge_named
from metricsbus.tensors.devices import CPU, float64_device
from metricsbus.text import keys
from metricsbus.text.labels import Labeler

MAX_KEYS = 10_000
#: Values are reduced once this many are held. A call counts as ``CALL_COST`` values, for its Python objects.
MAX_HELD = 2**18
CALL_COST = 128
#: A reduction goes through every key, so with thousands of keys it also waits for this much for each.
_HELD_A_KEY = 4 * CALL_COST

#: A column's name, or ``{name: labels}``. None stands for the window's own column.
SliceBy = str | Mapping[str, Sequence[Any]] | None
#: As ``slice_by``: not even by the window's own column.
UNSLICED: SliceBy = {}


class Stat(NamedTuple):
    """Values on their way into a window. They have no graph, and nobody changes them."""

    name: str
    reduction: str
    values: Tensor
    #: Of the same shape as the values.
    weights: Tensor | None = None
    #: The examples that the values line up with. None if they are not per example.
    batch: Batch | None = None
    slice_by: SliceBy = None


class Window:
    """Values are held as they come and reduced together, on their own device."""

    def __init__(
        self, slice_by: str | None = None, column_may_lack: bool = False, label: Labeler | None = None
    ) -> None:
        """With ``column_may_lack``, a batch without the ``slice_by`` column gets no slices instead of an error."""
        self.slice_by, self._column_may_lack, self._label = slice_by, column_may_lack, label
        self.reductions: dict[str, str] = {}
        #: The keys that the user recorded first. Our values of the same name stay out.
        self.user_keys: set[str] = set()
        #: By name, device and dtypes: values, or pairs of values and weights. Only like is joined with like, which
        #: keeps every digit: int64 beside float32 would become float32.
        self.streams: dict[tuple[str, torch.device, torch.dtype, torch.dtype | None], list[Any]] = {}
        self._reweighted: set[str] = set()
        self._sliced: list[tuple[str, Tensor, Tensor | None, Slices]] = []
        self._numbers: list[tuple[str, float, float]] = []
        self._held = 0
        self._states: dict[torch.device, tuple[tuple[Name, ...], Tensor]] = {}
        self._sketches = Sketches()
        self._overflowed: set[str] = set()
        self._lock = threading.Lock()  # DataParallel records from several threads

    def declare(self, name: str, reduction: str) -> None:
        """For a key of the user's. Raises if it is one too many, or has another reduction already."""
        if name not in self.reductions and len(self.reductions) >= MAX_KEYS:
            raise ValueError(
                f"{name!r} is past the limit of {MAX_KEYS} keys a log; to split by a value, use slice_by=."
            )
        if name not in self.reductions:
            self.user_keys.add(name)
        if (known := self.reductions.setdefault(name, reduction)) != reduction:
            raise ValueError(f"{name!r} was recorded with {known}(); give {reduction}() a key of its own.")

    def add(self, stat: Stat) -> None:
        name, reduction, values, weights, batch, _ = stat
        if self.reductions.setdefault(name, reduction) != reduction:
            return  # the user has this key, with another reduction
        slices = None if stat.slice_by is self.slice_by is None else self._slices(stat)
        if batch is not None and values.ndim == 0:
            share = self._scalar_weight(name, batch, weighted=weights is not None)
            scaled = torch.full((), share, dtype=torch.int64, device=values.device)
            weights = scaled if weights is None else weights * scaled
        elif batch is not None:
            weights = alignment.without_filler(values, weights, batch)
        if values.ndim != 1:
            values, weights = values.reshape(-1), None if weights is None else weights.reshape(-1)
        kind = (name, values.device, values.dtype, None if weights is None else weights.dtype)
        self.streams.setdefault(kind, []).append(values if weights is None else (values, weights))
        if slices is not None:
            self._sliced.append((name, values, weights, slices))
        self._count(values.shape[0])

    def add_copy(self, name: str, values: Tensor) -> None:
        """The short path: a declared name, and a flat tensor with nothing to leave out, which its owner may change."""
        kind = (name, values.device, values.dtype, None)
        stream = self.streams.get(kind) or self.streams.setdefault(kind, [])
        stream.append((values.detach() if values.requires_grad else values).clone())
        self._held += CALL_COST + values.numel()
        if self._held > MAX_HELD and self._held > _HELD_A_KEY * len(self.streams):
            self._reduce()

    def add_number(self, name: str, reduction: str, value: float, batch: Batch | None = None) -> None:
        """A Python number. With a batch, it stands for that whole batch."""
        self.reductions.setdefault(name, reduction)
        self._numbers.append((name, value, 1 if batch is None else self._scalar_weight(name, batch, weighted=False)))
        self._count(1)

    def table(self) -> Table:
        """Everything so far, read from the devices. The window stays open."""
        self._reduce()
        parts = [(names, states.cpu()) for names, states in self._states.values()]
        if not parts:
            return Table()
        names, states, overflowed = merge_named(parts) if len(parts) > 1 else (*parts[0], set())
        marks = frozenset(self._reweighted), frozenset(self._overflowed | overflowed)
        return Table(dict(self.reductions), names, states.numpy(), self._sketches.read(), *marks)

    def snapshot(self) -> "Window":
        """What it holds so far, with no read from a device. The two share tensors, which nobody changes."""
        other = copy.copy(self)
        for name in (
            "reductions",
            "user_keys",
            "_reweighted",
            "_sliced",
            "_numbers",
            "_states",
            "_overflowed",
            "_sketches",
        ):
            vars(other)[name] = vars(self)[name].copy()
        other.streams = dict(zip(self.streams, map(list, self.streams.values()), strict=True))
        return other

    def _scalar_weight(self, name: str, batch: Batch, weighted: bool) -> int:
        """A scalar stands for its whole batch, so filler cannot be taken out of it."""
        averaged = self.reductions[name] not in ("sum", "min", "max")
        if averaged or 0 < batch.real < batch.size:
            self._reweighted.add(name)
        return batch.real if averaged and not weighted else int(batch.real > 0)

    def _slices(self, stat: Stat) -> Slices | None:
        key, unsliceable = stat.name.removeprefix(keys.DIAGNOSTIC), stat.reduction in SKETCHED or stat.values.ndim == 0
        if stat.slice_by is UNSLICED:
            return None
        if stat.slice_by is not None:
            if unsliceable:
                raise ValueError(f"{key!r}: slice_by needs a value for each example, and does not go with histogram().")
            return alignment.slices(key, stat.values, stat.batch, stat.slice_by, self._label or Labeler())
        assert self.slice_by is not None
        if unsliceable or stat.batch is None or (self._column_may_lack and not stat.batch.columns.has(self.slice_by)):
            return None
        return alignment.slices(key, stat.values, stat.batch, self.slice_by, self._label or Labeler())

    def _count(self, values: int) -> None:
        self._held += CALL_COST + values
        if self._held > MAX_HELD and self._held > _HELD_A_KEY * len(self.streams):
            self._reduce()

    def _reduce(self) -> None:
        with self._lock, torch.inference_mode():
            self._held = 0
            streams = list(self.streams.items())
            buffers = {
                device: FlatBuffer(device) for device in {CPU, *(float64_device(kind[1]) for kind, _ in streams)}
            }
            for (name, device, _, weighted), stream in streams:
                if items := _drain(stream):
                    values, weights = (items, None) if weighted is None else zip(*items, strict=True)
                    buffers[float64_device(device)].add(name, _joined(values), _joined(weights) if weights else None)
            for name, values, weights, slices in _drain(self._sliced):
                buffers[float64_device(values.device)].add(name, values, weights, slices)
            buffers[CPU].add_numbers(_drain(self._numbers))
            for device, buffer in buffers.items():
                if buffer.slots:
                    self._merge_in(device, buffer)

    def _merge_in(self, device: torch.device, buffer: FlatBuffer) -> None:
        values, weights, slots = buffer.joined()
        fields = as_states(values, weights)
        fresh = (tuple(buffer.slots), merge(fields, slots, len(buffer.slots)))
        if device in self._states or any(column for _, column, _ in buffer.slots):
            names, states, overflowed = merge_named(filter(None, [self._states.get(device), fresh]))
            fresh = (names, states)
            self._overflowed |= overflowed
        self._states[device] = fresh
        self._sketches.add(values, fields[0], [part for part in buffer.spans if self.reductions[part[0]] in SKETCHED])


def _drain(items: list[Any]) -> list[Any]:
    """Empty the list in a way that loses nothing if another thread is adding to it."""
    drained = items[:]
    del items[: len(drained)]
    return drained


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
