"""Chooses a window's sample rows: the best, the worst and a fair draw, the same however they were batched."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metricsbus.observations.batch import SEQUENCE_BIT

#: The draw of a row that an earlier log had its chance to show. Only its KL can bring it back.
NEVER_DRAWN = 2**64 - 1


class Candidate(NamedTuple):
    """What selection knows of a row. The rows of one ``unit`` agree in all of it but their ``kl``."""

    unit: int
    size: int
    draw: int
    high: float
    low: float
    kl: float = math.nan


CANDIDATE = np.dtype(list(zip(Candidate._fields, ("i8", "i8", "u8", "f8", "f8", "f8"), strict=True)))


class Row(NamedTuple):
    candidate: Candidate
    id: int
    cells: dict[str, Any]
    #: The ``step``, the ``prompt_id`` and the ``example_id`` by which the store knows it.
    origin: Mapping[str, Any] = {}
    images: Sequence[bytes] = ()


def choose(candidates: np.ndarray, limit: int, spare: bool = False, split: bool = False) -> np.ndarray:
    """Which candidates to keep. With ``spare``, enough that choosing again after a merge misses nothing.

    Of 32 slots, one goes to the highest KL, 8 to the best, 8 to the worst, and the rest to the lowest draws. If units
    are ``split`` over ranks, another rank may have seen a unit's highest KL, so more of them are spared.
    """
    if len(candidates) == 0:
        return np.zeros(0, dtype=bool)
    by_kl = candidates[np.argsort(-candidates["kl"], kind="stable")]
    units = by_kl[np.unique(by_kl["unit"], return_index=True)[1]]
    units = units[np.argsort(units["draw"], kind="stable")]
    room = max(1, limit // int(units["size"].max()))
    ends = max(1, room // 4) if room > 1 else 0

    def lowest(scores: np.ndarray, count: int) -> list[int]:
        order = np.argsort(scores, kind="stable")[:count]
        return order[~np.isnan(scores[order])].tolist()

    wanted = lowest(-units["kl"], limit if split else 1) + lowest(-units["high"], ends) + lowest(units["low"], ends)
    wanted += np.flatnonzero(units["draw"] != NEVER_DRAWN)[:room].tolist()
    return np.isin(candidates["unit"], units["unit"][list(dict.fromkeys(wanted))[: None if spare else room]])


def joint_candidate(rows: Sequence[Row]) -> Candidate:
    """One for the rows of a unit."""
    return highest_kl(rows).candidate


def highest_kl(rows: Iterable[Row]) -> Row:
    return max(rows, key=lambda row: -math.inf if math.isnan(row.candidate.kl) else row.candidate.kl)


def final(rows: Sequence[Row], limit: int, spare: bool = False) -> list[Row]:
    """The chosen rows, in the order of the data."""
    rows = _each_once(rows)
    chosen = choose(np.array([row.candidate for row in rows], dtype=CANDIDATE), limit, spare)
    kept = [row for row, keep in zip(rows, chosen, strict=True) if keep]
    kept.sort(key=lambda row: (row.candidate.unit % 2**SEQUENCE_BIT, row.candidate.unit, row.id))
    if spare or len(kept) <= limit:
        return kept
    peak = highest_kl(kept)
    return kept[:limit] if any(row is peak for row in kept[:limit]) else [*kept[: limit - 1], peak]


def _each_once(rows: Sequence[Row]) -> list[Row]:
    """A rollout that is in use on both sides of a checkpoint comes twice: once to be drawn, and again for its KL."""
    again = {row.id: row for row in rows if row.candidate.draw == NEVER_DRAWN}
    if not again:
        return list(rows)
    merged = []
    for row in rows:
        if row.candidate.draw != NEVER_DRAWN:
            peak = highest_kl([row, again.pop(row.id, row)])
            merged.append(peak._replace(candidate=row.candidate._replace(kl=peak.candidate.kl)))
    return [*merged, *again.values()]
