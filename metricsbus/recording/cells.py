"""Table columns. They live on the host, and work out a cell only when its row is kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from metricsbus.observations.batch import Batch
from metricsbus.observations.columns import Source
from metricsbus.tensors.devices import HostCopy
from metricsbus.tensors.layout import SequenceLayout


class Tokens(NamedTuple):
    """A cell that is still to be decoded."""

    ids: np.ndarray
    #: Per-token ``logprob``, ``entropy`` and ``logratio``, where known.
    scores: Mapping[str, np.ndarray] = {}
    #: The same content as the dataset or the trainer has it. It reads better than its decoded template.
    original: Any = None
    #: Set for a completion: for each token, whether the model wrote it.
    written: np.ndarray | None = None
    #: Set if the sequence is as long as the trainer allows: all its ids, and the content that must be in them.
    uncut: tuple[np.ndarray, Any] | None = None
    #: Set if the ids are part of a sequence: all its ids and, if it may have been cut, what it was made from.
    within: tuple[np.ndarray, Any] | None = None


class Column:
    """Gives the cell at a place in its batch."""

    #: What it keeps alive, apart from what it shares with other columns.
    nbytes = 0

    def __getitem__(self, place: int) -> Any:
        raise NotImplementedError

    def arrived(self) -> bool:
        """Whether reading would not wait for the device."""
        return True


def read_cell(column: Column, place: int) -> Any:
    """A cell that cannot be worked out, such as a dataset's damaged picture, says so instead of ending the run."""
    try:
        return column[place]
    except Exception as error:
        return f"[unreadable: {type(error).__name__}]"


class Listed(Column):
    def __init__(self, cells: Sequence[Any]) -> None:
        self._cells = list(cells)
        self.nbytes = rough_size(self._cells)

    def __getitem__(self, place: int) -> Any:
        return self._cells[place]


class Numbers(Column):
    def __init__(self, values: Tensor, nan_is_missing: bool = False) -> None:
        self._copy, self._nan_is_missing = HostCopy(values), nan_is_missing
        self.nbytes = self._copy.nbytes

    def __getitem__(self, place: int) -> Any:
        value = self._copy.read()[place].tolist()
        return None if self._nan_is_missing and value != value else value

    def arrived(self) -> bool:
        return self._copy.arrived()


@dataclass
class Computed(Column):
    cell: Callable[[int], Any]
    nbytes: int = 0

    def __getitem__(self, place: int) -> Any:
        return self.cell(place)


@dataclass
class _InDataset(Column):
    source: Source
    name: str
    indices: Sequence[int]

    def __getitem__(self, place: int) -> Any:
        return self.source.read(self.name, [self.indices[place]])[0]


def dataset_column(batch: Batch, name: str, as_given: bool = False) -> Column | None:
    """A column of the batch's dataset, if it has one of that name. ``as_given`` is after the dataset's transform."""
    columns, one_each = batch.columns, batch.layout is None or isinstance(batch.rows, range)
    if as_given and (values := columns.transformed(name)) is not None:
        return Listed([values[row] for row in batch.rows])
    one_each |= as_given
    if columns.source is not None and columns.indices is not None and columns.stored(name) and one_each:
        return _InDataset(columns.source, name, [columns.indices[row] for row in batch.rows])
    return Listed(batch.column(name)) if columns.has(name) else None


class HostTokens:
    """A batch's per-token tensors on the host, read one sequence at a time."""

    def __init__(self, layout: SequenceLayout, ids: Tensor, counted: Tensor | None, **scores: Tensor | None) -> None:
        tensors = {"attended": layout.mask, "ids": ids, "counted": counted, **scores}
        self._copies = {name: HostCopy(tensor) for name, tensor in tensors.items() if tensor is not None}
        self._lengths = HostCopy(layout.lengths) if layout.packed else None
        self.nbytes = sum(copy.nbytes for copy in self._copies.values())
        #: By name: each sequence's sum over its counted tokens.
        self._sums: dict[str, list[float]] = {}

    def arrived(self) -> bool:
        return all(copy.arrived() for copy in self._copies.values())

    @cached_property
    def longest(self) -> int:
        """The tokens in the longest sequence."""
        return max(map(len, self._places))

    def all_ids(self, sequence: int) -> np.ndarray:
        return self._read("ids", self._places[sequence])

    def uncounted_ids(self, sequence: int) -> np.ndarray:
        places = self._places[sequence]
        return self._read("ids", places[self._read("counted", places) == 0])

    def counted(self, name: str, sequence: int) -> np.ndarray | None:
        """One tensor's values on a sequence's counted tokens."""
        return self._read(name, self._counted_places[sequence]) if name in self._copies else None

    def mean(self, name: str, *sequences: int) -> float | None:
        count = sum(len(self._counted_places[sequence]) for sequence in sequences)
        if name not in self._copies or not count:
            return None
        if name not in self._sums:
            places = self._counted_places
            owners = np.repeat(np.arange(len(places)), [len(own) for own in places])
            self._sums[name] = np.bincount(owners, self._read(name, np.concatenate(places)), len(places)).tolist()
        return sum(self._sums[name][sequence] for sequence in sequences) / count

    def scores(self, sequence: int) -> dict[str, np.ndarray]:
        """What the token view shows."""
        found = {name: self.counted(name, sequence) for name in ("logprob", "entropy", "reference")}
        known = {name: values for name, values in found.items() if values is not None}
        if "reference" in known:
            with np.errstate(invalid="ignore"):
                known["logratio"] = known["logprob"] - known.pop("reference")
        return known

    def _read(self, name: str, places: np.ndarray) -> np.ndarray:
        return self._copies[name].read().take(places)

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """For each sequence, where its tokens are in the flattened batch."""
        attended = self._copies["attended"].read()
        lengths = np.count_nonzero(attended, 1) if self._lengths is None else self._lengths.read()
        places, ends = np.flatnonzero(attended), [0, *lengths.cumsum().tolist()]
        return [places[start:end] for start, end in pairwise(ends)]

    @cached_property
    def _counted_places(self) -> list[np.ndarray]:
        return [places[self._read("counted", places) != 0] for places in self._places]


def rough_size(value: Any, depth: int = 0) -> int:
    """About the bytes that a cell keeps alive."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) and value and depth < 8:
        if isinstance(value[0], int | float):
            return 32 * len(value)
        return sum(rough_size(item, depth + 1) for item in value)
    return 4 * value.width * value.height if hasattr(value, "getpixel") else getattr(value, "nbytes", 32)
