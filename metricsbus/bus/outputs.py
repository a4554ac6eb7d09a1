"""Where a log goes on the main process: the record first, and then the sinks."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from metricsbus.bus.attempts import Attempts
from metricsbus.bus.examples import evaluation_label
from metricsbus.bus.result import Result
from metricsbus.bus.settings import Settings
from metricsbus.common.entry import Entry, Key
from metricsbus.common.notices import Notices
from metricsbus.sinks import choose
from metricsbus.sinks.console import ConsoleSink
from metricsbus.sinks.dispatch import Dispatcher
from metricsbus.text.redaction import REDACTED, Redactor


class Outputs:
    def __init__(self, trainer: Callable[[], Any], settings: Settings, notices: Notices, attempts: Attempts) -> None:
        self._trainer, self._settings, self._notices, self._attempts = trainer, settings, notices, attempts
        self._dispatcher: Dispatcher | None = None
        #: An evaluation that has not been logged, with the trainer's dict of its values.
        self.unlogged: tuple[Result, Mapping[str, Any]] | None = None

    def open(self) -> None:
        if self._dispatcher is None:  # on every rank, so that they all raise if a package is missing
            sinks = [*choose.from_trainer(self._trainer()), *self._settings.sinks]
            sinks += [ConsoleSink()] if self._settings.console else []
            self._dispatcher = Dispatcher(sinks if self._attempts.is_main else [], self._notices)

    def reported_by(self, logs: Mapping[str, Any]) -> Result | None:
        """The evaluation that this log reports, if any. It may be the user's own, between a loop and its log."""
        if self.unlogged is None or not any(str(key).startswith(self.unlogged[0].values.prefix) for key in logs):
            return None
        return self.unlogged[0]

    def write(self, logs: Mapping[str, Any], result: Result | None, split: str = "train") -> Entry | None:
        """Put a log in the record. ``split`` is for one that ends no window."""
        if self.unlogged is not None and self.unlogged[0] is result:
            self.unlogged = None
        if (attempt := self._attempts.for_a_log()) is None:
            return None
        step = self._trainer().state.global_step if result is None else result.step
        entry = _entry(step, split, _as_json(logs, self._redacted), result)
        self._attempts.record.write(entry, evaluation_label(attempt, result.evaluation if result else None))
        return entry

    def write_unlogged(self) -> None:
        """The Trainer does not log a prediction, and a subclass may not log an evaluation."""
        if self.unlogged is not None:
            (result, metrics), epoch = self.unlogged, self._trainer().state.epoch
            self.send(self.write(metrics if epoch is None else {**metrics, "epoch": epoch}, result))

    def write_between_calls(self, logs: Mapping[str, Any]) -> None:
        try:
            self.send(self.write(logs, None))
        finally:
            self.close()

    def _redacted(self, text: str) -> str:
        """For text in a log, which a callback or ``compute_metrics`` may put there."""
        try:
            return Redactor(self._settings.redact)(text)
        except Exception as error:
            self._notices.warn("redact/log", f"redacting a log's text raised {type(error).__name__}; it is withheld.")
            return REDACTED

    def send(self, entry: Entry | None) -> None:
        if entry is not None and self._dispatcher is not None:
            self._dispatcher.send(entry)

    def wait_for_sinks(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.wait_for_shared_writers()

    def close(self) -> None:
        try:
            self.write_unlogged()
            self._attempts.close()
        finally:
            if self._dispatcher is not None:
                self._dispatcher.close()


def _entry(step: int, split: str, metrics: Mapping[str, Any], result: Result | None) -> Entry:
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
        if part is result.values and part.prefix not in ("", f"{part.split}_"):  # its keys do not spell its split
            prefixed = [key for key in (*metrics, *histograms) if key.startswith(part.prefix)]
            named |= {key: Key(part.split, key.removeprefix(part.prefix)) for key in prefixed}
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
        split=result.values.split,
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


def _as_json(value: Any, redact: Callable[[str], str], depth: int = 0) -> Any:
    """A log may hold anything. This gives JSON types, and of any other object its type's name."""
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) is str:
        return redact(value)
    if depth < 8 and isinstance(value, Mapping):
        return {str(key): _as_json(item, redact, depth + 1) for key, item in value.items()}
    if depth < 8 and isinstance(value, list | tuple):
        return [_as_json(item, redact, depth + 1) for item in value]
    if depth < 8 and callable(getattr(value, "tolist", None)):
        return _as_json(value.tolist(), redact, depth + 1)
    return f"<{type(value).__name__}>"
