"""One rank's candidates for the next table: finished rows, of which those that cannot be chosen are dropped."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from metricsbus.recording.cells import Computed, Indices, Listed, read_cells
from metricsbus.recording.rows import (
    DRAW,
    EXAMPLE_SUFFIX,
    HIGH,
    KL,
    LOW,
    PEAK_KL,
    PROMPT_ID,
    SCORES,
    Finished,
    Reuse,
    RolloutId,
    Rows,
)
from metricsbus.recording.samples import CANDIDATE, NEVER_DRAWN, choose

#: Rows are pruned once this many batches of them are held, or this many bytes.
MAX_BATCHES = 64
MAX_BYTES = 4 * 2**20


class Chosen(NamedTuple):
    """Some of one batch's rows, with a ``CANDIDATE`` for each."""

    rows: Rows
    indices: Sequence[int]
    candidates: np.ndarray


class _Pending(NamedTuple):
    rows: Rows
    nbytes: int
    #: True if an earlier log had its chance to show them.
    only_for_kl: bool


@dataclass
class _LatestRollout:
    """Its rows are candidates once it is known whether its groups lie whole in the window."""

    id: RolloutId | None = None
    #: The rows that earlier windows had, and this window's.
    earlier: list[Rows] = field(default_factory=list)
    new: list[Rows] = field(default_factory=list)
    reuses: list[Reuse] = field(default_factory=list)


class SampleBuffer:
    def __init__(self, limit: int, with_scores: bool = True) -> None:
        self._limit, self._with_scores = limit, with_scores
        self._pending: list[_Pending] = []
        self._nbytes = 0
        #: What survived the last pruning, copied out of its batches.
        self._kept: list[Chosen] = []
        self._rollout = _LatestRollout()
        self._has_split_units = False

    def __len__(self) -> int:
        """The batches that it holds for the next table."""
        return len(self._pending) + len(self._kept) + len(self._rollout.new)

    def add(self, finished: Iterable[Finished]) -> None:
        for one in finished if self._limit else ():
            if one.rollout is not None and one.rollout != self._rollout.id:
                self._offer_rollout()
                self._rollout = _LatestRollout(one.rollout)
            if isinstance(one, Reuse):
                self._rollout.reuses.append(one)
            elif one.rollout is not None:
                self._rollout.new.append(one)
            else:
                self._offer(one)
            if len(self._pending) > MAX_BATCHES or self._nbytes > MAX_BYTES:
                self._kept = list(map(_copied, self._choose(only_arrived=True)))

    def end_window(self, spare: bool = True) -> list[Chosen]:
        """With ``spare``, enough rows that choosing again after a merge misses nothing. It waits for the device."""
        self._offer_rollout()
        chosen = self._choose(only_arrived=False, spare=spare)
        self._kept, self._has_split_units = [], False
        return chosen

    def _offer(self, rows: Rows, only_for_kl: bool = False) -> None:
        if not self._with_scores:
            rows = rows._replace(columns={key: column for key, column in rows.columns.items() if key[0] != SCORES})
        self._pending.append(_Pending(rows, rows.nbytes(), only_for_kl))
        self._nbytes += self._pending[-1].nbytes

    def _offer_rollout(self) -> None:
        rollout = self._rollout
        if rollout.id is None:
            return
        # Where a log falls within a rollout's first use, each side has only parts of groups, so rows stand alone.
        is_whole = sum([len(rows.ids) for rows in rollout.new]) in (0, rollout.id.size)
        offered = [(rows, False) for rows in rollout.new] + [(rows, True) for rows in rollout.earlier if rollout.reuses]
        for rows, only_for_kl in offered:
            peak = Computed(partial(_peak_kl, rows, rollout.reuses, only_for_kl))
            unit_size = rows.unit_size if is_whole else 1
            self._offer(rows._replace(columns={**rows.columns, PEAK_KL: peak}, unit_size=unit_size), only_for_kl)
        self._nbytes += sum([reuse.kl.nbytes for reuse in rollout.reuses])
        self._rollout = _LatestRollout(rollout.id, rollout.earlier + rollout.new)

    def _choose(self, only_arrived: bool, spare: bool = True) -> list[Chosen]:
        ready, pending, self._pending = [], self._pending, []
        for batch in pending:
            if only_arrived and not batch.rows.arrived():
                self._pending.append(batch)
            else:
                ready.append(Chosen(batch.rows, range(len(batch.rows.ids)), _candidates(batch.rows, batch.only_for_kl)))
        self._nbytes = sum([batch.nbytes for batch in self._pending])
        if not ready:
            return self._kept
        batches = self._kept + ready
        candidates = np.concatenate([batch.candidates for batch in batches])
        _, first, counts = np.unique(candidates["unit"], return_index=True, return_counts=True)
        self._has_split_units |= bool((counts % candidates["size"][first]).any())
        keep = choose(candidates, self._limit, spare=spare, split=spare and self._has_split_units)
        bounds = pairwise(accumulate([len(batch.indices) for batch in batches], initial=0))
        kept = [keep[start:stop].nonzero()[0].tolist() for start, stop in bounds]
        return [
            Chosen(batch.rows, [batch.indices[n] for n in which], batch.candidates[which])
            for batch, which in zip(batches, kept, strict=True)
            if which
        ]


