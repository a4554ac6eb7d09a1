"""The SQL that turns a run's files into one table, with a column for each cell."""

import glob
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from metricsbus.reader import upgrade
from metricsbus.reader.files import File, Files
from metricsbus.store import rows
from metricsbus.store.facts import Kind

_SQL_TYPES = {"bool": "BOOLEAN", "int": "BIGINT", "float": "DOUBLE", "text": "VARCHAR"}
_TEXT_COLUMNS = dict.fromkeys(("hash", "text", "structure"), "text")


@dataclass(frozen=True)
class ViewColumn:
    """A cell's column in the view."""

    #: As the run spelled it.
    cell: str
    #: In the view, where names must differ in more than case. Put it through :func:`quoted`.
    name: str
    #: ``bool``, ``int``, ``float`` or ``text``.
    kind: str
    role: Literal["ours", "dataset", "user"]
    #: For a column of Content, the column with its structure.
    structure: str | None
    #: For a column that is text only because its values differ in type or are huge, the column with them as JSON.
    exact: str | None
    #: For dataset text, the column with its hash in the view ``texts``.
    hash: str | None
    #: Which of ``messages``, ``environment`` and ``images`` any of its structures has.
    parts: tuple[str, ...]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def columns_of(notes: rows.Notes, kind: Kind) -> dict[str, ViewColumn]:
    taken = set(rows.IDENTITY)

    def unique(wanted: str) -> str:
        name, number = wanted or "_", 1
        while name.lower() in taken:
            number += 1
            name = f"{wanted}_{number}"
        taken.add(name.lower())
        return name

    # Our own columns choose first, so a user's "Reward" never takes the place of "reward".
    names = {cell: unique(cell) for cell in sorted(notes, key=lambda cell: cell not in rows.KNOWN)}
    columns = {}
    for cell, noted in notes.items():
        kinds = noted & {*_SQL_TYPES, rows.HUGE} or {rows.KNOWN.get(cell, "float")}
        kinds = {"float"} if kinds == {"int", "float"} else kinds
        mixed = len(kinds) > 1 or rows.HUGE in kinds
        columns[cell] = ViewColumn(
            cell,
            names[cell],
            "text" if mixed else kinds.pop(),
            _role(cell, noted, kind),
            structure=unique(f"{names[cell]}/structure") if rows.CONTENT in noted else None,
            exact=unique(f"{names[cell]}/json") if mixed else None,
            hash=unique(f"{names[cell]}/hash") if rows.IN_TEXTS in noted else None,
            parts=tuple(part for part in rows.PARTS if part in noted),
        )
    return columns


def _role(cell: str, noted: set[str], kind: Kind) -> Literal["ours", "dataset", "user"]:
    if "dataset" in noted:
        return "dataset"
    if "user" in noted:
        return "user"
    if upgrade.is_our_cell(cell, kind):
        return "ours"
    return "dataset" if rows.IN_TEXTS in noted else "user"


def views(files: Files, columns: Iterable[ViewColumn], split_suffixes: Mapping[str, str]) -> dict[str, str]:
    """Each view's query. ``split_suffixes`` is added to the splits of the attempts that it names."""
    kept = " AND ".join(f"example_id NOT BETWEEN {_literal(a)} AND {_literal(b)}" for a, b in files.excluded)
    # Format 2 filed an evaluation with the prefix "train" under that split. A bare column is quicker to filter by.
    renamed = f"if(split = 'train' AND evaluation IS NOT NULL, {_literal(upgrade.EVALUATED_ON_TRAIN)}, split)"
    split = renamed if files.oldest_format < 3 else "split"
    if split_suffixes:
        cases = (f"WHEN example_id ^@ {_literal(a)} THEN {_literal(end)}" for a, end in split_suffixes.items())
        split += f" || CASE {' '.join(cases)} ELSE '' END"
    selected = {name: name for name in rows.IDENTITY} | {"split": split}
    for column in columns:
        selected |= _selected(column, files.notes[column.cell])
    listed = ", ".join(f"{value} AS {quoted(name)}" for name, value in selected.items())
    return {
        "texts": _read(files.texts, _TEXT_COLUMNS),
        "in_rows": f"SELECT {listed} FROM ({_read(files.examples, rows.IDENTITY)}) AS stored WHERE {kept or 'true'}",
    }


