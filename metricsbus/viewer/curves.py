"""A run's logged numbers as the lines of charts."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from metricsbus.sinks.names import BOOKKEEPING

MAX_POINTS = 12_000
#: A chart of slices has up to 65 lines.
MAX_SLICE_POINTS = 1_000

#: See ``LogIndex.evaluations``.
Evaluations = Mapping[tuple[str, str], str]


class _Series(NamedTuple):
    split: str
    name: str
    column: str
    value: str


class Curves:
    """``points`` is ``Run.points()``."""

    def __init__(self, points: pa.Table) -> None:
        self._steps, self._values, self._counts = (points[name].to_numpy() for name in ("step", "value", "count"))
        self._exactness, self._marks = _decoded(points["exactness"])
        self._logs, self._log_ids = _decoded(points["log"])
        self._rows = _rows_by_series(points)

    def _is_drawn(self, series: _Series) -> bool:
        """A standard error becomes the error bars of its key, and an audit value joins its key's chart."""
        own = {series.name.removesuffix("/stderr"), series.name.removeprefix("stock/")} - {series.name}
        joins_another = any(series._replace(name=name) in self._rows for name in own)
        return not (joins_another or BOOKKEEPING.fullmatch(series.name))

    def charts(self) -> dict[tuple[str, str], list[str]]:
        """The splits of each key, and of each key with the column that slices it."""
        splits: dict[tuple[str, str], set[str]] = defaultdict(set)
        for series in filter(self._is_drawn, self._rows):
            splits[series.name, series.column].add(series.split)
        return {chart: sorted(names, key=lambda name: (name != "train", name)) for chart, names in splits.items()}

    def window_ends(self) -> list[int]:
        """The steps of the training logs that sum up the steps before them. A user's own log does not."""
        training = {series: rows for series, rows in self._rows.items() if series.split == "train"}
        summing = [rows if s.name == "loss" else rows[~np.isnan(self._counts[rows])] for s, rows in training.items()]
        rows = summing if any(map(len, summing)) else list(training.values())
        return np.unique(self._steps[np.concatenate(rows)]).tolist() if rows else []

    def lines(
        self, key: str, column: str, kept_steps: Collection[int], evaluations: Evaluations
    ) -> list[dict[str, Any]]:
        """``kept_steps`` outlast thinning."""
        lines = []
        for series in self._rows:
            is_stock = series.name == f"stock/{key}" and not self._is_drawn(series)
            if series.column == column and (series.name == key or is_stock):
                lines.append({"stock": is_stock, **self._line(series, kept_steps, evaluations)})
        return sorted(lines, key=lambda line: (line["split"], line["slice"], line["stock"]))

    def _latest(self, series: _Series) -> np.ndarray:
        """A row for each step. Of two logs at one step, the later stands."""
        backwards = self._rows[series][::-1]
        return backwards[np.unique(self._steps[backwards], return_index=True)[1]]

    def _line(self, series: _Series, kept_steps: Collection[int], evaluations: Evaluations) -> dict[str, Any]:
        rows = self._latest(series)
        is_trainers = np.isin(self._exactness[rows], [i for i, mark in enumerate(self._marks) if mark == "trainer"])
        values = np.where(is_trainers & (self._counts[rows] == 0), np.nan, self._values[rows])
        limit = MAX_SLICE_POINTS if series.column else MAX_POINTS
        line: dict[str, Any] = {"split": series.split, "slice": series.value}
        if len(rows) > limit:
            kept = np.union1d(_thinned(values, limit), np.flatnonzero(np.isin(self._steps[rows], list(kept_steps))))
            rows, values = rows[kept], values[kept]
            line["note"] = (
                f"A line of over {limit:,} points is thinned to the lowest, the highest and the first gap of each "
                "short stretch."
            )
        marks = [self._marks[index] for index in self._exactness[rows]]
        line |= {
            "x": self._steps[rows].tolist(),
            "y": list(map(_short, values.tolist())),
            "n": list(map(_short, self._counts[rows].tolist())),
            "exactness": marks if len(set(marks)) > 1 else marks[:1],
        }
        if (errors := series._replace(name=f"{series.name}/stderr")) in self._rows:
            of_step = {self._steps[row]: _short(self._values[row]) for row in self._latest(errors)}
            line["stderr"] = [of_step.get(step) for step in line["x"]]
        if evaluations and series.split != "train":
            line["evaluation"] = [evaluations.get((series.split, self._log_ids[index])) for index in self._logs[rows]]
        return line


def _decoded(column: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    encoded = column.combine_chunks()
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


def _rows_by_series(points: pa.Table) -> dict[_Series, np.ndarray]:
    parts = [_decoded(points[name]) for name in ("split", "name", "slice_column", "slice_value")]
    codes = np.ravel_multi_index([indices for indices, _ in parts], [len(labels) or 1 for _, labels in parts])
    order = np.argsort(codes, kind="stable")
    runs = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(order) else []
    return {_Series(*(labels[indices[rows[0]]] for indices, labels in parts)): rows for rows in runs}


def _short(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) and abs(value) < 2**53 else float(f"{value:.9g}")


def _thinned(values: np.ndarray, limit: int) -> list[int]:
    """Keeps both ends and every spike, which taking each nth point would lose."""
    kept = {0, len(values) - 1}
    width = math.ceil(3 * len(values) / (limit - 5))
    for start in range(0, len(values), width):
        stretch = values[start : start + width].tolist()
        finite = [(value, index) for index, value in enumerate(stretch, start) if math.isfinite(value)]
        gaps = [index for index, value in enumerate(stretch, start) if not math.isfinite(value)]
        kept.update([min(finite)[1], max(finite)[1]] if finite else [], gaps[:1])
    return sorted(kept)
