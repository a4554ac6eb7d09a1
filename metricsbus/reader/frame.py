"""The examples as pandas columns, with chats as messages and a user's values in their own types."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from metricsbus.reader.run import Run
from metricsbus.reader.view import ViewColumn, quoted
from metricsbus.store.rows import IDENTITY
from metricsbus.store.structure import storable, unpack


class _FrameColumn(NamedTuple):
    #: Columns of the view.
    columns: tuple[str, ...]
    #: Makes a cell from theirs. None if the one column is right as it is.
    convert: Callable[..., Any] | None = None


def load_examples(
    run: Run,
    steps: Collection[int] | None,
    splits: Collection[str] | None,
    choose: Callable[[Collection[str]], list[str]],
) -> dict[str, pd.Series]:
    """``choose`` is given the names of all the columns, and returns those to load."""
    with run.examples() as examples:
        sources = _sources(list(examples.columns.values()))
        chosen = {name: sources[name] for name in choose(sources)}
        needed = dict.fromkeys(["step", "example_id", *(name for source in chosen.values() for name in source.columns)])
        where, values = _conditions(steps, splits)
        texts = [cell for cell, column in examples.columns.items() if {column.name, column.exact} & needed.keys()]
        table = examples.select(", ".join(map(quoted, needed)), texts, where, "ORDER BY step, example_id", **values)
    loaded = {}
    for name, source in chosen.items():
        if source.convert is None:
            column = table[source.columns[0]]
            # Plain pandas would turn integers with gaps into floats, which round above 2**53.
            nullable = {pa.int64(): pd.Int64Dtype()} if column.null_count else {}
            loaded[name] = column.to_pandas(types_mapper=nullable.get)
        else:
            cells = map(source.convert, *(table[column].to_pylist() for column in source.columns))
            loaded[name] = pd.Series(list(cells), dtype=object)
    return loaded


def _conditions(steps: Collection[int] | None, splits: Collection[str] | None) -> tuple[str, dict[str, Any]]:
    conditions, values = ["true"], dict[str, Any]()
    if steps is not None and not steps:
        conditions.append("false")
    elif isinstance(steps, range):
        conditions.append("step BETWEEN $first AND $last AND (step - $first) % $stride = 0")
        values |= {"first": min(steps[0], steps[-1]), "last": max(steps[0], steps[-1]), "stride": abs(steps.step)}
    elif steps is not None:
        conditions.append("step IN $steps")
        values["steps"] = list(steps)
    if splits is not None:
        conditions.append("list_contains($splits::VARCHAR[], split)")
        values["splits"] = list(map(storable, splits))
    return " AND ".join(conditions), values


def _sources(columns: Sequence[ViewColumn]) -> dict[str, _FrameColumn]:
    sources = {name: _FrameColumn((name,)) for name in IDENTITY}
    taken = {*IDENTITY, *(column.cell for column in columns)}

    def unused(name: str) -> str:
        while name in taken:
            name += "_2"
        taken.add(name)
        return name

    for column in columns:
        # Unlike DuckDB, pandas tells cases apart.
        name = unused(column.cell) if column.cell in IDENTITY else column.cell
        sources[name] = _FrameColumn((column.exact,), _from_json) if column.exact else _FrameColumn((column.name,))
        for part in column.parts if column.structure else ():
            sources[unused(f"{name}_{part}")] = _FrameColumn(
                (column.name, column.structure or ""), partial(_part, part)
            )
    return sources


def _from_json(text: str | None) -> Any:
    return None if text is None else json.loads(text)


def _part(part: str, text: str, structure: str | None) -> Any:
    if structure is None:
        return None
    content, hashes = unpack(text, structure)
    return {"messages": content.messages, "environment": list(content.environment), "images": hashes}[part] or None
