"""The answers to the page's questions about one run, from its files as they are now."""

import hashlib
import json
import os
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from metricsbus.analysis.compare.settings import setting_of
from metricsbus.reader import Run, find_record, open_run
from metricsbus.reader.ending import is_alive
from metricsbus.reader.meaning import output_dir_of
from metricsbus.store import folder as names
from metricsbus.viewer.cache import Cache
from metricsbus.viewer.curves import Curves
from metricsbus.viewer.logs import LogIndex
from metricsbus.viewer.prompts import PromptMap, prompt_maps
from metricsbus.viewer.query import Query
from metricsbus.viewer.samples import sampled_table, tokens_of_example, tokens_of_sample
from metricsbus.viewer.table import ExamplesTable, Finding, Row, RowTable

Value = TypeVar("Value")


class LoggedData(NamedTuple):
    curves: Curves
    logs: LogIndex
    #: See ``Curves.window_ends``.
    window_ends: list[int]


class RunData:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self._cache = Cache(size=4)

    def version(self, parts: Iterable[str] | None = None) -> Hashable:
        """Changes when those files or folders do. By default, when anything does that the page shows."""
        if parts is not None:
            return tuple(_state(self.folder / name) for name in (names.MANIFEST, *parts))
        # A run ends or dies after its last log.
        manifest = names.read_manifest(self.folder)
        alive = [is_alive(self.folder, link.attempt) for link in (manifest.ancestry if manifest else ())]
        return self.version([names.METRICS, names.SAMPLES, names.EXAMPLES]), *alive

    def _current(self, name: str, source: str, make: Callable[[Run], Value]) -> Value:
        return self._cache.get(name, lambda: make(open_run(self.folder)), self.version([source]))

    def record(self) -> LoggedData:
        return self._current("record", names.METRICS, _read_record)

    def table(self, name: str) -> RowTable:
        if name == "samples":
            return self._current(name, names.SAMPLES, sampled_table)
        return self.examples_table()

    def examples_table(self) -> ExamplesTable:
        return self._current("examples", names.EXAMPLES, ExamplesTable)

    def prompt_map(self, split: str) -> PromptMap:
        if (found := self._current("prompts", names.EXAMPLES, prompt_maps).get(split)) is None:
            raise ValueError(f"{self.name} has no examples in the split {split}.")
        return found

    def prompts(self, split: str, offset: int) -> list[dict[str, Any]]:
        return self.prompt_map(split).page(offset, self.table("examples"))

    def summary(self) -> dict[str, Any]:
        run, record = Run(self.folder), self.record()
        samples = self.folder / names.SAMPLES
        has_samples = samples.is_file() and samples.stat().st_size > 0
        charts = [
            {"key": key, "column": column, "splits": splits} for (key, column), splits in record.curves.charts().items()
        ]
        return {
            "name": self.name,
            "method": run.method,
            "state": run.ending.state,
            "setting": hashlib.sha256(json.dumps(setting_of(run), sort_keys=True).encode()).hexdigest(),
            "lastStep": max((step for _, step in record.logs.places.values()), default=0),
            "lastEvaluations": {split: step for split, step in sorted(record.logs.places.values()) if split != "train"},
            "charts": [chart for chart in charts if not chart["column"]],
            "slices": [chart for chart in charts if chart["column"]],
            "sliceBy": run.config.get("slice_by"),
            "histograms": [{"key": key, "split": split} for key, split in record.logs.histograms],
            "alerts": record.logs.alerts,
            "windowEnds": record.window_ends,
            "tables": ["examples"] * run.has_examples + ["samples"] * has_samples,
            "notes": run.gaps() + run.table_gaps(),
        }

    def curves(self, key: str, column: str = "") -> list[dict[str, Any]]:
        curves, logs, _ = self.record()
        return curves.lines(key, column, {alert["logged"] for alert in logs.alerts}, logs.evaluations)

    def histograms(self, key: str, split: str) -> dict[str, Any]:
        if (found := self.record().logs.histograms.get((key, split))) is None:
            raise ValueError(f"{self.name} has no histogram {key} in {split}.")
        return found.answer()

    def examples(self, query: Query, finding: Finding | None = None) -> dict[str, Any]:
        total, rows = self.table(query.table).page(query, finding)
        if query.whole:
            rows = [row | {"tokens": views} for row, views in zip(rows, self.tokens(query.table, rows), strict=True)]
        return {"total": total, "rows": rows}

    def tokens(self, table: str, rows: Sequence[Row]) -> list[Any]:
        """The token views of each row, or None. Only rows that were sampled for a log have any."""
        _, logs, window_ends = self.record()

        def logs_of(split: str, step: int) -> set[str]:
            later = window_ends[bisect_left(window_ends, step) :] if split == "train" else []
            return logs.between(split, step, later[0] if later else step)

        places = [(row["cells"]["split"], row["cells"]["step"]) for row in rows]
        candidates = {place: logs_of(*place) for place in set(places)}
        wanted = set().union(*candidates.values())
        sampled = {found.log: found for found in Run(self.folder).samples(wanted)} if wanted else {}
        tables = {place: [sampled[log] for log in ids if log in sampled] for place, ids in candidates.items()}
        find = tokens_of_sample if table == "samples" else tokens_of_example
        return [find(row, tables[place]) for row, place in zip(rows, places, strict=True)]


def _read_record(run: Run) -> LoggedData:
    curves = Curves(run.points())
    return LoggedData(curves, LogIndex(run), curves.window_ends())


def _state(path: Path) -> Hashable:
    try:
        if path.is_dir():
            return tuple(sorted(map(_state, path.iterdir()), key=repr))
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def open_runs(paths: Sequence[str | os.PathLike[str]]) -> list[RunData]:
    """Each is an ``output_dir`` or its ``metricsbus`` folder. A run that is given twice counts once."""
    if isinstance(paths, str | os.PathLike):
        raise TypeError(f"runs is a list of folders; try [{str(paths)!r}].")
    if not paths:
        raise ValueError("give at least one run.")
    folders = list(dict.fromkeys(find_record(path).resolve() for path in paths))
    return [RunData(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]


def _names(folders: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart: a report gets passed on, and paths are private."""
    paths = [output_dir_of(folder).parts for folder in folders]
    found = []
    for path in paths:
        others = [other for other in paths if other is not path]
        depth = next((n for n in range(1, len(path)) if all(other[-n:] != path[-n:] for other in others)), len(path))
        found.append("/".join(path[-depth:]))
    return found
