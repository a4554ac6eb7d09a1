"""How much of its disk budget a run has used."""

from collections import Counter
from contextlib import suppress

from metricsbus.store.attempt import Attempt
from metricsbus.store.folder import EXAMPLES, IMAGES, TEXTS, UNUSED
from metricsbus.store.journal import ranks_with_journals, read_journal
from metricsbus.store.parts import list_parts, without_merged


def bytes_used(attempt: Attempt) -> float:
    """The size of the ancestry's files. Ranks whose files are on another disk are taken to have written as much."""
    sizes: Counter[str] = Counter()
    for directory in (EXAMPLES, UNUSED, TEXTS, IMAGES):
        for part in without_merged(list_parts(attempt.folder / directory)):
            with suppress(FileNotFoundError):  # another rank is setting it aside
                sizes[part.attempt] += part.path.stat().st_size
    total = 0.0
    for link in attempt.manifest.ancestry:
        here = ranks_with_journals(attempt.folder, link.attempt)
        events = read_journal(attempt.folder, link.attempt, here[0]) if here else []
        ranks = max((event.ranks or 0 for event in events), default=0)
        total += sizes[link.attempt] * (ranks / len(here) if ranks else 1)
    return total
