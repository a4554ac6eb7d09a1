"""Where a finished window goes: the alerts, the record and then the sinks."""

import math
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from metricsbus.bus.settings import Settings
from metricsbus.entry import Entry
from metricsbus.measures.alerts import Alerts
from metricsbus.notices import Notices
from metricsbus.recording.cells import plain
from metricsbus.recording.logs import Logs
from metricsbus.sinks import choose
from metricsbus.sinks.console import ConsoleSink
from metricsbus.sinks.dispatch import Guarded
from metricsbus.sinks.record import Record

#: The Trainer's own keys. The training loss is among them because the optimizer saw that one.
_TRAINERS_OWN = frozenset({"loss", "epoch", "step", "grad_norm", "learning_rate"})


@dataclass
class Result:
    split: str
    evaluating: bool
    logs: Logs
    #: TRL's own values.
    audit: dict[str, float]
    #: After the last of several eval sets: their common prefix, and their values together.
    pooled: tuple[str, Logs] | None = None
    alerts: list[dict[str, str]] = field(default_factory=list)

    @property
    def prefix(self) -> str:
        return f"{self.split}_" if self.evaluating else ""

    def parts(self) -> list[tuple[str, Logs]]:
        return [*([(f"{self.pooled[0]}_", self.pooled[1])] if self.pooled else []), (self.prefix, self.logs)]

    def values(self) -> dict[str, float]:
        ours = {prefix + key: value for prefix, logs in self.parts() for key, value in logs.items()}
        return ours | {self.prefix + key: value for key, value in self.audit.items()}


class Outputs:
    def __init__(self, trainer: Any, settings: Settings, notices: Notices) -> None:
        self._trainer, self._settings, self._notices = trainer, settings, notices
        self.active: bool = trainer.is_world_process_zero()
        self.alerts = Alerts(settings.thresholds)
        self._record = Record(trainer.args.output_dir, notices)
        self._sinks: list[Guarded] | None = None

    def open(self) -> None:
        if self._sinks is None:
            sinks = [*choose.from_trainer(self._trainer), *self._settings.sinks]
            sinks += [ConsoleSink()] if self._settings.console else []
            self._sinks = [Guarded(sink, self._notices) for sink in sinks if self.active]

    def close(self) -> None:
        self._record.close()
        for sink in self._sinks or ():
            sink.close()

    def rewind(self, step: int | None, until: float = math.inf) -> None:
        """Make the record end at a checkpoint, or with no step, begin it afresh."""
        if self.active:
            self._record.start() if step is None else self._record.rewind(step, until)

    def checked(self, result: Result) -> Result:
        """Raise the result's alerts, on every rank alike."""
        for key in () if result.evaluating else _TRAINERS_OWN & result.logs.keys():
            if key != "loss":
                self._notices.warn(f"taken/{key}", f"{key!r} is the Trainer's own key; record yours under another.")
            del result.logs[key], result.logs.counts[key]
        result.alerts = self.alerts.check(self._trainer.state.global_step, result.split, result.logs)
        for alert in result.alerts:
            stops = alert["name"] in self._settings.stop_on
            self._trainer.control.should_training_stop |= stops
            if self.active:
                tqdm.write(f"metricsbus: {alert['message']}{' Stopping.' * stops}", file=sys.stderr)
        return result

    def write(self, split: str, logs: Mapping[str, Any], result: Result | None = None) -> Entry | None:
        if not self.active:
            return None
        state = self._trainer.state
        metrics = plain(dict(logs)) | ({} if state.epoch is None else {"epoch": state.epoch})
        counts, exactness = {}, dict.fromkeys(metrics, "trainer")
        histograms: dict[str, Any] = {}
        for prefix, ours in result.parts() if result is not None else ():
            histograms |= {prefix + key: histogram for key, histogram in ours.histograms.items()}
            for key, count in ours.counts.items():
                if metrics.get(prefix + key) == ours[key]:  # a subclass's log() may have changed or dropped it
                    counts[prefix + key] = count
                    exactness[prefix + key] = "re-weighted" if key in ours.reweighted else "exact"
        entry = Entry(
            step=state.global_step,
            split=split if result is None else result.split,
            time=time.time(),
            metrics=metrics,
            counts=counts,
            exactness=exactness,
            histograms=histograms,
            samples=() if result is None else result.logs.samples,
            alerts=() if result is None else result.alerts,
        )
        self._record.write(entry)
        return entry

    def send(self, entry: Entry | None) -> None:
        if entry is not None:
            for sink in self._sinks or ():
                sink.write(entry)
