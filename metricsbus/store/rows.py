"""Examples as Arrow tables.

pandas and DuckDB read a folder as one table only if a column has one type in all of its files, and ranks cannot agree
on the types of a user's columns. So only the columns that we know are Parquet columns. The rest are JSON in a map.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from metricsbus.common.entry import Example
from metricsbus.store.folder import FORMAT
from metricsbus.store.structure import pack, storable
from metricsbus.text.content import Content

#: The columns that say which example a row is.
IDENTITY = {
    "example_id": "text",
    "step": "int",
    "split": "text",
    "evaluation": "text",
    "prompt_id": "text",
    "dataset_row": "int",
}
#: The cells that have a Parquet column of their own, with its kind. Each reward function has one too.
KNOWN = {
    **dict.fromkeys(("prompt", "completion", "chosen", "rejected", "finish_reason", "slice"), "text"),
    **dict.fromkeys(("reward", "advantage", "chosen_reward", "rejected_reward", "margin", "loss"), "float"),
    **dict.fromkeys(("kl", "entropy"), "float"),
    **dict.fromkeys(("group", "length", "chosen_length", "rejected_length"), "int"),
    **dict.fromkeys(("turns", "tool_calls", "tool_errors"), "int"),
    **dict.fromkeys(("correct", "label", "truncated", "same_tokens"), "bool"),
}
#: Maps from a cell's name to: its value as JSON; the hash of its dataset text; the structure of its generated text.
OTHER, HASHES, STRUCTURES = "other_columns", "text_hashes", "structures"
#: What a file's notes say of a cell besides its kinds: that it has a column, or is in ``OTHER`` or in ``HASHES``.
IN_COLUMN, IN_OTHER, IN_TEXTS = "column", "other", "texts"
#: What the notes say of a cell that is not ours: whose it is.
DATASET, USER = "dataset", "user"
#: The kind of a Content cell, and that of an integer beyond 64 bits.
CONTENT, HUGE = "content", "huge"
#: What a Content cell may have besides its text.
PARTS = ("messages", "environment", "images")

_TYPES = {"text": pa.string(), "float": pa.float64(), "int": pa.int64(), "bool": pa.bool_()}
_MAP = pa.map_(pa.string(), pa.string())
_NOTES_KEY = b"metricsbus"

#: For each cell's name, the kinds of its values and the places where they are.
Notes = dict[str, set[str]]


@dataclass(frozen=True)
class Tables:
    examples: pa.Table
    #: Dataset text and its structure, by hash.
    texts: dict[str, tuple[str, str | None]]
    images: dict[str, bytes]


def to_tables(examples: Sequence[Example], ids: Sequence[str]) -> Tables:
    notes: Notes = defaultdict(set)
    texts: dict[str, tuple[str, str | None]] = {}
    images: dict[str, bytes] = {}
    names = {name: _column_name(name) for name in dict.fromkeys(name for one in examples for name in one.cells)}
    kinds = KNOWN | dict.fromkeys(_reward_columns(names.values()), "float")
    columns: dict[str, list[Any]] = {name: [None] * len(examples) for name in kinds}
    maps: dict[str, list[list[tuple[str, str]]]] = {
        name: [[] for _ in examples] for name in (OTHER, HASHES, STRUCTURES)
    }
    for row, example in enumerate(examples):
        for given, value in example.cells.items():
            name = names[given]
            noted = notes[name]
            if role := example.roles.get(given):
                noted.add(role)
            if value is None:
                continue
            if isinstance(value, Content):
                noted.add(CONTENT)
                noted.update(part for part in PARTS if getattr(value, part))
                images.update(value.images)
                value, structure = pack(value)
                if given in example.from_dataset:
                    digest = hashlib.blake2b(f"{structure}\n{value}".encode(), digest_size=12).hexdigest()
                    texts[digest] = value, structure
                    maps[HASHES][row].append((name, digest))
                    noted.update(("text", IN_TEXTS))
                    continue
                if structure is not None:
                    maps[STRUCTURES][row].append((name, structure))
            kind, value = _typed(value, None if role == DATASET else kinds.get(name))
            noted.add(kind)
            if kind == kinds.get(name):
                columns[name][row] = value
                noted.add(IN_COLUMN)
            else:
                maps[OTHER][row].append((name, json.dumps(value, ensure_ascii=False)))
                noted.add(IN_OTHER)
    arrays = {"example_id": pa.array(ids, pa.string())}
    for name, kind in list(IDENTITY.items())[1:]:
        values = (getattr(example, name) for example in examples)
        arrays[name] = pa.array([storable(one) if isinstance(one, str) else one for one in values], _TYPES[kind])
    arrays |= {name: pa.array(values, _TYPES[kinds[name]]) for name, values in columns.items()}
    arrays |= {name: pa.array(values, _MAP) for name, values in maps.items()}
    return Tables(pa.table(arrays, metadata=_metadata(notes)), texts, images)


def _column_name(name: str) -> str:
    return storable(name).replace("\0", "\\x00")


def _reward_columns(names: Iterable[str]) -> list[str]:
    """DuckDB takes names that differ only in case for one column, so a name with capitals gets none."""
    return [name for name in names if name.startswith("rewards/") and name == name.lower()]


def _typed(value: Any, wanted: str | None) -> tuple[str, Any]:
    if isinstance(value, float):
        return "float", value
    if isinstance(value, bool):
        return "bool", value
    if not isinstance(value, int):
        return "text", storable(str(value))
    if not -(2**63) <= value < 2**63:
        return HUGE, value
    return ("float", float(value)) if wanted == "float" else ("int", value)


def _metadata(notes: Mapping[str, set[str]]) -> dict[bytes, str]:
    return {_NOTES_KEY: json.dumps({"format": FORMAT, "cells": {name: sorted(notes[name]) for name in notes}})}


def notes_of(schemas: Iterable[pa.Schema]) -> Notes:
    notes: Notes = {}
    for stored in dict.fromkeys((schema.metadata or {}).get(_NOTES_KEY, b"{}") for schema in schemas):
        for name, noted in json.loads(stored).get("cells", {}).items():
            notes.setdefault(name, set()).update(noted)
    return notes


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """All of the columns, and all of the notes."""
    return pa.unify_schemas(schemas).with_metadata(_metadata(notes_of(schemas)))


def texts_table(texts: Mapping[str, tuple[str, str | None]]) -> pa.Table:
    columns = [list(texts), [text for text, _ in texts.values()], [structure for _, structure in texts.values()]]
    return pa.table(columns, schema=pa.schema(dict.fromkeys(("hash", "text", "structure"), pa.string())))


def images_table(images: Mapping[str, bytes]) -> pa.Table:
    return pa.table([list(images), list(images.values())], schema=pa.schema({"hash": pa.string(), "jpeg": pa.binary()}))
