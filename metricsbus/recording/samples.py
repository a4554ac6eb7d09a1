"""Chooses a window's sample rows: the best, the worst and a fair draw, the same however they were batched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.recording import cells
from metricsbus.recording.batch import REPEAT_BIT, SEQUENCE_BIT

#: Rows are weeded out once this many batches of them are held.
MAX_CHUNKS = 64

#: What selection knows of a row. Rows of one ``unit`` agree in all of it, and are kept or dropped together.
CANDIDATE = np.dtype([("unit", "i8"), ("size", "i8"), ("draw", "u8"), ("high", "f8"), ("low", "f8")])

#: A row as it travels: its ``CANDIDATE`` fields, its id, and its cells.
Row = tuple[tuple[int, int, int, float, float], int, dict[str, Any]]


def choose(candidates: np.ndarray, limit: int, spare: bool = False) -> np.ndarray:
    """Which candidates to keep. With ``spare``, enough that choosing again after a merge misses nothing.

    Of 32 places, 8 go to the best, 8 to the worst, and 16 to the lowest draws; an overlap frees a place for the draw.
    """
    if len(candidates) == 0:
        return np.zeros(0, dtype=bool)
    units = candidates[np.unique(candidates["unit"], return_index=True)[1]]
    room = max(1, limit // int(units["size"].max()))
    units = units[np.argsort(units["draw"], kind="stable")]
    ends = max(1, room // 4) if room > 1 else 0
    kept = np.zeros(len(units), dtype=bool)
    for scores in (-units["high"], units["low"]):
        first = np.argsort(scores, kind="stable")[:ends]
        kept[first[~np.isnan(scores[first])]] = True
    kept[np.arange(len(units))[:room] if spare else np.flatnonzero(~kept)[: room - kept.sum()]] = True
    return np.isin(candidates["unit"], units["unit"][kept])


def candidates_of(rows: Sequence[Row]) -> np.ndarray:
    return np.array([candidate for candidate, _, _ in rows], dtype=CANDIDATE)


def final(rows: Sequence[Row], limit: int, spare: bool = False) -> list[Row]:
    """The chosen rows, in the order of the data."""
    kept = [row for row, keep in zip(rows, choose(candidates_of(rows), limit, spare), strict=True) if keep]
    kept.sort(key=lambda row: (row[0][0] % 2**SEQUENCE_BIT, row[0][0], row[1]))
    return kept if spare else kept[:limit]


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's hash: a fair draw that touches no random stream."""
    x = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@dataclass(eq=False)
class Chunk:
    """The rows of one batch. A column is anything with an item for each row; only kept items are read."""

    ids: Sequence[int]
    real: int
    columns: dict[str, Any] = field(default_factory=dict)
    #: ``[rows]`` or, as the highest and lowest of each row's unit, ``[rows, 2]``.
    scores: Tensor | None = None
    #: Consecutive ids, this many at a time, make a unit.
    unit_size: int = 1
    #: What to draw by, in place of the unit's number.
    draws: Sequence[int] | None = None

    def cells(self, places: Sequence[int]) -> list[dict[str, Any]]:
        columns = {name: cells.read(column, places) for name, column in self.columns.items()}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(places))]


class SampleBuffer:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._fresh: list[Chunk] = []
        self._copying: tuple[list[Chunk], _HostCopy] | None = None
        self._kept: list[tuple[Chunk, int]] = []
        self._candidates = np.zeros(0, dtype=CANDIDATE)

    def __bool__(self) -> bool:
        return bool(self._fresh or self._copying or self._kept)

    def chunk(self, ids: Sequence[int], real: int, names: Mapping[str, Any]) -> Chunk:
        """The chunk that these columns belong in: the batch's own, unless it has one of them already."""
        repeats = 0
        for chunk in reversed(self._fresh):
            if len(chunk.ids) != len(ids) or any((a - b) % 2**REPEAT_BIT for a, b in zip(chunk.ids, ids, strict=True)):
                break
            if chunk.columns.keys().isdisjoint(names):
                return chunk
            repeats += 1
        if len(self._fresh) >= MAX_CHUNKS and (not repeats or repeats >= 2 ** (63 - REPEAT_BIT) - 1):
            self._weed()
        self._fresh.append(Chunk([ident + (repeats << REPEAT_BIT) for ident in ids] if repeats else ids, real))
        return self._fresh[-1]

    def rows(self) -> list[Row]:
        """This rank's candidates, read from the device. The buffer keeps them."""
        self._weed()
        self._weed()
        places: dict[Chunk, list[int]] = {}
        for chunk, place in self._kept:
            places.setdefault(chunk, []).append(place)
        read = (row for chunk, its in places.items() for row in chunk.cells(its))
        candidates: list[Any] = self._candidates.tolist()
        return [
            (candidate, chunk.ids[place], row)
            for candidate, (chunk, place), row in zip(candidates, self._kept, read, strict=True)
        ]

    def _weed(self) -> None:
        """Choose among the chunks whose scores have reached the host, and send for the scores of the rest."""
        if self._copying is not None:
            chunks, copy = self._copying
            rows = [(chunk, place) for chunk in chunks for place in range(chunk.real)]
            fresh = np.zeros(len(rows), dtype=CANDIDATE)
            fresh["size"] = np.repeat([chunk.unit_size for chunk in chunks], [chunk.real for chunk in chunks])
            fresh["unit"] = np.array([chunk.ids[place] for chunk, place in rows]) // fresh["size"] * fresh["size"]
            draws = [
                unit if chunk.draws is None else chunk.draws[place]
                for (chunk, place), unit in zip(rows, fresh["unit"].tolist(), strict=True)
            ]
            fresh["draw"] = _mixed(np.array(draws))
            fresh["high"] = fresh["low"] = np.nan
            scored = np.repeat([chunk.scores is not None for chunk in chunks], [chunk.real for chunk in chunks])
            fresh["high"][scored], fresh["low"][scored] = copy.read()
            candidates = np.concatenate([self._candidates, fresh])
            keep = choose(candidates, self.limit, spare=True)
            self._candidates = candidates[keep]
            self._kept = [row for row, kept in zip(self._kept + rows, keep.tolist(), strict=True) if kept]
        chunks, self._fresh = self._fresh, []
        scores = [chunk.scores[: chunk.real] for chunk in chunks if chunk.scores is not None]
        self._copying = (chunks, _HostCopy(scores)) if chunks else None


class _HostCopy:
    """Scores on their way to the host. They are read many batches later, so nothing waits for the device."""

    def __init__(self, scores: list[Tensor]) -> None:
        self._parts = [part.to("cpu", non_blocking=True) for part in scores]
        devices = {part.device for part in scores if part.device.type != "cpu"}
        self._arrivals = [torch.accelerator.current_stream(device).record_event() for device in devices]

    def read(self) -> np.ndarray:
        """``[2, rows]``: the high and the low score."""
        for arrival in self._arrivals:
            if not arrival.query():
                arrival.synchronize()
        pairs = [pair if isinstance(pair, list) else (pair, pair) for part in self._parts for pair in part.tolist()]
        return np.array(pairs, dtype=float).reshape(-1, 2).T
