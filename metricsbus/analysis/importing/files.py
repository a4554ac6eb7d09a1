"""Reads the files that TRL and verl write."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from metricsbus.analysis.text import excerpt

Row = dict[str, Any]

_ONE_A_LINE = "Each line must hold one rollout, as one JSON object."


@dataclass(frozen=True)
class Format:
    trainer: str
    suffix: str
    #: Yields each row with its place in the file, such as ``line 3``.
    read: Callable[[Path], Iterator[tuple[str, Row]]]
    prompt: str
    completion: str
    #: Columns that may hold numbers and are no rewards.
    labels: tuple[str, ...] = ()
    #: Columns that hold the total reward. The first that a file has is the one that training used.
    totals: tuple[str, ...] = ()


@dataclass(frozen=True)
class Batch:
    """The rows of one step, each with its place in the file."""

    file: Path
    step: int
    rows: list[Row]
    places: list[str]


def find_files(source: Path) -> tuple[Format, list[Path]]:
    """The files of one run, in the order of the steps in their names."""
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    folder = source / "completions" if (source / "completions").is_dir() else source
    paths = [path for path in folder.iterdir() if not path.name.startswith(".")] if source.is_dir() else [source]
    found = {kind: [path for path in paths if path.suffix.lower() == kind.suffix] for kind in (TRL, VERL)}
    if all(found.values()):
        raise ValueError(
            f"{folder} holds both .parquet and .jsonl files; put one run's files in a folder of their own."
        )
    for kind, files in found.items():
        if files:
            return kind, sorted(files, key=lambda file: (_step_in_name(file) or 0, file.name))
    raise ValueError(
        f"found no .parquet or .jsonl file at {folder}. Give TRL's completions folder (log_completions=True), "
        "or verl's rollout_data_dir or validation_data_dir."
    )


def read_batches(kind: Format, files: list[Path]) -> Iterator[Batch]:
    """One file is in memory at a time."""
    homes: dict[int, Path] = {}
    for file in files:
        batches: dict[int, Batch] = {}
        for place, row in kind.read(file):
            _check_text(kind, row, f"{file}, {place}")
            step = _step(row.pop("step", _step_in_name(file)), f"{file}, {place}")
            if homes.setdefault(step, file) != file:
                raise ValueError(f"step {step} is in both {homes[step]} and {file}; import one run at a time.")
            if step not in batches:
                batches[step] = Batch(file, step, [], [])
            batches[step].rows.append(row)
            batches[step].places.append(place)
        yield from (batches[step] for step in sorted(batches))


def _step_in_name(file: Path) -> int | None:
    numbers = re.findall("[0-9]+", file.stem)
    return int(numbers[-1]) if numbers else None


def _step(value: Any, where: str) -> int:
    if value is None:
        raise ValueError(f"{where} has no step.")
    if type(value) not in (int, float) or not 0 <= value < 2**53 or value != int(value):
        raise ValueError(f"{where}: the step must be a whole number from 0 up, not {excerpt(repr(value), 40)}.")
    return int(value)


def _check_text(kind: Format, row: Row, where: str) -> None:
    for name in (kind.prompt, kind.completion):
        if name not in row:
            raise ValueError(
                f"{where} has no column {name!r}, which {kind.trainer} writes. It has: {excerpt(', '.join(row), 200)}."
            )
        if not isinstance(row[name], str | list):
            raise ValueError(f"{where}: {name!r} must be text or a chat, not {excerpt(repr(row[name]), 40)}.")


def _read_lines(file: Path) -> Iterator[tuple[str, Row]]:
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
                raise ValueError(f"{file}, line {number} is cut off or is not JSON: {cause}. {_ONE_A_LINE}") from None
            if not isinstance(row, dict):
                raise ValueError(f"{file}, line {number} is not a JSON object. {_ONE_A_LINE}")
            yield f"line {number}", row


def _read_parquet(file: Path) -> Iterator[tuple[str, Row]]:
    try:
        with pq.ParquetFile(file) as opened:
            table = opened.read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from None
    kinds = {field.name: field.type for field in table.schema if not field.name.startswith("__index_level_")}
    for number, row in enumerate(table.to_pylist(), 1):
        yield f"row {number}", {name: _as_given(row[name], kind) for name, kind in kinds.items()}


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


TRL = Format("TRL", ".parquet", _read_parquet, "prompt", "completion")
# A reward function's own "score" replaces verl's in a dump. Validation dumps also have the true total, as "reward".
VERL = Format(
    "verl", ".jsonl", _read_lines, "input", "output", ("gts", "pred", "uid", "request_id"), ("reward", "score")
)
