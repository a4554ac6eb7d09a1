"""Finds a run's record and reads its numbers."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from metricsbus.sinks.names import unprefixed
from metricsbus.sinks.record import FOLDER, METRICS, SAMPLES, Line, read_lines


class Point(NamedTuple):
    step: int
    split: str
    key: str
    value: float
    examples: float | None
    exactness: str
    time: float


def find_record(run: str | os.PathLike[str]) -> Path:
    """The folder of the record, given that folder or the ``output_dir`` that holds it."""
    path = Path(run).expanduser()
    for folder in (path / FOLDER, path):
        files = [folder / name for name in (METRICS, SAMPLES) if (folder / name).is_file()]
        # Other tools write a metrics.jsonl too, so a folder of another name must hold a line of ours.
        if files and (folder.name == FOLDER or any(next(read_lines(file), None) for file in files)):
            return folder
    raise FileNotFoundError(
        f"no metricsbus record in {path}: looked for {path / FOLDER / METRICS} and {path / METRICS}. "
        "Give the output_dir of a run that has logged with a MetricsBus."
    )


class Points:
    """Reads the numbers of each log. A value that was not finite is NaN; text and lists are passed over."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, ...], list[tuple[str, str, str]]] = {}

    def of(self, line: Line) -> Iterator[Point]:
        metrics, counts, exactness = (line.get(name) or {} for name in ("metrics", "counts", "exactness"))
        # Most logs of a run have the same keys.
        shape = (line["split"], *metrics)
        if shape not in self._names:
            self._names[shape] = list(unprefixed(line["split"], metrics))
        for key, split, name in self._names[shape]:
            value = math.nan if metrics[key] is None else metrics[key]
            if isinstance(value, int | float):
                kind = exactness.get(key, "trainer")
                yield Point(line["step"], split, name, float(value), counts.get(key), kind, line["time"])
