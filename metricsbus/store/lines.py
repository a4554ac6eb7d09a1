"""The lines of ``metrics.jsonl`` and ``samples.jsonl``. docs/reference/formats.md describes them."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from metricsbus.common.entry import Entry, Key
from metricsbus.common.notices import Notices
from metricsbus.store.folder import FORMAT, FORMAT_1, MANIFEST, Manifest, Versioned, check_format, replacing

#: A split, a slice's column and value, and the names that share them. A pair is a name and the key it is logged under.
KeyGroup = tuple[str, str, str, tuple[str | tuple[str, str], ...]]
#: The fields of a sample's line that are not columns.
HEAD_FIELDS = ("format", "log_id", "step", "split", "time")
#: Strict JSON has only null for a NaN or inf, so this field of a sample says which it was.
_NONFINITE = "nonfinite_cells"
_LOG_ID = "[0-9a-f]+-[0-9]+"
#: How we start a line. Matching this is far faster than parsing a line of samples.
_START = re.compile(rf'\{{"format":[23],"log_id":"({_LOG_ID})"'.encode())


class _Identified(Versioned):
    log_id: str


class Head(Versioned):
    """What every line has."""

    step: int
    split: str
    time: float

    def __post_init__(self) -> None:
        if abs(self.step) >= 2**63:
            raise ValueError("the step is out of range")


class NumbersLine(Head):
    """A line of ``metrics.jsonl`` without the fields that are slow to read."""

    log_id: str | None = None
    metrics: dict[str, Any] = msgspec.field(default_factory=dict)
    counts: dict[str, int | float | None] = msgspec.field(default_factory=dict)
    exactness: dict[str, str] = msgspec.field(default_factory=dict)
    keys: tuple[KeyGroup, ...] = ()


class AlertsLine(Head):
    log_id: str | None = None
    evaluation: str | None = None
    alerts: list[dict[str, Any]] = msgspec.field(default_factory=list)


class WholeLine(NumbersLine):
    evaluation: str | None = None
    histograms: dict[str, dict[str, list[Any]]] = msgspec.field(default_factory=dict)
    alerts: list[dict[str, Any]] = msgspec.field(default_factory=list)


Line = TypeVar("Line", bound=Versioned)


def parse(raw: bytes, shape: type[Line]) -> Line | None:
    """None if the line is damaged."""
    try:
        try:
            return msgspec.json.decode(raw, type=shape)
        except (msgspec.DecodeError, ValueError):
            # msgspec refuses lone surrogates, which generated text can hold.
            fields = json.loads(raw)
            return msgspec.convert({name: fields[name] for name in shape.__struct_fields__ if name in fields}, shape)
    except (msgspec.ValidationError, ValueError, TypeError, RecursionError):
        return None


def read_lines(
    path: Path, shape: type[Line], notices: Notices, is_wanted: Callable[[bytes], bool] | None = None
) -> Iterator[tuple[Line, bytes]]:
    """The whole lines of a file that may be missing, still growing, or cut short by a kill."""
    if not path.is_file():
        return
    with path.open("rb", buffering=2**20) as file:
        for number, raw in enumerate(file, 1):
            if is_wanted is not None and not is_wanted(raw):
                continue
            line = parse(raw, shape)
            if (versioned := line or parse(raw, Versioned)) is not None:
                check_format(path, versioned.format)
            if line is not None:
                yield line, raw
            elif raw.strip() and raw.endswith(b"\n"):
                notices.warn(str(path), f"line {number} of {path} is damaged; damaged lines are skipped.")


def log_id(attempt: str, number: int) -> str:
    return f"{attempt}-{number}"


def format_1_log_id(line: Head) -> str:
    """In format 1, a log and its samples have only their time in common."""
    return f"{FORMAT_1}-{line.time!r}"


def log_id_in(raw: bytes) -> str | None:
    """A line's log, or None in format 1, where a sample may have a column of that name."""
    if match := _START.match(raw):
        return match[1].decode()
    line = parse(raw, _Identified)
    return line.log_id if line and line.format > 1 and re.fullmatch(_LOG_ID, line.log_id) else None


