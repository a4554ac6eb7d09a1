"""A table that the page can filter, search, sort and count: a run's examples, or its sampled rows."""

import base64
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa

from metricsbus.analysis.explain.measures import condition as condition_of
from metricsbus.reader import Examples, Run
from metricsbus.reader.view import ViewColumn, quoted
from metricsbus.text.content import is_tool_error
from metricsbus.viewer.cache import Cache
from metricsbus.viewer.query import MAX_ROWS, Query, Sql, text_conditions

#: As the page gets it: ``id`` and ``cells``; and if whole, ``contents`` and ``tokens``, each by column.
Row = dict[str, Any]
Finding = Mapping[str, Any]

PLACES = {"step": "int", "split": "text", "evaluation": "text", "prompt_id": "text", "dataset_row": "int"}
#: The columns that a finding looks at.
_SIDES = ["completion", "chosen", "rejected"]
_KEPT_MATCHES, _KEPT_ANSWERS = 12, 64
#: Rows are put in order this many at a time, so that the next page needs no new sort.
_SORTED_AT_ONCE = 2_000


class Queryable(Protocol):
    """The part of ``reader.Examples`` that the sampled rows offer too."""

    @property
    def is_right(self) -> str: ...

    @property
    def score_cell(self) -> str: ...

    def table(self, query: str, /, *positional: Any, **values: Any) -> pa.Table: ...

    def with_text(self, cells: Iterable[str] | None = None, where: str = "true") -> str: ...

    def select(self, selected: str, cells: None, where: str, ending: str = "", **values: Any) -> pa.Table: ...


