"""Table columns. They live on the host, and give their cells a batch at a time, on any thread."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from metricsbus.observations.batch import Batch
from metricsbus.tensors.devices import HostCopy

T = TypeVar("T")
Indices = Sequence[int]


class Tokens(NamedTuple):
    """A cell that is still to be decoded."""

    ids: np.ndarray
    #: The same content as the dataset or the trainer has it. It reads better than its decoded template.
    original: Any = None
    #: Set for a completion: for each token, whether the model wrote it.
    written: np.ndarray | None = None
    #: Set if the ids are part of a sequence: all its ids.
    sequence: np.ndarray | None = None
    #: Set if that sequence is as long as the trainer allows, and so may have been cut: what it was made from.
    sources: Sequence[Any] | None = None
    #: The text that comes before ``original``, and each text that goes on from it.
    before: str = ""
    after: tuple[str, ...] = ()


class Column:
    #: What it keeps alive, apart from what it shares with other columns.
    nbytes = 0

    def take(self, indices: Indices) -> list[Any]:
        raise NotImplementedError

    def arrived(self) -> bool:
        """Whether reading would not wait for the device."""
        return True


class Listed(Column):
    def __init__(self, cells: Sequence[Any], nbytes: int | None = None) -> None:
        self._cells = list(cells)
        self.nbytes = rough_size(self._cells) if nbytes is None else nbytes

    def take(self, indices: Indices) -> list[Any]:
        return [self._cells[index] for index in indices]


class Numbers(Column):
    def __init__(self, values: Tensor, nan_is_missing: bool = False) -> None:
        self._copy, self._nan_is_missing = HostCopy(values), nan_is_missing
        self.nbytes = self._copy.nbytes

    def take(self, indices: Indices) -> list[Any]:
        values = self._copy.read().take(indices, 0).tolist()
        return [None if value != value else value for value in values] if self._nan_is_missing else values

    def arrived(self) -> bool:
        return self._copy.arrived()


class Computed(Column):
    def __init__(self, cells: Callable[[Indices], list[Any]], nbytes: int = 0) -> None:
        self._cells, self.nbytes = cells, nbytes

    def take(self, indices: Indices) -> list[Any]:
        return self._cells(indices)


class Selected(Column):
    """Some of the ``size`` cells of another column."""

    def __init__(self, column: Column, indices: Indices, size: int) -> None:
        self._column, self._indices = column, indices
        self.nbytes = column.nbytes * len(indices) // size

    def take(self, indices: Indices) -> list[Any]:
        return self._column.take([self._indices[index] for index in indices])

    def arrived(self) -> bool:
        return self._column.arrived()


def read_cells(column: Column, indices: Indices) -> list[Any]:
    """A cell that cannot be worked out, such as a dataset's damaged picture, says so instead of ending the run."""
    try:
        return column.take(indices)
    except Exception as error:
        if len(indices) == 1:
            return [f"[unreadable: {type(error).__name__}]"]
    return [read_cells(column, [index])[0] for index in indices]


def dataset_column(batch: Batch, name: str, as_given: bool = False) -> Column | None:
    """A column of the batch's dataset, if it has one of that name. ``as_given`` is after the dataset's transform."""
    columns, source = batch.columns, batch.columns.source
    if as_given and (values := columns.transformed(name)) is not None:
        return Listed([values[row] for row in batch.rows])
    is_one_per_row = as_given or batch.layout is None or isinstance(batch.rows, range)
    if source is None or columns.indices is None or name not in source.names or not is_one_per_row:
        return Listed(batch.column(name)) if columns.has(name) else None
    numbers = [columns.indices[row] for row in batch.rows]

    def cells(indices: Indices) -> list[Any]:
        distinct = list({numbers[index] for index in indices})  # a group has one row many times
        by_number = dict(zip(distinct, source.read(name, distinct), strict=True))
        return [by_number[numbers[index]] for index in indices]

    return Computed(cells)


def map_distinct(function: Callable[[Any], T], cells: Sequence[Any]) -> list[T]:
    """As ``map``, with one call for an object that comes several times, as a group's prompt does."""
    ids = list(map(id, cells))
    results = {key: function(cell) for key, cell in dict(zip(ids, cells, strict=True)).items()}
    return [results[key] for key in ids]


def rough_size(value: Any, depth: int = 0) -> int:
    """About the bytes that a cell keeps alive."""
    if type(value) is not list:
        if type(value) is dict or isinstance(value, Mapping):
            value = value.values()
        elif isinstance(value, str | bytes):
            return len(value)
        elif not isinstance(value, list | tuple):
            return 4 * value.width * value.height if hasattr(value, "getpixel") else getattr(value, "nbytes", 32)
    elif value and type(value[0]) in (int, float):
        return 32 * len(value)
    texts = sum(map(len, [item for item in value if type(item) is str]))
    return texts + sum([rough_size(item, depth + 1) for item in value if type(item) is not str and depth < 8])
