"""The names of the store's Parquet files.

A rank numbers the batches that it adds. A file holds a range of one rank's batches, and its name says which.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"([0-9a-f]+)-(\d+)-(\d+)-(\d+)\.parquet")


class Part(NamedTuple):
    attempt: str
    rank: int
    #: The first batch, and the one after the last.
    start: int
    stop: int
    directory: Path

    @property
    def path(self) -> Path:
        return self.directory / f"{batch_id(self.attempt, self.rank, self.start)}-{self.stop:09}.parquet"

    def between(self, start: int, stop: int, directory: Path) -> "Part":
        return Part(self.attempt, self.rank, start, stop, directory)


def batch_id(attempt: str, rank: int, batch: int) -> str:
    """How the ids of a batch's examples start. They sort in the order in which the rank added them."""
    return f"{attempt}-{rank:04}-{batch:09}"


def example_ids(attempt: str, rank: int, batch: int, rows: int) -> list[str]:
    start, width = batch_id(attempt, rank, batch), len(str(rows - 1))
    return [f"{start}-{row:0{width}}" for row in range(rows)]


def part_at(path: Path) -> Part | None:
    """None if no part has such a name."""
    return _part(match, path.parent) if (match := _NAME.fullmatch(path.name)) else None


def _part(match: re.Match[str], directory: Path) -> Part:
    return Part(match[1], int(match[2]), int(match[3]), int(match[4]), directory)


def list_parts(directory: Path) -> list[Part]:
    """In order, with a merged file before the files that it was made from."""
    try:
        names = set(os.listdir(directory))
        # A long listing is not atomic, and could miss both a merged file and the files that it replaces.
        for _ in range(3):
            before, names = names, set(os.listdir(directory))
            if before <= names:
                break
    except (FileNotFoundError, NotADirectoryError):
        return []
    parts = [_part(match, directory) for match in map(_NAME.fullmatch, names) if match]
    return sorted(parts, key=lambda part: (part.attempt, part.rank, part.start, -part.stop))


def without_merged(parts: Iterable[Part]) -> list[Part]:
    """Leave out the files that a merge has replaced but not yet removed."""
    kept: list[Part] = []
    for part in parts:
        if not (kept and kept[-1][:2] == part[:2] and part.stop <= kept[-1].stop):
            kept.append(part)
    return kept
