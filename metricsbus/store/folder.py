"""A run's folder: what its files are called, and ``run.json``, which says which attempts make up the run."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

FORMAT = 3
FOLDER = "metricsbus"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
MANIFEST = "run.json"
FORWARDING = "forwarding.json"
EXAMPLES = "examples"
UNUSED = "unused"
TEXTS = "texts"
IMAGES = "images"
JOURNALS = "journals"
WINDOWS = "windows"
SUPERSEDED = "superseded"
CONCURRENT = "concurrent"
UNFINISHED = "unfinished"

#: Stands for the attempt behind lines of format 1, which name none.
FORMAT_1 = "format1"


class Versioned(msgspec.Struct, omit_defaults=True):
    """What each of our JSON objects has, in every format."""

    format: int


@dataclass(frozen=True)
class Link:
    """One attempt in a run's ancestry, and how much of it belongs to the run."""

    attempt: str
    trained: bool = True
    #: The step of the checkpoint that the run went on from. None if the whole attempt belongs to the run.
    step: int | None = None
    #: The number of logs that the attempt had written by that checkpoint, if the checkpoint says.
    logs: int | None = None
    #: When that checkpoint was saved, if it has format 1.
    time: float | None = None


@dataclass(frozen=True)
class Manifest:
    #: Oldest first.
    ancestry: tuple[Link, ...]
    config: dict[str, Any]
    format: int = FORMAT


def new_attempt_id() -> str:
    """Ids sort by the time at which they were made."""
    return f"{time.time_ns() // 10**6:011x}{secrets.token_hex(3)}"


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, newer than {FORMAT}: upgrade metricsbus.")


def read_manifest(folder: Path) -> Manifest | None:
    """None if it is missing, as in format 1, or damaged."""
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        version = msgspec.convert(fields, Versioned).format
        # A newer format may have other fields.
        return msgspec.convert(fields, Manifest) if version <= FORMAT else Manifest((), {}, version)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


@contextmanager
def replacing(folder: Path, target: Path) -> Iterator[Path]:
    """A path to write to. It becomes ``target`` only once it is whole, so that readers never see half a file."""
    unfinished = folder / UNFINISHED / secrets.token_hex(8)
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield unfinished
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def window_path(folder: Path, attempt: str) -> Path:
    return folder / WINDOWS / f"{attempt}.jsonl"


def numbered(parent: Path) -> Iterator[Path]:
    return (parent / str(number) for number in itertools.count(1))
