"""A rescored run beside its original, or beside another rescoring of it, completion by completion."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.viewer.table import ExamplesTable

PAGE = 20
#: A rescored example has the id of its original in this column.
_ORIGINAL = "rescored_from"
#: A smaller change in a reward or an advantage is rounding.
_ROUNDING = 1e-4


def shared_ids(a: ExamplesTable, b: ExamplesTable) -> tuple[str, str] | None:
    """The columns by which the completions of the two runs match. None if they are not the same completions."""
    if a is b:
        return None
    for columns in (("example_id", _ORIGINAL), (_ORIGINAL, "example_id"), (_ORIGINAL, _ORIGINAL)):
        have_them = all(name != _ORIGINAL or _is_rescored(table) for table, name in zip((a, b), columns, strict=True))
        if have_them and _attempts(a, columns[0]) & _attempts(b, columns[1]):
            return columns
    return None


def _is_rescored(table: ExamplesTable) -> bool:
    return "rescored_from" in table.source.run.config and _ORIGINAL in table.kinds


def _attempts(table: ExamplesTable, column: str) -> set[str]:
    """An example's id starts with that of the attempt that wrote it, which no other run has."""
    found = table.source.table(f"SELECT DISTINCT split_part({column}, '-', 1) AS attempt FROM examples")
    return set(found["attempt"].to_pylist())


def matched(a: ExamplesTable, b: ExamplesTable, split: str) -> pa.Table:
    """The completions of a split that both have, the largest change in advantage first."""
    if (columns := shared_ids(a, b)) is None:
        raise ValueError("These two runs are not the same completions, scored in two ways.")

    def scores(table: ExamplesTable, column: str) -> str:
        numbers = ", ".join(f"{table.source.our_number(cell)} AS {cell}" for cell in ("reward", "advantage"))
        return f"SELECT example_id, {column} AS shared_id, {numbers} FROM examples WHERE split = $split"

    query = f"""
        SELECT a.example_id AS a, b.example_id AS b,
            coalesce(abs(b.reward - a.reward) > {_ROUNDING}, (a.reward IS NULL) != (b.reward IS NULL)) AS is_changed,
            a.advantage * b.advantage < 0 AND least(abs(a.advantage), abs(b.advantage)) > {_ROUNDING} AS is_reversed
        FROM ({scores(a, columns[0])}) AS a JOIN scores_of_b AS b USING (shared_id)
        ORDER BY round(abs(b.advantage - a.advantage), 4) DESC NULLS LAST, abs(b.reward - a.reward) DESC, a.example_id
    """
    return a.source.table(query, split=split, scores_of_b=b.source.table(scores(b, columns[1]), split=split))


def page_of(a: ExamplesTable, b: ExamplesTable, matches: pa.Table, offset: int) -> dict[str, Any]:
    shown = matches.slice(offset, PAGE)
    return {
        "total": len(matches),
        "changed": pc.sum(matches["is_changed"], min_count=0).as_py(),
        "reversed": pc.sum(matches["is_reversed"], min_count=0).as_py(),
        "page": PAGE,
        "a": a.rows(shown["a"].to_pylist(), whole=True),
        "b": b.rows(shown["b"].to_pylist(), whole=True),
    }
