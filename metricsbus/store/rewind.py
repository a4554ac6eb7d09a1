"""Makes a folder hold exactly an attempt's ancestry.

What does not belong goes to ``superseded/<n>/``, and what belongs is fetched from wherever it was put. Each step leaves
every line and row in some file, so after a kill halfway the next attempt can do the same again.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from metricsbus.store import folder as names
from metricsbus.store import lines
from metricsbus.store.attempt import Attempt
from metricsbus.store.file_list import FileList
from metricsbus.store.folder import Link, Manifest, read_manifest, replacing
from metricsbus.store.journal import first_batch_cut
from metricsbus.store.parts import Part, list_parts, without_merged


class _LogLines(NamedTuple):
    """Neighbouring lines of one log."""

    path: Path
    start: int
    stop: int
    #: None for damaged lines.
    log: str | None
    #: Where they go in the run, or None if they are no part of it.
    order: tuple[int, float] | None


def current_manifest(folder: Path) -> Manifest:
    """What the folder holds. Where there is no ``run.json``, as in format 1, its lines tell."""
    if (manifest := read_manifest(folder)) is not None:
        return manifest
    logs = (span.log for span in _spans(folder / names.METRICS, ()) if span.log is not None)
    return Manifest(tuple(map(Link, dict.fromkeys(map(lines.attempt_of, logs)))), {})


def claim(attempt: Attempt) -> bool:
    """True for the first of the ranks that share a folder. That one rewinds it."""
    path = attempt.folder / names.JOURNALS / f"{attempt.id}.begun"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    for unfinished in (attempt.folder / names.UNFINISHED).glob("*"):
        # A kill left it. A newer file is one that another rank is writing.
        with suppress(FileNotFoundError):
            if unfinished.stat().st_mtime < path.stat().st_mtime:
                unfinished.unlink()
    return True


def rewind(attempt: Attempt) -> None:
    """Raises OSError if the disk refuses, or ValueError for a damaged file of examples."""
    rewinder = _Rewinder(attempt)
    lines.write_manifest(attempt.folder, attempt.manifest)
    if attempt.manifest.ancestry[-1].trained:
        rewinder.rewind_lines(names.METRICS)
        rewinder.rewind_lines(names.SAMPLES)
        for directory in (names.JOURNALS, names.UNUSED, names.TEXTS, names.IMAGES):
            rewinder.rewind_whole_files(directory)
        rewinder.rewind_examples()


class _Rewinder:
    def __init__(self, attempt: Attempt) -> None:
        self._folder, self._ancestry = attempt.folder, attempt.manifest.ancestry
        self._attempts = {link.attempt for link in self._ancestry}
        self._before = current_manifest(self._folder)
        # Other ranks may be writing this attempt's files already.
        self._earlier = self._attempts - {attempt.id}
        records = [attempt.root, *attempt.root.glob(f"{names.CONCURRENT}/*")] if self._earlier else []
        folders = [folder for record in records for folder in (record, *record.glob(f"{names.SUPERSEDED}/*"))]
        #: The other folders that may hold a part of the ancestry. Without a manifest, format 1 set a folder aside, and
        #: nothing tells which of its runs the lines belong to.
        self._sources = [folder for folder in folders if folder != self._folder and (folder / names.MANIFEST).exists()]

    @cached_property
    def _aside(self) -> Path:
        aside = next(folder for folder in names.numbered(self._folder / names.SUPERSEDED) if not folder.exists())
        lines.write_manifest(aside, self._before)
        return aside

    def _set_aside(self, path: Path) -> None:
        target = self._aside / path.relative_to(self._folder)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)

    def _fetch(self, path: Path) -> None:
        target = self._folder / path.parent.name / path.name
        if path.is_relative_to(self._folder / names.SUPERSEDED):
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        else:  # it belongs to a run in another folder too
            with replacing(self._folder, target) as copy:
                shutil.copyfile(path, copy)

    def rewind_lines(self, name: str) -> None:
        path = self._folder / name
        spans = list(_spans(path, self._ancestry))
        kept, cut = [span for span in spans if span.order], [span for span in spans if not span.order]
        fetched: list[_LogLines] = []
        for source in self._sources:
            have = {span.log for span in (*kept, *fetched)}
            fetched += [span for span in _spans(source / name, self._ancestry) if span.order and span.log not in have]
        if not fetched and all(span.log is None for span in cut) and (kept or not cut):
            return
        if kept and not fetched and all(span.log is None or span.start >= kept[-1].stop for span in cut):
            # The usual resume cuts only the end of a file that may hold gigabytes.
            self._write(self._aside / name, [span for span in cut if span.start >= kept[-1].stop])
            os.truncate(path, kept[-1].stop)
            return
        if not kept and cut:
            self._set_aside(path)
        elif cut:
            self._write(self._aside / name, cut)
        if fetched:
            self._write(path, sorted(kept + fetched, key=lambda span: span.order or ()))
        elif kept:
            self._write(path, kept)

    def _write(self, target: Path, spans: Iterable[_LogLines]) -> None:
        with replacing(self._folder, target) as unfinished, unfinished.open("wb") as file:
            for path, group in groupby(spans, lambda span: span.path):
                with path.open("rb") as source:
                    for span in group:
                        source.seek(span.start)
                        file.write(source.read(span.stop - span.start))
            file.flush()
            os.fsync(file.fileno())

    def rewind_whole_files(self, directory: str) -> None:
        """For the files that a checkpoint does not cut: all of an attempt's belong to the run, or none."""
        for path in list((self._folder / directory).glob("*")):
            if _attempt_of(path) not in self._attempts:
                self._set_aside(path)
        for source in self._sources:
            for path in list((source / directory).glob("*")):
                if _attempt_of(path) in self._earlier and not (self._folder / directory / path.name).exists():
                    self._fetch(path)
        self._remove_merged(directory)

    def _remove_merged(self, directory: str) -> None:
        """Finish the merges that a kill interrupted."""
        parts = list_parts(self._folder / directory)
        for part in set(parts) - set(without_merged(parts)):
            if part.attempt != self._ancestry[-1].attempt:
                part.path.unlink()

    def rewind_examples(self) -> None:
        self._remove_merged(names.EXAMPLES)
        here = list_parts(self._folder / names.EXAMPLES)
        # The last go first, here and below, so that what stays never has a hole.
        for part in reversed(here):
            if part.attempt not in self._attempts:
                self._set_aside(part.path)
        elsewhere = _by_rank(part for source in self._sources for part in list_parts(source / names.EXAMPLES))
        in_folder, links = _by_rank(here), {link.attempt: link for link in self._ancestry[:-1]}
        for attempt, rank in sorted(in_folder.keys() | elsewhere.keys()):
            if attempt in links:
                self._rewind_rank(links[attempt], rank, in_folder[attempt, rank], elsewhere[attempt, rank])

    def _rewind_rank(self, link: Link, rank: int, here: list[Part], elsewhere: list[Part]) -> None:
        from metricsbus.store.parquet import copy_batches

        cut = first_batch_cut(self._folder, link, rank, sorted(here + elsewhere))
        while here and cut is not None and here[-1].stop > cut:
            part = here.pop()
            self._set_aside(part.path)
            elsewhere.append(part.between(part.start, part.stop, self._aside / names.EXAMPLES))
        reached = here[-1].stop if here else 0
        for part in sorted(elsewhere, key=lambda part: (part.start, -part.stop)):
            start, stop = max(part.start, reached), part.stop if cut is None else min(part.stop, cut)
            if (start, stop) == (part.start, part.stop):
                self._fetch(part.path)
            elif start < stop:
                copy_batches(self._folder, part, copy := part.between(start, stop, self._folder / names.EXAMPLES))
                files = FileList(self._folder, link.attempt, rank)
                files.add(copy)
                files.save()
            reached = max(reached, stop)


