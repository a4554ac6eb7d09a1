"""How a run's disk budget is divided, and how much of it is used. Only the main process looks at the files."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from metricsbus.store.folder import EXAMPLES, IMAGES, SAMPLES, TEXTS, UNUSED, Link, window_path
from metricsbus.store.journal import ranks_with_journals, read_journal
from metricsbus.store.parts import list_parts, without_merged

#: The shares are fixed because ranks write without talking to each other.
TABLES_SHARE = 0.25


class Budget(NamedTuple):
    total_bytes: float
    #: The part of it that is for the sampled tables.
    table_bytes: float

    @classmethod
    def of(cls, gigabytes: float, has_tables: bool, has_examples: bool) -> "Budget":
        share = TABLES_SHARE if has_examples else 1.0
        return cls(gigabytes * 1e9, gigabytes * 1e9 * share if has_tables else 0.0)


def bytes_in_examples(folder: Path, ancestry: Sequence[Link]) -> float:
    """Ranks whose files are on another disk are taken to have written as much as those here."""
    sizes: Counter[str] = Counter()
    for directory in (EXAMPLES, UNUSED, TEXTS, IMAGES):
        with suppress(OSError):
            for part in without_merged(list_parts(folder / directory)):
                sizes[part.attempt] += _size(part.path)
    total = 0.0
    for attempt in sizes.keys() & {link.attempt for link in ancestry}:
        ranks = 0
        with suppress(OSError, ValueError):
            if here := ranks_with_journals(folder, attempt):
                ranks = max((event.ranks or 0 for event in read_journal(folder, attempt, here[0])), default=0)
        total += sizes[attempt] * (ranks / len(here) if ranks else 1)
    return total


def bytes_in_tables(folder: Path, ancestry: Sequence[Link]) -> int:
    return _size(folder / SAMPLES) + sum(_size(window_path(folder, link.attempt)) for link in ancestry)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
