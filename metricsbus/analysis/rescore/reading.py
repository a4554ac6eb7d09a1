"""Reads the stored cells of chosen completions, a bounded amount of text at a time."""

import json
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.analysis.rescore.rollouts import StoredRollouts, runs_in, starts_of
from metricsbus.reader import Examples
from metricsbus.reader.view import ViewColumn, quoted

_CHUNK_BYTES = 24 * 2**20
#: About what a row's numbers take as Python objects.
_BYTES_PER_ROW = 1000


def chunks_of(rollouts: StoredRollouts, units: np.ndarray) -> Iterator[slice]:
    """The rows to read at once. ``units`` numbers the runs of rows that must stay together."""
    sizes = rollouts["text_bytes"] + _BYTES_PER_ROW
    before = (np.cumsum(sizes) - sizes)[starts_of(units)][units]
    return slices_of(runs_in(before // _CHUNK_BYTES))


def slices_of(numbers: np.ndarray, start: int = 0) -> Iterator[slice]:
    """The runs of equal numbers, counting the first row as ``start``."""
    edges = [*(starts_of(numbers) + start).tolist(), len(numbers) + start]
    return (slice(*pair) for pair in pairwise(edges))


def read_cells(examples: Examples, rows: pa.Table, cells: Collection[str]) -> pa.Table:
    """The view's columns for ``cells``, in the order of ``rows``."""
    columns = [examples.columns[cell] for cell in cells]
    names = [name for column in columns for name in (column.name, column.structure, column.exact) if name]
    ids, steps = rows["example_id"], rows["step"].to_numpy()
    # The steps let DuckDB skip most of the files.
    source = examples.with_text(cells, "step BETWEEN $first AND $last AND example_id IN (FROM wanted)")
    query = f"SELECT example_id, {', '.join(map(quoted, names))} FROM {source}"
    found = examples.table(query, first=int(steps.min()), last=int(steps.max()), wanted=rows.select(["example_id"]))
    positions = pc.index_in(ids, found["example_id"])
    if positions.null_count:
        raise ValueError(
            f"some of the examples of {examples.run.name} can no longer be read. {' '.join(examples.run.gaps())}"
        )
    return found.take(positions)


def column_values(table: pa.Table, column: ViewColumn, from_text: Callable[[str, str | None], Any]) -> list[Any]:
    """Each row's number, flag or label as it was stored; for content, ``from_text(text, structure)``."""
    values = table[column.name].to_pylist()
    if column.exact:
        values = [
            text if exact is None else json.loads(exact)
            for text, exact in zip(values, table[column.exact].to_pylist(), strict=True)
        ]
    if not column.structure:
        return values
    pairs = zip(values, table[column.structure].to_pylist(), strict=True)
    return [from_text(value, structure) if isinstance(value, str) else value for value, structure in pairs]