def cells_in(raw: bytes) -> dict[str, Any]:
    """A sample's columns, without the fields of its line."""
    row = json.loads(raw)
    is_format_1 = row["format"] == 1
    for name in set(HEAD_FIELDS) - {"log_id"} if is_format_1 else HEAD_FIELDS:
        row.pop(name, None)
    if not is_format_1 and isinstance(broken := row.pop(_NONFINITE, None), dict):
        row |= {name: float(cell) for name, cell in broken.items() if cell in ("nan", "inf", "-inf")}
    return row


def attempt_of(log: str) -> str:
    return log.partition("-")[0]


def encode_metrics(entry: Entry, log: str, evaluation: str | None = None) -> bytes:
    """The log's line for ``metrics.jsonl``."""
    body = {name: getattr(entry, name) for name in ("metrics", "counts", "exactness", "histograms", "alerts")}
    if evaluation is not None:
        body["evaluation"] = evaluation
    if entry.keys:
        body["keys"] = _grouped(entry.keys)
    return encode(_head(entry, log) | body)


def encode_samples(entry: Entry, log: str) -> bytes:
    """The log's lines for ``samples.jsonl``."""
    head = _head(entry, log)
    return b"".join(encode(head | _stored_cells(row)) for row in entry.samples)


def _head(entry: Entry, log: str) -> dict[str, Any]:
    return dict(zip(HEAD_FIELDS, (FORMAT, log, entry.step, entry.split, entry.time), strict=True))


def _stored_cells(row: Mapping[str, Any]) -> dict[str, Any]:
    cells = {f"{name}_2" if name in (*HEAD_FIELDS, _NONFINITE) else name: cell for name, cell in row.items()}
    broken = {name: str(cell) for name, cell in cells.items() if isinstance(cell, float) and not math.isfinite(cell)}
    return cells | {_NONFINITE: broken} if broken else cells


def _usual_spelling(key: Key) -> str:
    return key.unprefixed if key.split == "train" else f"{key.split}_{key.unprefixed}"


def _grouped(keys: Mapping[str, Key]) -> list[KeyGroup]:
    groups: dict[tuple[str, str, str], list[str | tuple[str, str]]] = defaultdict(list)
    for logged, key in keys.items():
        groups[key.split, key.column, key.value].append(
            key.name if logged == _usual_spelling(key) else (key.name, logged)
        )
    return [(*shared, tuple(names)) for shared, names in groups.items()]


def ungrouped(groups: tuple[KeyGroup, ...]) -> dict[str, Key]:
    keys = {}
    for split, column, value, names in groups:
        for name in names:
            key = Key(split, name if isinstance(name, str) else name[0], column, value)
            keys[_usual_spelling(key) if isinstance(name, str) else name[1]] = key
    return keys


def encode(line: Mapping[str, Any]) -> bytes:
    """One line of strict JSON."""
    try:
        data = msgspec.json.encode(line)
    except (ValueError, TypeError):  # another type than JSON's, or a lone surrogate, which has no UTF-8 form
        data = json.dumps(_strict(line), separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")
    for mark in "\x85\u2028\u2029":  # these would split the line for some readers
        data = data.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return data + b"\n"


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if hasattr(value, "tolist"):
        return _strict(value.tolist())
    return value if value is None or isinstance(value, str | int) else str(value)


def append(path: Path, data: bytes) -> None:
    """Add all of the lines or none of them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        end = size = file.seek(0, os.SEEK_END)
        # A kill can leave half a line, which must not swallow the next one.
        block = 1
        while end:
            start = file.seek(max(0, end - block))
            newline = file.read(end - start).rfind(b"\n")
            end, block = start + newline + 1, 2**16
            if newline >= 0:
                break
        if end < size:
            file.truncate(end)
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(end)
            raise


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"format": FORMAT, "ancestry": list(map(asdict, manifest.ancestry)), "config": manifest.config}
    with replacing(folder, folder / MANIFEST) as path:
        path.write_bytes(encode(fields))
