"""A table that the page can filter, search, sort and count: a run's examples, or its sampled rows."""

import base64
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import duckdb
import pyarrow as pa

from metricsbus.analysis.explain.measures import condition as condition_of
from metricsbus.content import is_tool_error
from metricsbus.store.run import Run
from metricsbus.store.view import quoted
from metricsbus.viewer.cache import Cache
from metricsbus.viewer.query import Query, Sql

#: As the page gets it: ``id`` and ``cells``; and if whole, ``contents`` and ``tokens``, each by column.
Row = dict[str, Any]
Finding = Mapping[str, Any]

PLACES = {"step": "int", "split": "text", "evaluation": "text", "prompt_id": "text", "dataset_row": "int"}
#: The first of these that a table has says how good a row is.
_SCORES = ("reward", "margin", "loss")
_KEPT_MATCHES = 12


class Table:
    """``connection`` has the relation ``examples``, with ``example_id``, the ``PLACES`` and the columns of ``kinds``.

    ``structures`` names the column that holds the structure of each column of Content.
    """

    def __init__(
        self, run: Run, connection: duckdb.DuckDBPyConnection, kinds: Mapping[str, str], structures: Mapping[str, str]
    ) -> None:
        self._run, self._connection = run, connection
        self.kinds, self.structures = {**PLACES, **kinds}, structures
        self._kept_matches = Cache(_KEPT_MATCHES)

    def _select(self, statement: str, values: Any = None, **tables: pa.Table) -> pa.Table:
        with self._connection.cursor() as cursor:
            for name, table in tables.items():
                cursor.register(name, table)
            return cursor.sql(statement, params=values or None).to_arrow_table()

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
        return next((name for name in _SCORES if name in self.kinds), _SCORES[0])

    def _source(self, query: Query, sql: Sql, finding: Finding | None) -> tuple[str, dict[str, pa.Table]]:
        """The FROM and WHERE of a query, and the tables of matches that they name."""
        tables = {"shown": self._showing(finding)} if finding else {}
        if query.search:
            search = Sql(self.kinds)
            condition = " OR ".join(search.contains(name, query.search) for name in query.within) or "false"
            tables["found"] = self._matches(condition, search.values)
        conditions = [*sql.filters(query), *(f"hash(example_id) IN (FROM {name})" for name in tables)]
        return f"FROM examples WHERE {' AND '.join(f'({each})' for each in conditions) or 'true'}", tables

    def _showing(self, finding: Finding) -> pa.Table:
        return self._matches(*condition_of(finding))

    def _matches(self, condition: str, values: Any) -> pa.Table:
        """The hashed ids of some rows. They are kept, since finding them reads all text and paging should not."""
        statement = f"SELECT hash(example_id) FROM examples WHERE {condition}"
        return self._kept_matches.get(repr((condition, values)), lambda: self._select(statement, values))

    def ids_showing(self, finding: Finding, among: Sequence[str]) -> set[str]:
        condition, values = condition_of(finding)
        # Materialized, so that the finding's rule is worked out for these rows only.
        chosen = "WITH chosen AS MATERIALIZED (FROM examples WHERE example_id IN (FROM wanted))"
        wanted = pa.table({"id": pa.array(among, pa.string())})
        found = self._select(f"{chosen} SELECT example_id FROM chosen WHERE {condition}", values, wanted=wanted)
        return set(found["example_id"].to_pylist())

    def tally(self, query: Query, finding: Finding | None) -> list[dict[str, Any]]:
        """For each split and step: the rows, the share of them that are right, and their mean score."""
        sql = Sql(self.kinds)
        source, tables = self._source(query, sql, finding)
        means = f'avg({sql.finite("correct")}) AS "right", avg({sql.finite(self._score)}) AS score'
        statement = f"SELECT split, step, count(*) AS count, {means} {source} GROUP BY split, step ORDER BY 2, 1"
        return self._select(statement, sql.values, **tables).to_pylist()

    def page(self, query: Query, finding: Finding | None) -> tuple[int, list[Row]]:
        """The number of matching rows, and those asked for. Text is read only for the latter."""
        sql = Sql(self.kinds)
        source, tables = self._source(query, sql, finding)
        total = self._select(f"SELECT count(*) AS count {source}", sql.values, **tables)["count"][0].as_py()
        statement = f"SELECT example_id {source} ORDER BY {sql.order(query)} LIMIT {query.limit} OFFSET {query.offset}"
        ids = self._select(statement, sql.values, **tables)["example_id"].to_pylist()
        sql = Sql(self.kinds)
        found = {row["id"]: row for row in self._rows(sql.one_of("example_id", ids), sql, query.whole)}
        return total, [found[example] for example in ids]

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
        statement = f"SELECT {selected} FROM examples WHERE {condition} ORDER BY example_id"
        rows = []
        for stored in self._select(statement, sql.values).to_pylist():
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


def examples_table(run: Run) -> Table:
    connection, columns = run.connect_with_columns()
    structures = {column.name: column.structure for column in columns if column.structure}
    return Table(run, connection, {column.name: column.kind for column in columns}, structures)


def _for_json(cell: Any) -> Any:
    """JSON has no NaN or inf, so they travel as text that JavaScript reads as a number."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return {"number": "NaN" if math.isnan(cell) else "Infinity" if cell > 0 else "-Infinity"}
    return cell
