"""The numbers of a record as arrays. A long run has millions, so nothing is done in Python for each one."""

import math
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from metricsbus.common.entry import Entry, Key
from metricsbus.reader.upgrade import keys_of
from metricsbus.store.lines import NumbersLine, format_1_log_id


@dataclass(frozen=True)
class Points:
    """An item for each number, in the order logged."""

    value: np.ndarray
    #: NaN where metricsbus did not compute the value.
    count: np.ndarray
    #: An index into ``series``.
    series_index: np.ndarray
    #: An index into ``log_ids``, ``steps`` and ``times``.
    log_index: np.ndarray
    #: Each key with its exactness.
    series: list[tuple[Key, str]]
    log_ids: list[str]
    steps: np.ndarray
    times: np.ndarray


def read_points(lines: Iterable[NumbersLine]) -> Points:
    """A value that was not finite is NaN. Text and lists are passed over."""
    values, counts, indices, sizes = array("d"), array("d"), array("i"), array("i")
    series: dict[tuple[Key, str], int] = {}
    # Most logs of a run have the same keys.
    indices_by_shape: dict[tuple[Any, ...], array[int]] = {}
    log_ids, steps, times = [], [], []
    for line in lines:
        names, numbers = _numbers(line.metrics)
        marks = tuple(map(line.exactness.get, names, repeat("trainer")))
        shape = (line.format, line.split, line.keys, tuple(line.metrics), len(names), marks)
        if (known := indices_by_shape.get(shape)) is None or len(names) < len(line.metrics):
            entry = Entry(step=line.step, split=line.split, time=line.time, keys=keys_of(line, line.metrics))
            found = zip(map(entry.key, names), marks, strict=True)
            known = indices_by_shape[shape] = array("i", [series.setdefault(pair, len(series)) for pair in found])
        values += numbers
        counts += _counts(line.counts, names)
        indices += known
        sizes.append(len(names))
        log_ids.append(line.log_id or format_1_log_id(line))
        steps.append(line.step)
        times.append(line.time)
    return Points(
        value=np.asarray(values),
        count=np.asarray(counts),
        series_index=np.asarray(indices),
        log_index=np.repeat(np.arange(len(sizes), dtype=np.int32), np.asarray(sizes)),
        series=list(series),
        log_ids=log_ids,
        steps=np.array(steps, dtype=np.int64),
        times=np.array(times, dtype=np.float64),
    )


def _as_float(value: float | None) -> float:
    try:
        return math.nan if value is None else float(value)
    except OverflowError:
        return math.nan


def _numbers(metrics: dict[str, Any]) -> tuple[Collection[str], "array[float]"]:
    try:
        return metrics, array("d", list(metrics.values()))
    except (TypeError, OverflowError):
        names = [name for name, value in metrics.items() if isinstance(value, int | float | None)]
        return names, array("d", [_as_float(metrics[name]) for name in names])


def _counts(counts: dict[str, Any], names: Collection[str]) -> "array[float]":
    listed = list(map(counts.get, names, repeat(math.nan)))
    try:
        return array("d", listed)
    except (TypeError, OverflowError):
        return array("d", map(_as_float, listed))
