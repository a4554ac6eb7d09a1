"""A run's sampled tables: as one table to browse, and as the source of token views."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import duckdb
import pyarrow as pa

from metricsbus.reader.examples import SCORE_CELLS, fetch
from metricsbus.reader.run import Run, SampledTable
from metricsbus.reader.view import ViewColumn, quoted
from metricsbus.store.facts import Kind
from metricsbus.store.structure import storable
from metricsbus.text.content import Content, prompt_id
from metricsbus.viewer.table import PLACES, Row, RowTable

_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "text": pa.string()}
#: What ``content.cut`` leaves in place of the middle of a long text.
_CUT = re.compile(r" \[\.\.\. [\d,]+ characters cut \.\.\.\] ")
_EXAMPLE_ID = re.compile(r"[0-9a-f]+-\d{4,}-\d{9,}-\d+")


def sampled_table(run: Run) -> RowTable:
    """A row's ``evaluation`` is its log, since a group's number holds only within one table."""
    places: list[dict[str, Any]] = []
    rows: list[dict[str, Any]] = []
    for table in run.samples():
        for number, row in enumerate(table.rows):
            row.pop("tokens", None)
            rows.append(row)
            prompt = _prompt_id(row)
            for name in ("example_id", "prompt_id") if _is_identified(row) else ():
                row.pop(f"metricsbus/{name}" if f"metricsbus/{name}" in row else name, None)
            place = {"step": table.step, "split": storable(table.split), "evaluation": table.log}
            places.append({"example_id": f"{table.log}:{number:06}", **place, "prompt_id": prompt})
    schema = pa.schema({"example_id": pa.string(), **{name: _TYPES[kind] for name, kind in PLACES.items()}})
    arrow, kinds = pa.Table.from_pylist(places, schema), {}
    for cell in dict.fromkeys(name for row in rows for name in row):
        name = _free_name(cell, arrow.column_names)
        kinds[name], values = _typed([row.get(cell) for row in rows])
        arrow = arrow.append_column(name, pa.array(values, _TYPES[kinds[name]]))
    columns = [ViewColumn(name, name, kind, "ours", None, None, None, ()) for name, kind in kinds.items()]
    return RowTable(run, _InMemory(arrow, run.kind), columns)


class _InMemory:
    def __init__(self, rows: pa.Table, kind: Kind) -> None:
        self._connection = duckdb.connect()
        self._connection.from_arrow(rows).create("examples")
        self.score_cell = SCORE_CELLS[kind]
        deciding = self.score_cell if kind == "pairs" else "correct"
        value = f"try_cast({quoted(deciding) if deciding in rows.column_names else 'NULL'} AS DOUBLE)"
        self.is_right = f"CASE WHEN isfinite({value}) THEN ({value} > 0)::DOUBLE END"

    def table(self, query: str, /, *positional: Any, **values: Any) -> pa.Table:
        return fetch(self._connection, query, positional, values)

    def select(self, selected: str, cells: None, where: str, ending: str = "", **values: Any) -> pa.Table:
        return self.table(f"SELECT {selected} FROM examples WHERE {where} {ending}", **values)

    def with_text(self, cells: Iterable[str] | None = None, where: str = "true") -> str:
        return f"(FROM examples WHERE {where})"


def _prompt_id(row: Mapping[str, Any]) -> str | None:
    """Lets a prompt be followed from table to table. For plain text that was not cut, it is the store's id too."""
    if _is_identified(row):
        return _ours(row, "prompt_id")
    return prompt_id(row["prompt"]) if isinstance(row.get("prompt"), str) else None


def _free_name(cell: str, taken: Iterable[str]) -> str:
    """DuckDB cannot tell apart two names that differ only in case."""
    lowered, name = {each.lower() for each in taken}, storable(cell).replace("\0", "\\x00") or "_"
    return _free_name(f"{name}_2", lowered) if name.lower() in lowered else name


def _typed(values: list[Any]) -> tuple[str, list[Any]]:
    """A column of mixed types becomes text."""
    types = {str if type(value) is int and abs(value) > 2**53 else type(value) for value in values} - {type(None)}
    for kind, allowed in (("float", {float}), ("bool", {bool}), ("int", {int}), ("float", {int, float})):
        if types <= allowed:
            return kind, values
    return "text", [
        one if one is None else storable(one if isinstance(one, str) else json.dumps(one)) for one in values
    ]


def _ours(row: Mapping[str, Any], name: str) -> Any:
    """A user's column of that name keeps it."""
    return row.get(f"metricsbus/{name}", row.get(name))


def _is_identified(row: Mapping[str, Any]) -> bool:
    return _EXAMPLE_ID.fullmatch(str(_ours(row, "example_id"))) is not None


def tokens_of_sample(row: Row, tables: Sequence[SampledTable]) -> Any:
    """The token views of a row of :func:`sampled_table`, by column."""
    log, _, number = row["id"].rpartition(":")
    return next((table.rows[int(number)].get("tokens") for table in tables if table.log == log), None)


def tokens_of_example(row: Row, tables: Sequence[SampledTable]) -> Any:
    """The token views of the sampled row that is this example, if any. Where samples have no id, text decides."""
    cells = row["cells"]

    def is_same_text(name: str, sampled: Any) -> bool:
        if not (isinstance(sampled, str) and isinstance(cells.get(name), str)):
            return False
        content = row["contents"].get(name, {})
        text = Content(cells[name], content.get("messages"), content.get("environment", ())).marked()
        start, *rest = _CUT.split(storable(sampled))
        return text == start if not rest else text.startswith(start) and text.endswith(rest[-1])

    for table in tables:
        for sample in table.rows:
            if _ours(sample, "example_id") == row["id"]:
                return sample.get("tokens")
            if (
                not _is_identified(sample)
                and (views := sample.get("tokens"))
                and sample.get("group") == cells.get("group")
            ):
                texts = {*views, "prompt"} & sample.keys()
                if all(is_same_text(name, sample[name]) for name in texts if sample[name] is not None):
                    return views
    return None
