"""The dataset columns behind a batch, including those that the trainer dropped. They are read only when asked for."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

#: Arrow finds a row by walking its chunks; `datasets` has an index for tables with many.
_MAX_CHUNKS = 2_000


class ColumnError(ValueError):
    """The user named a column that is not there."""


class Source:
    """A loader's dataset, read by row number."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.arrow = hasattr(dataset, "select_columns") and hasattr(dataset, "data")
        self.names: Sequence[str] = (dataset.column_names or ()) if self.arrow else ()
        self._views: dict[str, Any] = {}

    def read(self, name: str, indices: Sequence[int]) -> list[Any]:
        """Straight from Arrow: the dataset's own indexing would format each cell, at many times the cost."""
        if name not in self._views:
            self._views[name] = self._reader(name)
        return self._views[name](indices)

    def _reader(self, name: str) -> Callable[[Sequence[int]], list[Any]]:
        dataset = self.dataset
        if _is_bare(dataset.features[name]) and hasattr(dataset, "_indices"):
            column = dataset.data.column(name)
            order = None if dataset._indices is None else dataset._indices.column(0)
            if column.num_chunks <= _MAX_CHUNKS:
                return lambda rows: [column[row if order is None else order[row].as_py()].as_py() for row in rows]
        view = dataset.with_format(None).select_columns([name])
        return lambda rows: view[list(rows)][name]

    def rows(self, indices: Sequence[int]) -> list[Any]:
        with _random_streams_kept():  # a dataset may augment its rows
            return [self.dataset[index] for index in indices]


class Columns:
    """Looks in the dataset, then in the rows that the collator was given, then in the collated batch."""

    def __init__(
        self,
        data: Any = None,
        rows: Sequence[Any] | None = None,
        source: Source | None = None,
        indices: Sequence[int] | None = None,
    ) -> None:
        if rows is None and isinstance(data, list):
            rows = data
        # Sample rows keep this alive for a while, so it holds no tensor that could not be a column, such as images.
        fields = data.items() if isinstance(data, Mapping) else ()
        self._data = {name: value for name, value in fields if getattr(value, "shape", ())[1:] in ((), (1,))}
        self._rows = rows
        self.source = source if indices is not None else None
        self._indices = indices or ()

    @classmethod
    def joined(cls, parts: Sequence["Columns"]) -> "Columns":
        """The rows of several batches from one source."""
        return cls(source=parts[0].source, indices=[index for part in parts for index in part._indices])

    def stored(self, name: str) -> bool:
        """Whether the column is in a ``datasets`` table, where reading a single cell is cheap."""
        return self.source is not None and name in self.source.names

    def values(self, name: str, rows: Sequence[int] | None = None) -> list[Any]:
        """The column's value in each of the batch's rows, or in some of them."""
        if self.stored(name):
            assert self.source is not None
            return self.source.read(name, self._indices if rows is None else [self._indices[row] for row in rows])
        values = self._unstored(name)
        return values if rows is None else [values[row] for row in rows]

    def _unstored(self, name: str) -> list[Any]:
        if self._rows is None and name not in self._data and self.source is not None and not self.source.arrow:
            self._rows = self.source.rows(self._indices)
        records = [row for row in self._rows or () if isinstance(row, Mapping)]
        if any(name in row for row in records):
            return [_plain(row.get(name)) for row in records]
        if name in self._data:
            return list(_plain(self._data[name]))
        known = {*self._data, *(column for row in records for column in row)}
        if self.source is not None and self.source.arrow:
            known = set(self.source.names)
        unseen = self.source is None and not records
        raise ColumnError(
            f"there is no column {name!r}; the known columns are {', '.join(sorted(map(str, known))) or 'none'}."
            + " Only the collated batch is in reach: dataset columns need dispatch_batches=False, batches in order,"
            " and no workers for an iterable dataset." * unseen
        )


def _is_bare(feature: Any) -> bool:
    """Whether Arrow holds the very values, as it does not for images or JSON."""
    if isinstance(feature, Mapping):
        return all(map(_is_bare, feature.values()))
    return _is_bare(feature.feature) if hasattr(feature, "feature") else type(feature).__name__ == "Value"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@contextmanager
def _random_streams_kept() -> Iterator[None]:
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
