"""Chooses a window's sample rows: the best, the worst and a fair draw, the same however they were batched."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metricsbus.observations.batch import SEQUENCE_BIT
from metricsbus.recording.cells import read_cell
from metricsbus.recording.rows import Rows

#: Rows are weeded out once this many batches of them are held, or this many bytes.
MAX_BATCHES = 64
MAX_BYTES = 4 * 2**20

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
    #: For a row with a KL: the ``step`` and the ``prompt_id`` by which the store knows it.
    origin: Mapping[str, Any] = {}
    images: Sequence[bytes] = ()


def choose(candidates: np.ndarray, limit: int, spare: bool = False, split: bool = False) -> np.ndarray:
    """Which candidates to keep. With ``spare``, enough that choosing again after a merge misses nothing.

    Of 32 places, one goes to the highest KL, 8 to the best, 8 to the worst, and the rest to the lowest draws. If units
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
        return [place for place in np.argsort(scores, kind="stable")[:count].tolist() if not np.isnan(scores[place])]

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
    merged = []
    for row in rows:
        if row.candidate.draw != NEVER_DRAWN:
            peak = highest_kl([row, again.pop(row.id, row)])
            merged.append(peak._replace(candidate=row.candidate._replace(kl=peak.candidate.kl)))
    return [*merged, *again.values()]


def _mixed(numbers: Sequence[int]) -> list[int]:
    """SplitMix64's hash: a fair draw that touches no random stream."""
    x = np.array(numbers, dtype=np.int64).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))).tolist()


class _Waiting(NamedTuple):
    rows: Rows
    nbytes: int
    only_for_kl: bool


class SampleBuffer:
    """One rank's candidates for the table. Rows that survive a weeding are copied out of their batch."""

    def __init__(self, limit: int, with_scores: bool = True) -> None:
        self._limit, self._with_scores = limit, with_scores
        self._waiting: list[_Waiting] = []
        self._nbytes = 0
        self._kept: list[Row] = []
        self._split = False

    def __bool__(self) -> bool:
        return bool(self._waiting or self._kept)

    def add(self, rows: Rows, only_for_kl: bool = False) -> None:
        if not self._limit:
            return
        self._split |= len(rows.ids) % rows.unit_size != 0
        self._waiting.append(_Waiting(rows, rows.nbytes, only_for_kl))
        self._nbytes += self._waiting[-1].nbytes
        if len(self._waiting) > MAX_BATCHES or self._nbytes > MAX_BYTES:
            self._weed([batch for batch in self._waiting if batch.rows.arrived()])

    def rows(self) -> list[Row]:
        """The candidates. This waits for the device, so call it only at a log."""
        self._weed(self._waiting)
        return self._kept

    def _weed(self, batches: list[_Waiting]) -> None:
        weeded = {id(batch) for batch in batches}
        self._waiting = [batch for batch in self._waiting if id(batch) not in weeded]
        self._nbytes = sum(batch.nbytes for batch in self._waiting)
        places = [(batch.rows, place) for batch in batches for place in range(batch.rows.real)]
        fresh = [candidate for batch in batches for candidate in _candidates(batch.rows, batch.only_for_kl)]
        candidates = np.array([*(row.candidate for row in self._kept), *fresh], dtype=CANDIDATE)
        chosen = iter(choose(candidates, self._limit, spare=True, split=self._split).tolist())
        self._kept = [row for row in self._kept if next(chosen)]
        for (rows, place), candidate, keep in zip(places, fresh, chosen, strict=True):
            if keep:
                self._kept.append(self._read(rows, place, candidate))

    def _read(self, rows: Rows, place: int, candidate: Candidate) -> Row:
        origin = {}
        if not math.isnan(candidate.kl) and "prompt_id" in rows.stored:
            origin = {"step": rows.step_of(place), "prompt_id": read_cell(rows.stored["prompt_id"], place)}
        return Row(candidate, rows.ids[place], rows.table_cells(place, self._with_scores), origin)


def _candidates(rows: Rows, only_for_kl: bool) -> list[Candidate]:
    size, places = rows.unit_size, range(rows.real)
    units = [rows.ids[place] // size * size for place in places]
    kls = [rows.peak_kl(place) if rows.first_uses is not None else math.nan for place in places]
    if only_for_kl:
        return [Candidate(unit, size, NEVER_DRAWN, math.nan, math.nan, kl) for unit, kl in zip(units, kls, strict=True)]
    draws = _mixed(units if rows.draws is None else rows.draws[: rows.real])
    highs, lows = ([math.nan if end is None else end[place] for place in places] for end in (rows.high, rows.low))
    return [Candidate(units[n], size, draws[n], highs[n], lows[n], kls[n]) for n in places]