def _peak_kl(rows: Rows, reuses: Sequence[Reuse], only_reuses: bool, indices: Indices) -> list[float]:
    """Each completion's highest mean KL in the window."""
    peaks = np.array([None] * len(indices) if only_reuses else rows.columns[KL].take(indices), dtype=float)
    wanted = [rows.ids[index] for index in indices]
    for reuse in reuses:
        if not set(wanted).isdisjoint(reuse.ids):
            again = dict(zip(reuse.ids, reuse.kl.take(range(len(reuse.ids))), strict=True))
            peaks = np.fmax(peaks, np.array(list(map(again.get, wanted)), dtype=float))
    return peaks.tolist()


def _candidates(rows: Rows, only_for_kl: bool) -> np.ndarray:
    everything, columns = range(len(rows.ids)), rows.columns
    found = np.empty(len(everything), CANDIDATE)
    found["unit"], found["size"] = np.array(rows.ids) // rows.unit_size * rows.unit_size, rows.unit_size
    draws = columns[DRAW].take(everything) if DRAW in columns else found["unit"]
    found["draw"] = NEVER_DRAWN if only_for_kl else _mixed(draws)
    for name, key in (("high", HIGH), ("low", LOW), ("kl", PEAK_KL)):
        is_known = key in columns and (key == PEAK_KL or not only_for_kl)
        found[name] = np.array(columns[key].take(everything), dtype=float) if is_known else math.nan
    return found


def _mixed(numbers: Sequence[int] | np.ndarray) -> np.ndarray:
    """SplitMix64's hash: a fair draw that touches no random stream."""
    x = np.array(numbers, dtype=np.int64).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _copied(chosen: Chosen) -> Chosen:
    """The rows with what the table needs of them, so that the rest of their batch can be freed."""
    rows, indices, candidates = chosen
    if len(indices) == len(rows.ids) and set(map(type, rows.columns.values())) == {Listed}:  # a copy already
        return chosen
    needed = {*rows.table_names().values(), PROMPT_ID, EXAMPLE_SUFFIX}
    keys = [key for key in rows.columns if key in needed or key[0] == SCORES]
    columns = {key: Listed(read_cells(rows.columns[key], indices), 0) for key in keys}
    rendered = {
        key: {n: cached[index] for n, index in enumerate(indices) if index in cached}
        for key, cached in (rows.rendered or {}).copy().items()
    }
    copy = Rows([rows.ids[index] for index in indices], columns, rows.generated, step=rows.step, rendered=rendered)
    return Chosen(copy, range(len(indices)), candidates)
