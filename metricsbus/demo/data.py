"""Reads a user's data file, as people and spreadsheets save them."""

import codecs
import csv
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, Value, load_from_disk

NEEDED = {"dpo": ("prompt", "chosen", "rejected"), "grpo": ("prompt", "answer")}
_KINDS = ".jsonl, .json, .csv, .tsv or .parquet file, or a folder from Dataset.save_to_disk"


def read(path: Path, method: str) -> list[dict[str, Any]]:
    """The rows, with the method's columns and ``source`` if there is one."""
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}.")
    try:
        rows = _rows(path, NEEDED[method])
    except Exception as error:
        raise ValueError(f"cannot read {path}: {str(error.__cause__ or error).strip().rstrip('.')}.") from None
    rows = [{_name(key): value for key, value in row.items()} for row in rows]
    rows = [row for row in rows if not all(map(_empty, row.values()))]
    if len(rows) < 2:
        raise ValueError(f"{path} has {len(rows)} rows; the demo needs one to train on and one to evaluate.")
    found = dict.fromkeys(key for row in rows for key in row)
    needed = list(NEEDED[method])
    if method == "dpo" and "prompt" not in found and isinstance(rows[0].get("chosen"), list):
        needed.remove("prompt")  # whole conversations, whose common start TRL finds
    if missing := [name for name in needed if name not in found]:
        raise ValueError(f"{path} has no column {', '.join(map(repr, missing))}; its columns are {', '.join(found)}.")
    cleaned = [
        {name: _cell(row.get(name), f"{path}, row {number}: {name!r}") for name in needed}
        | ({"source": None if _empty(row.get("source")) else str(row["source"]).strip()} if "source" in found else {})
        for number, row in enumerate(rows, 1)
    ]
    chat = isinstance(cleaned[0][needed[0]], list)
    for number, row in enumerate(cleaned, 1):
        for name in needed:
            if isinstance(row[name], list) != (chat and name != "answer"):
                wanted = "text" if isinstance(row[name], list) else "a chat"
                raise ValueError(f"{path}, row {number}: {name!r} must be {wanted}, given row 1's {needed[0]!r}.")
    return cleaned


def _rows(path: Path, needed: tuple[str, ...]) -> list[dict[str, Any]]:
    if path.is_dir():
        saved = load_from_disk(str(path))
        return (saved["train"] if isinstance(saved, dict) else saved).to_list()
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json(_decoded(path.read_bytes()))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "data")  # `datasets` would take [ and * in a name for a pattern
        if suffix == ".parquet":
            copy.symlink_to(path.resolve())
            return Dataset.from_parquet(str(copy), cache_dir=folder).to_list()
        if suffix not in (".csv", ".tsv", ".txt"):
            raise ValueError(f"expected a {_KINDS}")
        separator, spaced, header, body = _table(_decoded(path.read_bytes()), needed)
        if not body.strip():
            return []
        copy.write_text(body, encoding="utf-8", newline="")
        # Everything is text: "007" is not 7, and "NA" is not missing.
        names = [str(number) for number in range(len(header))]
        options = {"sep": separator, "names": names, "header": None, "na_filter": False, "index_col": False}
        options["skipinitialspace"] = spaced
        features = Features(dict.fromkeys(names, Value("string")))
        table = Dataset.from_csv(str(copy), features=features, cache_dir=folder, **options)
        return [
            {name: cell for name, cell in zip(header, row.values(), strict=True) if name} for row in table.to_list()
        ]


def _decoded(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not {encoding.upper()}; save it as UTF-8") from None


def _json(text: str) -> list[dict[str, Any]]:
    """One record a line, or a list of them. Arrow's own reader would turn text that looks like a date into one."""
    decoder, rows, place = json.JSONDecoder(parse_float=str), [], 0
    while True:
        while place < len(text) and text[place].isspace():
            place += 1
        if place == len(text):
            break
        value, place = decoder.raw_decode(text, place)
        rows += value if isinstance(value, list) else [value]
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError("each record must be a JSON object")
    return rows


def _table(text: str, needed: tuple[str, ...]) -> tuple[str, bool, list[str], str]:
    """The separator, whether a space follows it, the header, and the rest. The header has most of our columns."""
    lines = text.split("\n")
    readings = [
        (
            separator,
            number,
            [_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])],
        )
        for number, line in enumerate(lines[:20])
        for separator in ",;\t|"
    ]
    separator, number, header = max(readings, key=lambda reading: len(set(needed) & set(reading[2])))
    if repeated := [name for name in needed if header.count(name) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]!r}")
    body = "\n".join(lines[number + 1 :])
    spaced = f"{separator} " in lines[number]  # otherwise a leading space is part of the text
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=spaced)
    for cells in reader:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"line {number + 1 + reader.line_num} has more cells than the header; quote its text")
    return separator, spaced, header, body


def _name(column: str) -> str:
    return column.strip().lower()


def _empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _cell(value: Any, where: str) -> Any:
    if _empty(value):
        raise ValueError(f"{where} is empty.")
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in value):
        return value
    raise ValueError(f"{where} is neither text nor a list of messages with a role and content.")
