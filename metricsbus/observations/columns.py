"""The dataset columns behind a batch, including those that the trainer dropped. They are read only when asked for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
        self.has_transform = self.arrow and getattr(dataset, "format", {}).get("type") == "custom"
        self._views: dict[str, Any] = {}

    def read(self, name: str, indices: Sequence[int]) -> list[Any]:
        """Straight from Arrow: the dataset's own indexing would format each cell, at many times the cost."""
        if name not in self._views:
            self._views[name] = self._reader(name)
        return self._views[name](indices)

    def _reader(self, name: str) -> Callable[[Sequence[int]], list[Any]]:
        dataset = self.dataset
        if _is_bare(dataset.features[name]) and hasattr(dataset, "_indices"):
            column, selected = dataset.data.column(name), vars(dataset)["_indices"]
            order = None if selected is None else selected.column(0)
            if column.num_chunks <= _MAX_CHUNKS:
                return lambda rows: [column[row if order is None else order[row].as_py()].as_py() for row in rows]
        view = dataset.with_format(None).select_columns([name])
        return lambda rows: view[list(rows)][name]


class Columns:
    """Looks in the dataset, then in the rows that the collator was given, then in the collated batch."""

    def __init__(
        self,
        data: Any = None,
        rows: Sequence[Any] | None = None,
        source: Source | None = None,
        indices: Sequence[int] | None = None,
    ) -> None:
        rows = data if rows is None and isinstance(data, list) else rows
        fields = data.items() if isinstance(data, Mapping) else ()
        self._fields = {name: value for name, value in fields if _is_column(value)}
        self._records = [row for row in rows or () if isinstance(row, Mapping)]
        self._is_empty = data is None and rows is None
        self.source = source if indices is not None else None
        #: Each row's number in the dataset, where known.
        self.indices = indices

    def is_empty(self) -> bool:
        """True for examples that came from no loader."""
        return self._is_empty

    def has(self, name: str) -> bool:
        return self.stored(name) or any(name in row for row in self._records) or name in self._fields

    def stored(self, name: str) -> bool:
        """Whether the column is in a ``datasets`` table, where a single cell can be read at any later time."""
        return self.source is not None and name in self.source.names

    def values(self, name: str) -> list[Any]:
        """The column's value in each of the batch's rows."""
        if self.source is not None and self.indices is not None and self.stored(name):
            return self.source.read(name, self.indices)
        if any(name in row for row in self._records):
            return [_plain(row.get(name)) for row in self._records]
        if name in self._fields:
            return list(_plain(self._fields[name]))
        raise self.unknown(name)

    def transformed(self, name: str) -> list[Any] | None:
        """The column as the dataset's ``set_transform`` made it, if there is one."""
        if self.source is not None and self.source.has_transform and any(name in row for row in self._records):
            return [_plain(row.get(name)) for row in self._records]
        return None

    def unknown(self, name: str) -> ColumnError:
        known = {*self._fields, *(column for row in self._records for column in row)}
        if self.source is not None and self.source.arrow:
            known = set(self.source.names)
        message = f"there is no column {name!r}; the known columns are {', '.join(sorted(map(str, known))) or 'none'}."
        if self.source is None and not self._records:
            message += " Only the collated batch is in reach: dataset columns need dispatch_batches=False."
        return ColumnError(message)


def _is_column(value: Any) -> bool:
    """Whether a field of a collated batch has one value for each row, as token ids and images do not."""
    if hasattr(value, "shape"):
        return len(value.shape) > 0 and value.shape[1:] in ((), (1,))
    return isinstance(value, list | tuple)


def _is_bare(feature: Any) -> bool:
    """Whether Arrow holds the very values, as it does not for images or JSON."""
    if isinstance(feature, Mapping):
        return all(map(_is_bare, feature.values()))
    return _is_bare(feature.feature) if hasattr(feature, "feature") else type(feature).__name__ == "Value"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
