"""The DuckDB view ``examples``, over the files that a run has now."""

import glob
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from metricsbus.store import rows
from metricsbus.store.folder import EXAMPLES, TEXTS, UNUSED, Link
from metricsbus.store.journal import first_batch_cut
from metricsbus.store.parts import Part, batch_id, list_parts, without_merged

_SQL_TYPES = {"bool": "BOOLEAN", "int": "BIGINT", "float": "DOUBLE", "text": "VARCHAR"}
#: The columns that the view needs of a folder with no files.
_EMPTY = {
    "stored": ", ".join(f"{name} {_SQL_TYPES[kind]}" for name, kind in rows.IDENTITY.items()),
    "stored_texts": "hash VARCHAR, text VARCHAR, structure VARCHAR",
}
_OPEN_FILES = Path("/dev/fd")
_TRIES = 20


@dataclass(frozen=True)
class ViewColumn:
    """A cell's column in the view."""

    #: As the run spelled it.
    cell: str
    #: In the view, where names must differ in more than case. Put it through :func:`quoted`.
    name: str
    #: ``bool``, ``int``, ``float`` or ``text``.
    kind: str
    #: For a column of Content, the column with its structure.
    structure: str | None
    #: For a column that is text only because its values differ in type or are huge, the column with them as JSON.
    exact: str | None
    #: Which of ``messages``, ``environment`` and ``images`` any of its structures has.
    parts: tuple[str, ...]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def connect(
    folder: Path, ancestry: Sequence[Link] | None, split_suffixes: Mapping[str, str]
) -> tuple[duckdb.DuckDBPyConnection, list[ViewColumn]]:
    """``split_suffixes`` is added to the splits of the attempts that it names."""
    for _ in range(_TRIES):
        try:
            return _connect(folder, ancestry, split_suffixes)
        except FileNotFoundError:  # merged since the folder was listed
            continue
    raise OSError(f"the files in {folder} keep changing while they are opened; try again.")


def _connect(
    folder: Path, ancestry: Sequence[Link] | None, split_suffixes: Mapping[str, str]
) -> tuple[duckdb.DuckDBPyConnection, list[ViewColumn]]:
    examples, conditions = surviving(folder, ancestry)
    # Listed second: a writer stores a text before the examples that use it.
    texts = without_merged(list_parts(folder / TEXTS))
    with ExitStack() as stack:
        paths = _held_open([*examples, *texts], stack)
        schemas = {part: _schema(part) for part in paths}
        notes = rows.notes_of(schemas[part] for part in examples)
        connection = duckdb.connect()
        connection.execute("SET enable_progress_bar = false")
        for name, parts in (("stored", examples), ("stored_texts", texts)):
            if parts:
                files = ", ".join(_literal(paths[part]) for part in parts)
                source = f"read_parquet([{files}], union_by_name = true, hive_partitioning = false)"
                connection.execute(f"CREATE VIEW {name} AS FROM {source}")
            else:
                connection.execute(f"CREATE TABLE {name} ({_EMPTY[name]})")
        columns = _columns(notes)
        connection.execute(f"CREATE VIEW examples AS {_query(columns, notes, conditions, split_suffixes)}")
        weakref.finalize(connection, stack.pop_all().close)
    return connection, columns


def _schema(part: Part) -> pa.Schema:
    try:
        with part.path.open("rb") as file:
            return pq.read_schema(file)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{part.path} is damaged ({error}). Move it away to read the rest of the run.") from None


def surviving(folder: Path, ancestry: Sequence[Link] | None) -> tuple[list[Part], list[str]]:
    """The run's files of examples, and SQL conditions that leave out any rows in them that a resume has cut.

    A resume sets such rows aside, but not on a node that took no part in it. The completions that its checkpoint found
    unused belong to the run, since its logs count them.
    """
    parts = without_merged(list_parts(folder / EXAMPLES))
    if ancestry is None:
        return parts, []
    kept, conditions, unused = [], [], list_parts(folder / UNUSED)
    for link in ancestry:
        for rank, group in groupby((part for part in parts if part.attempt == link.attempt), lambda part: part.rank):
            own = list(group)
            cut = first_batch_cut(folder, link, rank, own)
            kept += [part for part in own if cut is None or part.start < cut]
            waiting = [part for part in unused if part[:3] == (link.attempt, rank, cut)]
            kept += waiting
            if cut is not None and cut < own[-1].stop:
                first = waiting[0].stop if waiting else cut
                start, stop = (_literal(batch_id(link.attempt, rank, batch)) for batch in (first, own[-1].stop))
                conditions.append(f"example_id NOT BETWEEN {start} AND {stop}")
    return kept, conditions


