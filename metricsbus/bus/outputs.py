"""Where a log goes on the main process: the record first, and then the sinks."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from metricsbus.bus.examples import evaluation_label
from metricsbus.bus.result import Result
from metricsbus.bus.settings import Settings
from metricsbus.entry import Entry, Key
from metricsbus.notices import Notices
from metricsbus.sinks import choose
from metricsbus.sinks.console import ConsoleSink
from metricsbus.sinks.dispatch import Dispatcher
from metricsbus.store.attempt import Attempt, root_of
from metricsbus.store.record import Record, Resume


class Outputs:
    def __init__(self, settings: Settings, notices: Notices, is_main: bool) -> None:
        self._settings, self._notices, self.is_main = settings, notices, is_main
        self._dispatcher: Dispatcher | None = None
        self._record: tuple[Path, Record] | None = None
        #: What the running call's logs belong to. Only the main process has it.
        self.attempt: Attempt | None = None

    def open(self, trainer: Any) -> None:
        if self._dispatcher is None:  # on every rank, so that they all raise if a package is missing
            sinks = [*choose.from_trainer(trainer), *self._settings.sinks]
            sinks += [ConsoleSink()] if self._settings.console else []
            self._dispatcher = Dispatcher(sinks if self.is_main else [], self._notices)

    def record_in(self, output_dir: str) -> Record:
        if self._record is None or self._record[0] != root_of(output_dir):
            if self._record is not None:
                self._record[1].close()
            self._record = root_of(output_dir), Record(output_dir, self._notices)
        return self._record[1]

    @property
    def record(self) -> Record:
        assert self._record is not None
        return self._record[1]

    def begin_training(self, output_dir: str, config: Mapping[str, Any], resume: Resume | None) -> None:
        self.attempt = self.record_in(output_dir).begin_training(config, resume)

    def begin_evaluation(self, output_dir: str, config: Mapping[str, Any]) -> None:
        self.attempt = self.record_in(output_dir).begin_evaluation(config)

    def say(self, message: str) -> None:
        if self.is_main:
            tqdm.write(f"metricsbus: {message}", file=sys.stderr)

    def write(self, step: int, split: str, logs: Mapping[str, Any], result: Result | None) -> Entry:
        assert self.attempt is not None
        entry = _entry(step, split, logs, result)
        self.record.write(entry, evaluation_label(self.attempt, result.evaluation if result else None))
        return entry

    def send(self, entry: Entry | None) -> None:
        if entry is not None and self._dispatcher is not None:
            self._dispatcher.send(entry)

    def settle(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.settle()

    def close(self) -> None:
        self.attempt = None
        try:
            if self._record is not None:
                self.record.close()
        finally:
            if self._dispatcher is not None:
                self._dispatcher.close()


def _entry(step: int, split: str, logs: Mapping[str, Any], result: Result | None) -> Entry:
    metrics = _plain(logs)
    exactness = dict.fromkeys(metrics, "trainer")
    if result is None:
        return Entry(step=step, split=split, time=time.time(), metrics=metrics, exactness=exactness)
    counts: dict[str, float] = {}
    histograms: dict[str, Any] = {}
    named: dict[str, Key] = {}
    for part in reversed(result.parts()):
        ours = part.logs
        histograms |= {part.prefix + key: histogram for key, histogram in ours.histograms.items()}
        counts |= {part.prefix + key: 0 for key in ours.empty if part.prefix + key in metrics}
        # A subclass's log() may have changed or dropped a value.
        logged = [
            key for key, value in ours.items() if type(x := metrics.get(part.prefix + key)) is float and x == value
        ]
        for key in logged:
            counts[part.prefix + key] = ours.counts[key]
            exactness[part.prefix + key] = "re-weighted" if key in ours.reweighted else "exact"
        if part is result.pooled:
            shown = [
                key
                for key in (*ours, *ours.histograms, *part.replacing)
                if part.prefix + key in metrics or key in ours.histograms
            ]
            named |= {part.prefix + key: Key(part.split, key) for key in shown}
        named |= {part.prefix + key: Key(part.split, *ours.slices[key]) for key in logged if key in ours.slices}
    return Entry(
        step=step,
        split=result.own.split,
        time=time.time(),
        metrics=metrics,
        counts=counts,
        exactness=exactness,
        histograms=histograms,
        samples=[row.cells for row in result.rows],
        alerts=result.alerts,
        keys=named,
        images=[row.images for row in result.rows] if any(row.images for row in result.rows) else (),
    )


def _plain(value: Any, depth: int = 0) -> Any:
    """A log may hold anything. This gives JSON types, and of any other object its type's name."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth < 8 and isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if depth < 8 and isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if depth < 8 and callable(getattr(value, "tolist", None)):
        return _plain(value.tolist(), depth + 1)
    return f"<{type(value).__name__}>"