class RowTable:
    """``source`` has the relation ``examples``, with ``example_id``, the ``PLACES`` and the ``columns``."""

    def __init__(self, run: Run, source: Queryable, columns: Collection[ViewColumn]) -> None:
        self._run, self.source = run, source
        self._cells = {column.name: column.cell for column in columns}
        self.kinds = PLACES | {column.name: column.kind for column in columns}
        #: For each column of Content, the one that holds its structure.
        self.structures = {column.name: column.structure for column in columns if column.structure}
        self._kept_matches, self._kept_answers = Cache(_KEPT_MATCHES), Cache(_KEPT_ANSWERS)

    def _select(self, statement: str, values: Any = (), **tables: pa.Table) -> pa.Table:
        if isinstance(values, Mapping):
            return self.source.table(statement, **values, **tables)
        return self.source.table(statement, *values, **tables)

    def _with_text(self, names: Iterable[str], where: str = "true") -> str:
        return self.source.with_text([self._cells[name] for name in names if name in self._cells], where)

    @cached_property
    def steps(self) -> list[dict[str, Any]]:
        """The ``split``, ``step`` and ``count`` of each step that has rows."""
        return self._select(
            "SELECT split, step, count(*) AS count FROM examples GROUP BY ALL ORDER BY 2, 1"
        ).to_pylist()

    def describe(self) -> dict[str, Any]:
        return {
            "columns": [{"name": name, "kind": kind} for name, kind in self.kinds.items()],
            "splits": sorted({row["split"] for row in self.steps}, key=lambda name: (name != "train", name)),
            "steps": self.steps,
            "score": self._score,
        }

    @property
    def _score(self) -> str:
        return self.source.score_cell

    def _ask(self, query: Query, finding: Finding | None, selected: str, ending: str = "") -> pa.Table:
        """Selects from the rows of a query. The table never changes, so recent answers are kept."""
        sql, of_text = Sql(self.kinds), text_conditions(self.kinds, query)
        if finding:
            of_text.append((*condition_of(finding), _SIDES))
        names = [f"matches{number}" for number in range(len(of_text))]
        conditions = [*sql.filters(query), *(f"hash(example_id) IN (FROM {name})" for name in names)]
        where = " AND ".join(f"({each})" for each in conditions) or "true"
        source = self._with_text([query.sort, *(name for name, test, _ in query.where if test != "contains")])
        statement = f"SELECT {selected} FROM {source} WHERE {where} {ending}"

        def answer() -> pa.Table:
            tables = {name: self._matches(*each) for name, each in zip(names, of_text, strict=True)}
            return self._select(statement, sql.values, **tables)

        return self._kept_answers.get(repr((statement, sql.values, of_text)), answer)

    def _matches(self, condition: str, values: Any, columns: Sequence[str]) -> pa.Table:
        """The hashed ids of some rows. They are kept, since finding them reads all text and narrowing should not."""
        statement = f"SELECT hash(example_id) FROM {self._with_text(columns)} WHERE {condition}"
        return self._kept_matches.get(repr((condition, values)), lambda: self._select(statement, values))

    def ids_showing(self, finding: Finding, among: Sequence[str]) -> set[str]:
        condition, values = condition_of(finding)
        # Materialized, so that the finding's rule is worked out for these rows only.
        chosen = f"WITH shown AS MATERIALIZED (FROM {self._with_text(_SIDES, 'example_id IN (FROM wanted)')})"
        wanted = pa.table({"id": pa.array(among, pa.string())})
        found = self._select(f"{chosen} SELECT example_id FROM shown WHERE {condition}", values, wanted=wanted)
        return set(found["example_id"].to_pylist())

    def tally(self, query: Query, finding: Finding | None) -> list[dict[str, Any]]:
        """For each split and step: the rows, the share of them that are right, and their mean score."""
        sql = Sql(self.kinds)
        means = f'avg({self.source.is_right}) AS "right", avg({sql.finite(self._score)}) AS score'
        selected = f"split, step, count(*) AS count, {means}"
        return self._ask(query, finding, selected, "GROUP BY split, step ORDER BY 2, 1").to_pylist()

    def page(self, query: Query, finding: Finding | None) -> tuple[int, list[Row]]:
        """The number of matching rows, and those asked for. Text is read only for the latter."""
        if query.id is not None:
            rows = self.rows([query.id], query.whole)
            return len(rows), rows
        start, most = query.offset - query.offset % _SORTED_AT_ONCE, _SORTED_AT_ONCE + MAX_ROWS
        order = Sql(self.kinds).order(query)
        ids = self._ask(query, finding, "example_id", f"ORDER BY {order} LIMIT {most} OFFSET {start}")["example_id"]
        total = len(ids) if start == 0 and len(ids) < most else self._count(query, finding)
        return total, self.rows(ids.slice(query.offset - start, query.limit).to_pylist(), query.whole)

    def rows(self, ids: Sequence[str], whole: bool = False) -> list[Row]:
        """Those that the table has, in the order given."""
        sql = Sql(self.kinds)
        found = {row["id"]: row for row in self._rows(sql.one_of("example_id", ids), sql, whole)}
        return [found[example] for example in ids if example in found]

    def _count(self, query: Query, finding: Finding | None) -> int:
        if finding or query.search or Sql(self.kinds).filters(query) or query.where:
            return self._ask(query, finding, "count(*) AS count")["count"][0].as_py()
        return sum(row["count"] for row in self.steps)

    def at(self, split: str, steps: Sequence[int], limit: int) -> list[Row]:
        """The first ``limit`` rows of each of some steps, whole."""
        sql = Sql(self.kinds)
        where = f"split = {sql.bind(split)} AND {sql.one_of('step', steps)}"
        first = f"QUALIFY row_number() OVER (PARTITION BY step ORDER BY example_id) <= {limit}"
        return self._rows(
            f"{where} AND example_id IN (SELECT example_id FROM examples WHERE {where} {first})", sql, True
        )

    def _rows(self, condition: str, sql: Sql, whole: bool) -> list[Row]:
        structures = self.structures if whole else {}
        selected = ", ".join(map(quoted, ["example_id", *self.kinds, *structures.values()]))
        rows = []
        for stored in self.source.select(selected, None, condition, "ORDER BY example_id", **sql.values).to_pylist():
            cells = {name: _for_json(stored[name]) for name in self.kinds if stored[name] is not None}
            contents = {name: self._content(stored[name], stored[at]) for name, at in structures.items() if stored[at]}
            rows.append({"id": stored["example_id"], "cells": cells, "contents": contents})
        return rows

    def _content(self, text: str, structure: str) -> dict[str, Any]:
        content = self._run.content(text, structure)
        messages: Sequence[Mapping[str, Any]] = content.messages or ()
        return {
            "messages": content.messages,
            "errors": [index for index, one in enumerate(messages) if one["role"] == "tool" and is_tool_error(one)],
            "environment": content.environment,
            "images": {digest: base64.b64encode(jpeg).decode() for digest, jpeg in content.images.items()},
        }


class ExamplesTable(RowTable):
    source: Examples

    def __init__(self, run: Run) -> None:
        examples = run.examples()
        super().__init__(run, examples, examples.columns.values())


def _for_json(cell: Any) -> Any:
    """JSON has no NaN or inf, so they travel as text that JavaScript reads as a number."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return {"number": "NaN" if math.isnan(cell) else "Infinity" if cell > 0 else "-Infinity"}
    return cell
