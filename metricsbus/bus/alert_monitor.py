"""What the user is told during a run: its alerts, and which completions count as right."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from metricsbus.bus.result import SplitValues
from metricsbus.bus.settings import Settings
from metricsbus.common.weight_change import WeightChange
from metricsbus.measures.alert_rules import UNLOGGED
from metricsbus.measures.alerts import Alerts
from metricsbus.observations.correct import deciding_function
from metricsbus.recording.samples import Row, highest_kl
from metricsbus.recording.statistics import Table


class AlertMonitor:
    def __init__(self, settings: Settings, is_main: bool) -> None:
        self._settings, self._is_main = settings, is_main
        self.alerts = Alerts(settings.thresholds)
        self._has_told_rule = False

    def check(
        self,
        trainer: Any,
        values: SplitValues,
        table: Table,
        rows: Sequence[Row],
        weights: WeightChange | None = None,
        trainer_log: Mapping[str, Any] | None = None,
    ) -> list[dict[str, Any]]:
        """Gives the alerts that are new. All ranks see the same values, so they all stop or none does."""
        hidden = {
            name: state.value("mean") for (name, _, _), state in table.by_name().items() if name.startswith(UNLOGGED)
        }
        log = {**values.logs, **{name: mean for name, mean in hidden.items() if mean is not None}}
        for key in (*table.reductions, *values.replacing):
            if key.startswith("nonfinite/"):  # the user's own key, and no count of ours
                log.pop(key, None)
        evaluating = bool(values.prefix)
        holding = self.alerts.check(trainer.state.global_step, values.split, log, evaluating, _with_highest_kl(rows))
        new = self.alerts.unsent(holding)
        for alert in holding:
            stops = alert["name"] in self._settings.stop_on and trainer.is_in_train
            if alert in new or (stops and not trainer.control.should_training_stop):
                self._say(alert["message"] + " Stopping." * stops)
            trainer.control.should_training_stop |= stops
        return new

    def rule_for_right(self, functions: Mapping[str, Any]) -> str | None:
        """The reward function that says what is right. A user who has several and has not chosen is told, once."""
        deciding = deciding_function(self._settings.correct, functions)
        if self._settings.correct is None and len(functions) > 1 and not self._has_told_rule:
            what = "its total reward" if deciding is None else f"its reward from {deciding!r}"
            self._say(
                f"a completion counts as right, in pass_at_k and groups/*, when {what} is above 0. "
                f"To choose, pass MetricsBus(correct=...) with a function, or one of {', '.join(map(repr, functions))}."
            )
        self._has_told_rule = True
        return deciding

    def _say(self, message: str) -> None:
        if self._is_main:
            tqdm.write(f"metricsbus: {message}", file=sys.stderr)


def _with_highest_kl(rows: Sequence[Row]) -> dict[str, Any] | None:
    row = highest_kl(rows) if rows else None
    if row is None or math.isnan(row.candidate.kl) or not row.origin:
        return None
    return {**row.cells, **row.origin, "kl": row.candidate.kl}