def _held_open(parts: Sequence[Part], stack: ExitStack) -> dict[Part, str]:
    """A path for each file that stays readable after a merge removes the file.

    A process may open only so many files, so the newest are held: a merge takes those first.
    """
    paths = {part: glob.escape(str(part.path)) for part in parts}
    if _OPEN_FILES.is_dir():
        newest = sorted(parts, key=lambda part: part.path.stat().st_mtime, reverse=True)
        for part in newest[: os.sysconf("SC_OPEN_MAX") // 8]:
            paths[part] = str(_OPEN_FILES / str(stack.enter_context(part.path.open("rb", buffering=0)).fileno()))
    return paths


def _columns(notes: rows.Notes) -> list[ViewColumn]:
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
    columns = []
    for cell, noted in notes.items():
        kinds = noted & {*_SQL_TYPES, rows.HUGE} or {rows.KNOWN.get(cell, "float")}
        kinds = {"float"} if kinds == {"int", "float"} else kinds
        mixed = len(kinds) > 1 or rows.HUGE in kinds
        structure = unique(f"{names[cell]}/structure") if rows.CONTENT in noted else None
        exact = unique(f"{names[cell]}/json") if mixed else None
        parts = tuple(part for part in rows.PARTS if part in noted)
        columns.append(ViewColumn(cell, names[cell], "text" if mixed else kinds.pop(), structure, exact, parts))
    return columns


def _query(
    columns: Sequence[ViewColumn], notes: rows.Notes, conditions: Sequence[str], split_suffixes: Mapping[str, str]
) -> str:
    selected = {name: f"stored.{name}" for name in rows.IDENTITY}
    if split_suffixes:
        cases = (f"WHEN example_id ^@ {_literal(a)} THEN {_literal(end)}" for a, end in split_suffixes.items())
        selected["split"] = f"stored.split || CASE {' '.join(cases)} ELSE '' END"
    joins = []
    for number, column in enumerate(columns):
        noted, key, sql_type = notes[column.cell], _literal(column.cell), _SQL_TYPES[column.kind]
        values, as_json, structures = [], [], [f"{rows.STRUCTURES}[{key}]"]
        if rows.IN_COLUMN in noted:
            values.append(f"stored.{quoted(column.cell)}::{sql_type}")
            as_json.append(f"to_json(stored.{quoted(column.cell)})::VARCHAR")
        if rows.IN_OTHER in noted:
            other = f"{rows.OTHER}[{key}]"
            as_text = f"CASE WHEN {other} ^@ '\"' THEN json_extract_string({other}, '$') ELSE {other} END"
            values.append(as_text if column.kind == "text" else f"{other}::{sql_type}")
            as_json.append(other)
        if rows.IN_TEXTS in noted:
            # Two ranks may each have stored a text before they saw the other's file.
            once = "SELECT hash, first(text) AS text, first(structure) AS structure FROM stored_texts GROUP BY hash"
            joins.append(f"LEFT JOIN ({once}) AS t{number} ON t{number}.hash = {rows.HASHES}[{key}]")
            values.append(f"t{number}.text")
            as_json.append(f"to_json(t{number}.text)::VARCHAR")
            structures.append(f"t{number}.structure")
        selected[column.name] = _first_of(values or [f"NULL::{sql_type}"])
        if column.structure:
            selected[column.structure] = _first_of(structures)
        if column.exact:
            selected[column.exact] = _first_of(as_json)
    listed = ", ".join(f"{value} AS {quoted(name)}" for name, value in selected.items())
    return f"SELECT {listed} FROM stored {' '.join(joins)} WHERE {' AND '.join(conditions) or 'true'}"


def _first_of(values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else f"coalesce({', '.join(values)})"
