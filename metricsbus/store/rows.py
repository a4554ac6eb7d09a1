"""Examples as Arrow tables.

pandas and DuckDB read a folder as one table only if a column has one type in all of its files, and ranks cannot agree
on the types of a user's columns. So only the columns that we know are Parquet columns. The rest are JSON in a map.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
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
_PYTHON_TYPES = {"text": str, "float": float, "int": int, "bool": bool}
_JSON = json.JSONEncoder(ensure_ascii=False)
_MAP = pa.map_(pa.string(), pa.string())
_NOTES_KEY = b"metricsbus"

#: For each cell's name, the kinds of its values and where they are.
Notes = dict[str, set[str]]


@dataclass(frozen=True)
class Tables:
    examples: pa.Table
    #: Dataset text and its structure, by hash.
    texts: dict[str, tuple[str, str | None]]
    images: dict[str, bytes]


def to_tables(examples: Sequence[Example], ids: Sequence[str]) -> Tables:
    cells = [example.cells for example in examples]
    names = {name: _column_name(name) for name in dict.fromkeys(chain.from_iterable(cells))}
    builder = _Builder(examples, KNOWN | dict.fromkeys(_reward_columns(names.values()), "float"))
    for given, name in names.items():
        builder.add(given, name, [row[given] if given in row else None for row in cells])  # noqa: SIM401
    arrays = {"example_id": pa.array(ids, pa.string())}
    for name, kind in list(IDENTITY.items())[1:]:
        values = list(map(attrgetter(name), examples))
        arrays[name] = pa.array(_storable_texts(values) if kind == "text" else values, _TYPES[kind])
    for name, kind in builder.kinds.items():
        found = builder.columns.get(name)
        arrays[name] = pa.nulls(len(examples), _TYPES[kind]) if found is None else pa.array(found, _TYPES[kind])
    arrays |= {name: pa.array(values, _MAP) for name, values in builder.maps.items()}
    return Tables(pa.table(arrays, metadata=_metadata(builder.notes)), builder.texts, builder.images)


class _Builder:
    """Sorts cells into Parquet columns and maps, one name at a time."""

    def __init__(self, examples: Sequence[Example], kinds: Mapping[str, str]) -> None:
        self._examples, self.kinds = examples, kinds
        self.notes: Notes = defaultdict(set)
        self.texts: dict[str, tuple[str, str | None]] = {}
        self.images: dict[str, bytes] = {}
        self.columns: dict[str, list[Any]] = {}
        self.maps: dict[str, list[list[tuple[str, str]]]] = {
            name: [[] for _ in examples] for name in (OTHER, HASHES, STRUCTURES)
        }

    def add(self, given: str, name: str, values: list[Any]) -> None:
        """``given`` is the name as the examples spell it."""
        noted, wanted = self.notes[name], self.kinds.get(name)
        noted.update({one.roles[given] for one in self._examples if given in one.roles and given in one.cells})
        if Content in map(type, values):
            values = self._without_contents(given, name, values)
        if (types := set(map(type, values)) - {type(None)}) and not self._add_alike(name, values, types):
            for row, value in enumerate(values):
                if value is not None:
                    self._add_cell(name, row, *_typed(value, None if DATASET in noted else wanted))

    def _add_alike(self, name: str, values: list[Any], types: set[type]) -> bool:
        """The usual case: all the values have the type of their Parquet column."""
        kind = self.kinds.get(name)
        if kind is None or types != {_PYTHON_TYPES[kind]} or name in self.columns:
            return False
        if kind == "int" and max(map(abs, filter(None, values)), default=0) >= 2**63:
            return False
        self.columns[name] = _storable_texts(values) if kind == "text" else values
        self.notes[name].update((kind, IN_COLUMN))
        return True

    def _add_cell(self, name: str, row: int, kind: str, value: Any) -> None:
        if kind == self.kinds.get(name):
            if name not in self.columns:
                self.columns[name] = [None] * len(self._examples)
            self.columns[name][row] = value
            self.notes[name].update((kind, IN_COLUMN))
        else:
            self.maps[OTHER][row].append((name, _JSON.encode(value)))
            self.notes[name].update((kind, IN_OTHER))

    def _without_contents(self, given: str, name: str, values: list[Any]) -> list[Any]:
        """Each Content as its text, or as None if it comes from the dataset and so is stored apart, by its hash."""
        noted, keys = self.notes[name], list(map(id, values))
        contents = {key: value for key, value in zip(keys, values, strict=True) if type(value) is Content}
        noted.update([CONTENT], [part for part in PARTS if any(map(attrgetter(part), contents.values()))])
        for images in filter(None, map(attrgetter("images"), contents.values())):
            self.images.update(images)
        packed, digests = {key: pack(content) for key, content in contents.items()}, dict[int, str]()
        plain = values[:]
        for row, key in enumerate(keys):
            if key not in packed:
                continue
            text, structure = packed[key]
            if given in self._examples[row].from_dataset:
                if key not in digests:
                    digests[key] = hashlib.blake2b(f"{structure}\n{text}".encode(), digest_size=12).hexdigest()
                    self.texts[digests[key]] = text, structure
                self.maps[HASHES][row] += [(name, digests[key])]
                plain[row] = None
            else:
                plain[row] = text
                if structure is not None:
                    self.maps[STRUCTURES][row] += [(name, structure)]
        if digests:
            noted.update(("text", IN_TEXTS))
        return plain


def _storable_texts(values: list[Any]) -> list[Any]:
    if storable(whole := "".join([value for value in values if type(value) is str])) is whole:
        return values
    return [storable(value) if type(value) is str else value for value in values]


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
