"""The state behind every statistic, and the one merge that joins values, microbatches, ranks and resumed windows."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsbus.recording import sketch
from metricsbus.tensors.devices import send

MAX_SLICE_VALUES = 64
OTHER = "other"
#: Tables merged at once. Many more outgrow the CPU's caches, and the time then grows faster than the ranks.
_BLOCK = 128

#: A key, then the column and value that it is sliced by; both are empty for the key as a whole.
Name = tuple[str, str, str]


class State(NamedTuple):
    """Enough to give a mean, sum, minimum, maximum or deviation. The values 1 and 3 make (2, 4, 2, 1, 3, 0)."""

    weight: float = 0.0
    total: float = 0.0
    #: Squared distances from the mean. A plain sum of squares would lose the deviation of 1 ± 1e-4.
    spread: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    nonfinite: float = 0.0

    def value(self, reduction: str) -> float | None:
        """None where there is too little to say."""
        if self.weight <= 0:
            return None
        if reduction in ("std", "stderr"):
            if self.weight <= 1:
                return None
            variance = 0.0 if self.low == self.high else self.spread / (self.weight - 1)
            return math.sqrt(variance if reduction == "std" else variance / self.weight)
        if reduction == "mean":
            return self.total / self.weight
        return {"sum": self.total, "min": self.low, "max": self.high}.get(reduction)


def merge(columns: Sequence[Tensor], slots: Tensor, size: int) -> Tensor:
    """Join the states that share a slot. ``columns`` are the fields of :class:`State`; gives ``[size, 6]``."""
    weight, total, spread, low, high, nonfinite = columns
    zeros = weight.new_zeros(size)
    weights, totals = zeros.index_add(0, slots, weight), zeros.index_add(0, slots, total)
    gap = (total / weight - (totals / weights).index_select(0, slots)).nan_to_num_(0.0)
    merged = (
        weights,
        totals,
        zeros.index_add(0, slots, torch.addcmul(spread, weight * gap, gap)),
        (zeros + math.inf).scatter_reduce_(0, slots, low, "amin"),
        (zeros - math.inf).scatter_reduce_(0, slots, high, "amax"),
        zeros.index_add(0, slots, nonfinite),
    )
    return torch.stack(merged, 1)


def as_states(values: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """Each float64 value as a state of its own. One with no weight is the identity, whatever it holds."""
    sound = ((values + weights) * 0 == 0) & (weights >= 0)
    used = sound & (weights > 0)
    weight = torch.where(used, weights, 0.0)
    return (
        weight,
        torch.where(used, values, 0.0) * weight,
        weight.new_zeros(()),
        torch.where(used, values, math.inf),
        torch.where(used, values, -math.inf),
        ((weights != 0) & ~sound).to(weight.dtype),
    )


@torch.inference_mode()
def merge_named(parts: Iterable[tuple[Sequence[Name], Tensor]]) -> tuple[tuple[Name, ...], Tensor, set[str]]:
    """Merge states by name. Also gives the columns that had too many values, the rest of which are now ``other``.

    The values kept are the first in sorted order. One that is among them overall is among them in every part,
    so the result does not depend on what was merged when.
    """
    parts = list(parts)
    lists = {id(names): names for names, _ in parts}  # ranks mostly share one list
    every = dict.fromkeys(name for names in lists.values() for name in names)
    labels: dict[str, set[str]] = defaultdict(set)
    for _, column, value in every:
        if column and value != OTHER:
            labels[column].add(value)
    last = {c: sorted(values)[MAX_SLICE_VALUES - 1] for c, values in labels.items() if len(values) > MAX_SLICE_VALUES}
    slots: dict[Name, int] = {}
    for name in every:
        key, column, value = name
        folded = (key, column, OTHER) if column in last and value > last[column] else name
        every[name] = slots.setdefault(folded, len(slots))
    indices = {key: np.array([every[name] for name in names], dtype=np.int64) for key, names in lists.items()}
    states = torch.cat([part for _, part in parts])
    index = torch.from_numpy(np.concatenate([indices[id(names)] for names, _ in parts]))
    return tuple(slots), merge(states.unbind(1), send(index, states.device), len(slots)), set(last)


@dataclass(frozen=True)
class Table:
    """Named states on the host: what one rank, or all of them, saw in a window. ``Table()`` is the identity."""

    reductions: dict[str, str] = field(default_factory=dict)
    names: tuple[Name, ...] = ()
    states: np.ndarray = field(default_factory=lambda: np.zeros((0, len(State._fields))))
    sketches: dict[str, sketch.Buckets] = field(default_factory=dict)
    #: Keys that hold a value which is a function of its microbatch.
    reweighted: frozenset[str] = frozenset()
    #: Columns with more than ``MAX_SLICE_VALUES`` values.
    overflowed: frozenset[str] = frozenset()

    @staticmethod
    def merge(tables: Iterable["Table"]) -> "Table":
        tables = [table for table in tables if table.reductions]
        if len(tables) <= 1:
            return tables[0] if tables else Table()
        if len(tables) > _BLOCK:
            return Table.merge(Table.merge(tables[start : start + _BLOCK]) for start in range(0, len(tables), _BLOCK))
        reductions: dict[str, str] = {}
        for declared in {id(table.reductions): table.reductions for table in tables}.values():
            for key, reduction in declared.items():
                if reductions.setdefault(key, reduction) != reduction:
                    raise ValueError(
                        f"{key!r} was recorded with {reductions[key]}() and with {reduction}() on different ranks; "
                        "give each reduction a key of its own."
                    )
        names, states, overflowed = merge_named((table.names, torch.from_numpy(table.states)) for table in tables)
        sketched = dict.fromkeys(key for table in tables for key in table.sketches)
        return Table(
            reductions,
            names,
            states.numpy(),
            {key: sketch.merge([t.sketches[key] for t in tables if key in t.sketches]) for key in sketched},
            frozenset().union(*(table.reweighted for table in tables)),
            frozenset(overflowed).union(*(table.overflowed for table in tables)),
        )

    @staticmethod
    def merge_alike(tables: Sequence["Table"]) -> tuple["Table", list[str]]:
        """``merge``, but a name with several reductions keeps only those of the first kind. Also gives such names."""
        first: dict[str, str] = {}
        declared = {id(table.reductions): table.reductions for table in tables}  # ranks mostly share one
        unlike = {
            key: {name for name, reduction in reductions.items() if first.setdefault(name, reduction) != reduction}
            for key, reductions in declared.items()
        }
        merged = Table.merge(table.without(unlike[id(table.reductions)]) for table in tables)
        return merged, sorted(set().union(*unlike.values()))

    @staticmethod
    @torch.inference_mode()
    def of_numbers(reductions: dict[str, str], numbers: Sequence[tuple[str, float, float]]) -> "Table":
        """Each of the ``numbers`` is a name, a value and a weight."""
        if not reductions:
            return Table()
        slots = {name: slot for slot, name in enumerate(reductions)}
        given = np.array([(slots[name], value, weight) for name, value, weight in numbers], dtype=np.float64)
        value_slots, values, weights = torch.from_numpy(given.reshape(-1, 3)).unbind(1)
        states = merge(as_states(values, weights), value_slots.long(), len(slots))
        return Table(reductions, tuple((name, "", "") for name in slots), states.numpy())

    def without(self, names: Collection[str]) -> "Table":
        if not any(name in self.reductions for name in names):
            return self
        kept = [index for index, name in enumerate(self.names) if name[0] not in names]
        return Table(
            {name: reduction for name, reduction in self.reductions.items() if name not in names},
            tuple(self.names[index] for index in kept),
            self.states[kept],
            {name: buckets for name, buckets in self.sketches.items() if name not in names},
            self.reweighted.difference(names),
            self.overflowed,
        )

    def by_name(self) -> dict[Name, State]:
        return dict(zip(self.names, map(State._make, self.states.tolist()), strict=True))

    def state(self, key: str) -> State:
        whole = (key, "", "")
        return State(*self.states[self.names.index(whole)].tolist()) if whole in self.names else State()

    def to_json(self) -> dict[str, Any]:
        return {
            "reductions": self.reductions,
            "states": [[*name, *(x if math.isfinite(x) else repr(x) for x in s)] for name, s in self.by_name().items()],
            "sketches": {key: [part.tolist() for part in buckets] for key, buckets in self.sketches.items()},
            "reweighted": sorted(self.reweighted),
            "overflowed": sorted(self.overflowed),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Table":
        rows, reductions = data["states"], dict(data["reductions"])
        if unknown := {row[0] for row in rows} - set(reductions):
            raise ValueError(f"no reduction is given for {sorted(unknown)}")
        return Table(
            reductions,
            tuple((str(row[0]), str(row[1]), str(row[2])) for row in rows),
            np.array([[float(x) for x in row[3:]] for row in rows]).reshape(len(rows), len(State._fields)),
            {k: (np.array(at, dtype=np.int64), np.array(n, dtype=float)) for k, (at, n) in data["sketches"].items()},
            frozenset(data["reweighted"]),
            frozenset(data["overflowed"]),
        )
