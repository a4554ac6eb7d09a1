"""The Parquet files that make up a run now, less those that are damaged."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from metricsbus.store import file_list, journal
from metricsbus.store.folder import EXAMPLES, FORMAT, TEXTS, UNUSED, Link
from metricsbus.store.parts import Part, batch_id, list_parts, without_merged
from metricsbus.store.rows import IN_TEXTS, Notes

#: Up to this size, all of a run's files are checked when it is opened. Past it, only once a query has failed.
CHECKED_BYTES = 10**9
_TRIES = 20
_TEXTS = (("hash", "text", "structure"), b"{}")

#: For each attempt and rank, the batch after its last.
Ends = Mapping[tuple[str, int], int]


class File(NamedTuple):
    part: Part
    path: str
    size: int
    #: The same for files that have the same columns.
    schema: tuple[str, ...]
    notes: bytes


@dataclass(frozen=True)
class Files:
    examples: list[File]
    texts: list[File]
    #: Ranges of example ids in those files that are no part of the run.
    excluded: list[tuple[str, str]]
    ends: Ends
    #: A sentence for each file that is left out.
    gaps: list[str]
    notes: Notes

    @property
    def oldest_format(self) -> int:
        return min(
            (json.loads(notes).get("format", 0) for notes in {file.notes for file in self.examples}), default=FORMAT
        )


def list_files(folder: Path, ancestry: Sequence[Link] | None, ends: Ends | None = None, verify: bool = False) -> Files:
    """With the ``ends`` of an earlier listing, the same rows again, in whichever files they are by now."""
    for _ in range(_TRIES):
        try:
            return _list_files(folder, ancestry, ends, verify)
        except FileNotFoundError:  # merged since the folder was listed
            continue
    raise OSError(f"the files in {folder} keep changing while they are opened; try again.")


def _list_files(folder: Path, ancestry: Sequence[Link] | None, ends: Ends | None, verify: bool) -> Files:
    examples, excluded = _surviving(folder, ancestry)
    if ends is None:
        ends = {(part.attempt, part.rank): part.stop for part in sorted(examples, key=lambda part: part.stop)}
    examples = [part for part in examples if part.start < ends.get((part.attempt, part.rank), 0)]
    for part in examples:
        if (end := ends[part.attempt, part.rank]) < part.stop:
            excluded.append((batch_id(part.attempt, part.rank, end), batch_id(part.attempt, part.rank, part.stop)))
    # Listed second: a writer stores a text before the examples that use it.
    texts = without_merged(list_parts(folder / TEXTS))

    paths = {part: str(part.path) for part in (*examples, *texts)}
    states = {part: os.stat(path) for part, path in paths.items()}
    is_small = sum(state.st_size for state in states.values()) <= CHECKED_BYTES
    checksums = file_list.checksums(folder, ancestry or ()) if is_small or verify else {}
    opened, gaps = {}, []
    for part, path in paths.items():
        size, modified = states[part].st_size, states[part].st_mtime_ns
        checksum = checksums.get(f"{part.directory.name}/{os.path.basename(path)}")
        if footer := _footer(path, size, modified, checksum, part.directory.name == TEXTS, verify):
            opened[part] = File(part, path, size, *footer)
        else:
            lost = "its examples are left out" if part.directory.name != TEXTS else "its dataset text is missing"
            gaps.append(f"{path} is damaged, so {lost}.")

    readable = [opened[part] for part in examples if part in opened]
    notes = _notes_of(readable)
    if not texts and any(IN_TEXTS in noted for noted in notes.values()):
        gaps.append(f"{folder / TEXTS} is missing or empty, so prompts and other dataset text are missing.")
    return Files(readable, [opened[part] for part in texts if part in opened], excluded, ends, gaps, notes)


@lru_cache(2**15)
def _footer(
    path: str, size: int, modified: int, checksum: int | None, is_texts: bool, verify: bool
) -> tuple[tuple[str, ...], bytes] | None:
    """A file's columns and notes, or None if it is damaged. ``size`` and ``modified`` keep the cache fresh."""
    if checksum is not None and file_list.checksum(Path(path)) != checksum:
        return None
    if checksum is not None and is_texts:  # they all have the same columns
        return _TEXTS
    with open(path, "rb") as file:
        try:
            parquet = pq.ParquetFile(file, pre_buffer=False)
            for group in range(parquet.num_row_groups) if verify and checksum is None else ():
                parquet.read_row_group(group, use_threads=False).validate(full=True)
            notes = (parquet.metadata.metadata or {}).get(b"metricsbus", b"{}")
            json.loads(notes)
            return tuple(parquet.schema.names), notes
        except (pa.ArrowException, OSError, ValueError):
            return None


def _notes_of(files: Iterable[File]) -> Notes:
    notes: Notes = {}
    for stored in dict.fromkeys(file.notes for file in files):
        for name, noted in json.loads(stored).get("cells", {}).items():
            notes.setdefault(name, set()).update(noted)
    return notes


def _surviving(folder: Path, ancestry: Sequence[Link] | None) -> tuple[list[Part], list[tuple[str, str]]]:
    """The run's files of examples, and the ranges of ids in them that a resume has cut.

    A resume sets such rows aside, but not on a node that took no part in it. The completions that its checkpoint found
    unused belong to the run, since its logs count them.
    """
    parts = without_merged(list_parts(folder / EXAMPLES))
    if ancestry is None:
        return parts, []
    by_rank: dict[str, dict[int, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        by_rank[part.attempt][part.rank].append(part)
    unused = {(part.attempt, part.rank, part.start): part for part in list_parts(folder / UNUSED)}
    kept, excluded = [], []
    for link in ancestry:
        for rank, own in by_rank[link.attempt].items():
            if (cut := journal.first_batch_cut(folder, link, rank, own)) is None:
                kept += own
                continue
            kept += [part for part in own if part.start < cut]
            if waiting := unused.get((link.attempt, rank, cut)):
                kept.append(waiting)
            if any(part.start < cut < part.stop for part in own):
                first = waiting.stop if waiting else cut
                excluded.append((batch_id(link.attempt, rank, first), batch_id(link.attempt, rank, own[-1].stop)))
    return kept, excluded