def _by_rank(parts: Iterable[Part]) -> dict[tuple[str, int], list[Part]]:
    grouped = defaultdict(list)
    for part in parts:
        grouped[part.attempt, part.rank].append(part)
    return grouped


def _attempt_of(path: Path) -> str:
    return path.stem.partition("-")[0]


def _spans(path: Path, ancestry: Sequence[Link]) -> Iterator[_LogLines]:
    if not path.is_file():
        return
    links = {link.attempt: (index, link) for index, link in enumerate(ancestry)}

    def identify(raw: bytes) -> tuple[str | None, tuple[int, float] | None]:
        if not raw.endswith(b"\n"):
            return None, None
        if (log := lines.log_id_in(raw)) is None:
            if (head := lines.parse(raw, lines.Head)) is None:
                return None, None
            log = lines.format_1_log_id(head)
        if lines.attempt_of(log) not in links:
            return log, None
        index, link = links[lines.attempt_of(log)]
        position = float(log.partition("-")[2])
        return log, (index, position) if _is_before_checkpoint(link, position, raw) else None

    with path.open("rb") as file:
        start = 0
        for (log, order), group in groupby(file, identify):
            stop = start + sum(map(len, group))
            yield _LogLines(path, start, stop, log, order)
            start = stop


def _is_before_checkpoint(link: Link, position: float, raw: bytes) -> bool:
    if link.logs is not None:
        return position < link.logs
    if link.step is None:
        return True
    head = lines.parse(raw, lines.Head)
    return head is not None and head.step <= link.step and (link.time is None or head.time <= link.time)
