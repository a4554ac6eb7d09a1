"""Each rank's journal of an attempt: where its checkpoints fell among its batches, and what it could not keep."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from metricsbus.common.notices import Notices
from metricsbus.store.file_list import missing_files
from metricsbus.store.folder import JOURNALS, Link, Versioned
from metricsbus.store.lines import append, read_lines
from metricsbus.store.parts import Part


class Event(Versioned):
    #: The batch that it is about. A checkpoint takes a number too, between those of the batches around it.
    batch: int = 0
    #: In a journal's first event: how many ranks write.
    ranks: int | None = None
    #: The step of a checkpoint.
    checkpoint: int | None = None
    #: How many of ``what`` were lost, and why.
    lost: int = 0
    what: str = "examples"
    why: str = ""
    #: The step from which examples have no text.
    text_stopped: int | None = None
    #: The steps from which sampled tables have no token views, and no text.
    token_views_stopped: int | None = None
    table_text_stopped: int | None = None


def journal_path(folder: Path, attempt: str, rank: int | None) -> Path:
    """With no rank, the journal of the main process's logs. Its batches are logs."""
    return folder / JOURNALS / f"{attempt}-{'logs' if rank is None else rank}.jsonl"


class Journal:
    """Events that the disk refuses are held until a later flush. Any thread may add and flush."""

    def __init__(self, folder: Path, attempt: str, rank: int | None) -> None:
        self._path = journal_path(folder, attempt, rank)
        self._held: list[Event] = []
        self._flushing = threading.Lock()

    def add(self, event: Event) -> None:
        self._held.append(event)

    def flush(self) -> None:
        if not self._held:
            return
        with self._flushing, suppress(OSError):
            if events := self._held.copy():
                append(self._path, b"".join(msgspec.json.encode(event) + b"\n" for event in events))
                del self._held[: len(events)]


def ranks_with_journals(folder: Path, attempt: str) -> list[int]:
    names = (path.stem.partition("-")[2] for path in (folder / JOURNALS).glob(f"{attempt}-*.jsonl"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_journal(folder: Path, attempt: str, rank: int | None) -> list[Event]:
    return [event for event, _ in read_lines(journal_path(folder, attempt, rank), Event, Notices())]


def _checkpoint_batch(events: Sequence[Event], step: int | None) -> int | None:
    # A second checkpoint at a step replaces the first.
    return next((event.batch for event in reversed(events) if step is not None and event.checkpoint == step), None)


def first_batch_cut(folder: Path, link: Link, rank: int, parts: Sequence[Part]) -> int | None:
    """The first of a rank's batches that came after the link's checkpoint, or None if the run keeps them all."""
    if link.step is None:
        return None
    if (batch := _checkpoint_batch(read_journal(folder, link.attempt, rank), link.step)) is not None:
        return batch
    from metricsbus.store.parquet import first_batch_after

    return first_batch_after(link.step, parts)


def _log_events(folder: Path, ancestry: Sequence[Link]) -> list[Event]:
    return [
        event
        for link in ancestry
        for event in read_journal(folder, link.attempt, None)
        if link.logs is None or event.batch < link.logs
    ]


def table_gaps(folder: Path, ancestry: Sequence[Link]) -> list[str]:
    """What the disk budget has kept out of the sampled tables, as sentences."""
    events = _log_events(folder, ancestry)
    stops = {
        "token views": [event.token_views_stopped for event in events if event.token_views_stopped is not None],
        "text": [event.table_text_stopped for event in events if event.table_text_stopped is not None],
    }
    return [
        f"From step {min(steps)} on, sampled tables may have no {what}, to stay within the disk budget."
        for what, steps in stops.items()
        if steps
    ]


def gaps(folder: Path, ancestry: Sequence[Link]) -> list[str]:
    """What the journals say that the run lacks, as sentences."""
    sentences: list[str] = []
    events = _log_events(folder, ancestry)
    cuts: dict[tuple[str, int], int] = {}
    for link in ancestry:
        journals = {
            rank: read_journal(folder, link.attempt, rank) for rank in ranks_with_journals(folder, link.attempt)
        }
        ranks = max((event.ranks or 0 for journal in journals.values() for event in journal), default=0)
        if missing := [str(rank) for rank in range(ranks) if rank not in journals]:
            noun = "ranks" if len(missing) > 1 else "rank"
            sentences.append(
                f"The examples of {noun} {', '.join(missing)} (of {ranks} ranks) are missing"
                f"{'' if link.step is None else f' up to step {link.step}'}. If nodes have separate disks, copy each "
                f"node's metricsbus folder into {folder}, without overwriting files."
            )
        for rank, journal in journals.items():
            cut = _checkpoint_batch(journal, link.step)
            events += [event for event in journal if cut is None or event.batch < cut]
            if cut is not None:
                cuts[link.attempt, rank] = cut
            elif link.logs is not None:
                sentences.append(f"Rank {rank} may not have written all its examples before checkpoint {link.step}.")
    sentences += missing_files(folder, ancestry, cuts)
    lost: Counter[tuple[str, str]] = Counter()
    for event in events:
        lost[event.what, event.why] += event.lost
    sentences += [f"{count:,} {what} were lost because {why}." for (what, why), count in lost.items() if count]
    if stops := [event.text_stopped for event in events if event.text_stopped is not None]:
        sentences.append(f"The disk budget ran out at step {min(stops)}, so later examples may have numbers only.")
    return list(dict.fromkeys(sentences))
