"""Reads rows from JSONL, JSON, Parquet and CSV files, a few at a time."""

import glob
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from metricsbus.analysis.text import excerpt

Row = dict[str, Any]
#: Each row with its place in the file, such as ``line 3``.
Rows = Iterator[tuple[str, Row]]

_ONE_PER_LINE = "Each line must hold one rollout, as one JSON object."
#: ms-swift and verifiers write these beside other files of the same kind.
_KNOWN_FILES = ("completions.jsonl", "results.jsonl")
_ROWS_PER_READ = 512
_LONGEST_ROW = 2**24


def find_files(source: Path) -> list[Path]:
    """The files of one run, in the order of the numbers in their names."""
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    folder = source / "completions" if (source / "completions").is_dir() else source
    paths = [path for path in folder.iterdir() if not path.name.startswith(".")] if source.is_dir() else [source]
    paths = [path for path in paths if path.name in _KNOWN_FILES] or paths
    found = {suffix: [path for path in paths if path.suffix.lower() == suffix] for suffix in _READERS}
    # A .json or a .csv beside the other kinds is a summary or a config.
    for suffixes in ((".parquet", ".jsonl"), (".csv", ".tsv", ".json")):
        present = [suffix for suffix in suffixes if found[suffix]]
        if len(present) > 1:
            raise ValueError(
                f"{folder} holds both {present[0]} and {present[1]} files; give one run's files a folder of their own."
            )
        if present:
            return sorted(found[present[0]], key=lambda file: (number_in_name(file) or 0, file.name))
    raise ValueError(f"found no .parquet or .jsonl file at {folder}, and no .json, .csv or .tsv file.")


def number_in_name(file: Path) -> int | None:
    # W&B names a table's file by its key, its step and a hash.
    numbers = re.findall("[0-9]+", re.sub(r"_[0-9a-f]{20}\.table$", "", file.stem))
    return int(numbers[-1]) if numbers else None


def is_untyped(file: Path) -> bool:
    """Whether its cells are all text, numbers too."""
    return file.suffix.lower() in (".csv", ".tsv")


def read_rows(file: Path) -> Rows:
    """An object that holds a whole table, as W&B and ms-swift write one, gives each of its rows."""
    for place, record in _READERS[file.suffix.lower()](file):
        if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):
            names, rows = record["columns"], record["data"]
        elif _is_columns(record):
            names, rows = list(record), list(map(list, zip(*record.values(), strict=True)))
        else:
            yield place, record
            continue
        for number, values in enumerate(rows, 1):
            if not isinstance(values, list) or len(values) != len(names):
                raise ValueError(f"{file}, {place}: row {number} of its table does not have {len(names)} values.")
            yield f"{place}, row {number}", dict(zip(map(str, names), values, strict=True))


def _is_columns(record: Row) -> bool:
    """A rollout has a reward, which is no list."""
    return (
        len(record) > 1
        and all(isinstance(x, list) for x in record.values())
        and len(set(map(len, record.values()))) == 1
    )


def _read_lines(file: Path) -> Rows:
    """Python's own parser takes the lone surrogates of generated text, and tells the line of an error."""
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line.decode("utf-8-sig"))
            except UnicodeDecodeError:
                raise ValueError(f"{file}, line {number} is not UTF-8 text; save the file as UTF-8.") from None
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise ValueError(f"{file}, line {number} is cut off or is not JSON: {cause}. {_ONE_PER_LINE}") from None
            if not isinstance(row, dict):
                raise ValueError(f"{file}, line {number} is not a JSON object. {_ONE_PER_LINE}")
            yield f"line {number}", row


def _read_json(file: Path) -> Rows:
    longest = max(file.stat().st_size if file.name.endswith(".table.json") else 0, _LONGEST_ROW)
    query = f"FROM read_json_objects($file, format = 'auto', maximum_object_size = {longest})"
    values = (json.loads(row["json"]) for row in _from_duckdb(file, "JSON", query))
    # After a byte order mark, DuckDB gives the list whole.
    records = (record for value in values for record in (value if isinstance(value, list) else [value]))
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ValueError(f"{file}, item {number} is not a JSON object. The file must be a list of rollouts.")
        yield f"item {number}", record


def _read_csv(file: Path) -> Rows:
    options = f"header = true, all_varchar = true, quote = '\"', escape = '\"', max_line_size = {_LONGEST_ROW}"
    query = f"FROM read_csv($file, {options}, buffer_size = {2 * _LONGEST_ROW}, hive_partitioning = false)"
    for number, row in enumerate(_from_duckdb(file, "CSV", query), 2):
        if any(row.values()):  # spreadsheets save their empty rows
            yield f"row {number}", row


def _from_duckdb(file: Path, kind: str, query: str) -> Iterator[Row]:
    try:
        with duckdb.connect(config={"threads": 1}) as connection:
            result = connection.execute(query, {"file": glob.escape(str(file))})
            names = [column[0] for column in result.description]
            while rows := result.fetchmany(_ROWS_PER_READ):
                yield from (dict(zip(names, row, strict=True)) for row in rows)
    except duckdb.Error as error:
        cause = excerpt(str(error).partition("Possible")[0], 400)
        raise ValueError(f"{file} cannot be read as {kind} in UTF-8: {cause}") from None


def _read_parquet(file: Path) -> Rows:
    try:
        with pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20) as opened:
            kinds = {one.name: one.type for one in opened.schema_arrow if not one.name.startswith("__index_level_")}
            rows = (row for batch in opened.iter_batches(_ROWS_PER_READ) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", {name: _as_given(row[name], kind) for name, kind in kinds.items()}
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from None


def _as_given(value: Any, kind: pa.DataType) -> Any:
    """A value as TRL had it. Arrow holds messages of mixed shapes as JSON text, or fills in their missing fields."""
    if value is None or value != value:  # TRL writes a reward of None as NaN
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return [_as_given(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        given = (field for field in kind if value[field.name] is not None or field.name == "content")
        return {field.name: _as_given(value[field.name], field.type) for field in given}
    return value


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".parquet": _read_parquet,
    ".jsonl": _read_lines,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
}
