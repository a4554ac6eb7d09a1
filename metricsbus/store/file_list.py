"""Each rank's list of the Parquet files that it has written, from which a reader tells one missing or damaged."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from metricsbus.store.folder import EXAMPLES, FORMAT, IMAGES, JOURNALS, TEXTS, Link, Versioned, replacing
from metricsbus.store.lines import parse
from metricsbus.store.parts import Part, list_parts, part_at

#: A sentence names at most this many files.
_NAMED = 3


class _Stored(Versioned):
    #: The CRC-32 of each file's bytes, by its path in the record, such as ``texts/<name>.parquet``.
    files: dict[str, int]


class FileList:
    """No method raises: without its list, a reader only knows less."""

    def __init__(self, folder: Path, attempt: str, rank: int) -> None:
        self._folder, self._path = folder, folder / JOURNALS / f"{attempt}-{rank}-files.json"
        self._files = _read(self._path)
        self._is_saved = True

    def add(self, part: Part, replaces: Iterable[Part] = ()) -> None:
        self._is_saved = False
        for source in replaces:
            self._files.pop(_name(source), None)
        with suppress(OSError):
            self._files[_name(part)] = checksum(part.path)

    def save(self) -> None:
        if not self._is_saved:
            with suppress(OSError):
                with replacing(self._folder, self._path) as path:
                    path.write_bytes(msgspec.json.encode(_Stored(FORMAT, self._files)))
                self._is_saved = True


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def checksums(folder: Path, ancestry: Sequence[Link]) -> dict[str, int]:
    """By path in the record. It may name files that have since been merged or cut, and it is empty before format 3."""
    attempts = {link.attempt for link in ancestry}
    lists = (path for path in (folder / JOURNALS).glob("*-files.json") if path.name.partition("-")[0] in attempts)
    return {name: crc for path in lists for name, crc in _read(path).items()}


def missing_files(folder: Path, ancestry: Sequence[Link], cuts: Mapping[tuple[str, int], int]) -> Iterator[str]:
    """A sentence for each directory that lacks files. ``cuts`` has the first batch that a resume cut from each rank."""
    # The lists are read first: a file that a live run merges meanwhile is then covered by the one that replaces it.
    listed = [part for name in checksums(folder, ancestry) if (part := part_at(folder / name)) is not None]
    resumed = {link.attempt for link in ancestry if link.trained and link.step is not None}
    lacks = {EXAMPLES: "examples", TEXTS: "prompts and other dataset text", IMAGES: "pictures"}
    for directory, what in lacks.items():
        present: dict[tuple[str, int], list[Part]] = defaultdict(list)
        for part in list_parts(folder / directory) if listed else ():
            present[part.attempt, part.rank].append(part)
        missing = []
        for part in sorted(part for part in listed if part.directory.name == directory):
            rank, stop = (part.attempt, part.rank), part.stop
            if directory == EXAMPLES and part.attempt in resumed:
                stop = min(stop, cuts.get(rank, 0))
            if not _covers(present[rank], part.start, stop):
                missing.append(_name(part))
        if missing:
            more = f" and {len(missing) - _NAMED:,} more" if len(missing) > _NAMED else ""
            yield f"Some {what} are missing, since {folder} lacks {', '.join(missing[:_NAMED])}{more}."


def _covers(parts: Iterable[Part], start: int, stop: int) -> bool:
    for part in parts:
        if part.start <= start:
            start = max(start, part.stop)
    return start >= stop


def _name(part: Part) -> str:
    return f"{part.directory.name}/{part.path.name}"


def _read(path: Path) -> dict[str, int]:
    try:
        stored = parse(path.read_bytes(), _Stored)
    except OSError:
        return {}
    return stored.files if stored else {}