def _read(files: Sequence[File], columns: Mapping[str, str]) -> str:
    """``columns`` are those to have if there are no files."""
    # With union_by_name, DuckDB would open every file just to plan a query.
    by_schema = defaultdict(list)
    for file in files:
        by_schema[file.schema].append(_literal(glob.escape(file.path)))
    reads = [f"FROM read_parquet([{', '.join(paths)}], hive_partitioning = false)" for paths in by_schema.values()]
    empty = ", ".join(f"NULL::{_SQL_TYPES[kind]} AS {name}" for name, kind in columns.items())
    return " UNION ALL BY NAME ".join(reads) or f"SELECT {empty} WHERE false"


def _selected(column: ViewColumn, noted: set[str]) -> dict[str, str]:
    """What the examples' own files hold of a cell."""
    key, sql_type = _literal(column.cell), _SQL_TYPES[column.kind]
    values, as_json = [], []
    if rows.IN_COLUMN in noted:
        values.append(f"stored.{quoted(column.cell)}::{sql_type}")
        as_json.append(f"to_json(stored.{quoted(column.cell)})::VARCHAR")
    if rows.IN_OTHER in noted:
        other = f"stored.{rows.OTHER}[{key}]"
        as_text = f"CASE WHEN {other} ^@ '\"' THEN json_extract_string({other}, '$') ELSE {other} END"
        values.append(as_text if column.kind == "text" else f"{other}::{sql_type}")
        as_json.append(other)
    selected = {
        column.name: f"coalesce({', '.join(values) or f'NULL::{sql_type}'})",
        column.structure: f"stored.{rows.STRUCTURES}[{key}]",
        column.exact: f"coalesce({', '.join(as_json) or 'NULL::VARCHAR'})",
        column.hash: f"stored.{rows.HASHES}[{key}]",
    }
    return {name: value for name, value in selected.items() if name is not None}


def without_dataset_text(columns: Iterable[ViewColumn]) -> str:
    """Those columns are left out, rather than empty, so that a query which needs them fails."""
    names = [name for one in columns if one.hash for name in (one.name, one.structure, one.exact) if name]
    return f"SELECT * EXCLUDE ({', '.join(map(quoted, names))}) FROM in_rows" if names else "FROM in_rows"


def with_dataset_text(columns: Iterable[ViewColumn], where: str) -> str:
    """The rows for which ``where`` holds, with the text of ``columns``. No other text is kept in memory."""
    joins, replaced = [], []
    for number, column in enumerate(columns):
        assert column.hash is not None
        # Two ranks may each have stored a text.
        needed = f"SELECT DISTINCT * FROM texts WHERE hash IN (SELECT {quoted(column.hash)} FROM chosen)"
        joins.append(f"LEFT JOIN ({needed}) AS t{number} ON t{number}.hash = chosen.{quoted(column.hash)}")
        joined = {
            column.name: f"t{number}.text",
            column.structure: f"t{number}.structure",
            column.exact: f"to_json(t{number}.text)::VARCHAR",
        }
        replaced += [f"coalesce(chosen.{quoted(n)}, {value}) AS {quoted(n)}" for n, value in joined.items() if n]
    chosen = f"FROM in_rows WHERE {where}"
    if not joins:
        return f"({chosen})"
    selected = f"chosen.* REPLACE ({', '.join(replaced)})"
    return f"(WITH chosen AS NOT MATERIALIZED ({chosen}) SELECT {selected} FROM chosen {' '.join(joins)})"
