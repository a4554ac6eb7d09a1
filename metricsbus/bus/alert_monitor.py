"""What the user is told during a run: its alerts, and which completions count as right."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from metricsbus.bus import alert_evidence
from metricsbus.bus.config import end_tokens
from metricsbus.bus.dropped_pairs import dropped_pairs
from metricsbus.bus.result import SplitValues
from metricsbus.bus.settings import Settings
from metricsbus.checks.evidence import EVAL_KEYS, EvalScore, Setting
from metricsbus.checks.live import Alerts, LiveLog
from metricsbus.checks.recent import CORRECT, UNLOGGED
from metricsbus.common.notices import Notices
from metricsbus.common.weight_change import WeightChange
from metricsbus.observations.correct import deciding_function
from metricsbus.recording.samples import Row, highest_kl
from metricsbus.recording.statistics import Table


class AlertMonitor:
    def __init__(self, settings: Settings, is_main: bool) -> None:
        self._settings, self._is_main, self._notices = settings, is_main, Notices()
        self.alerts = Alerts(settings.thresholds)
        #: Known from the first training window that has examples.
        self._setting = Setting("other")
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
        if not self._settings.thresholds:
            return []
        try:
            log = self._add_window(trainer, values, table, rows, weights, trainer_log or {})
            holding = self.alerts.check(log, self._settings.stop_on)
        except Exception as error:
            self._notices.warn("alerts", f"a log could not be checked for alerts ({error!r}); training goes on.")
            return []
        new = self.alerts.unsent(holding)
        for alert in holding:
            stops = alert.stops and trainer.is_in_train
            if alert.fields in new or (stops and not trainer.control.should_training_stop):
                self._say(alert.fields["message"] + (" Stopping." if stops else ""))
            trainer.control.should_training_stop |= stops
        return new

    def _add_window(
        self,
        trainer: Any,
        values: SplitValues,
        table: Table,
        rows: Sequence[Row],
        weights: WeightChange | None,
        trainer_log: Mapping[str, Any],
    ) -> LiveLog:
        step, history, logs = trainer.state.global_step, self.alerts.history, values.logs
        states = {name: state for (name, column, _), state in table.by_name().items() if not column}
        hidden = {
            name: one.total / one.weight for name, one in states.items() if name.startswith(UNLOGGED) and one.weight
        }
        if values.prefix:
            key = EVAL_KEYS.get(self._setting.kind) or next((key for key in EVAL_KEYS.values() if key in logs), "")
            if key in logs and (error := f"{key}/stderr") in logs:
                history.add_eval_score(EvalScore(values.split, step, logs[key], logs[error], logs.counts[error]))
        elif step > (history.step or 0):
            if self._setting.kind == "other":
                self._setting = _setting_of(trainer, states, weights)
            if history.step is None:
                # A resume without our state has the trainer's earlier logs, and none of ours.
                history.has_start = not any("loss" in log for log in trainer.state.log_history)
            first = (history.step or 0) + 1 if history.step or history.has_start else step
            kind = self._setting.kind
            bins = alert_evidence.bins_of(states, kind, first, step)
            bins |= alert_evidence.logged_bins({**trainer_log, **logs}, first, step)
            history.add(step, bins, alert_evidence.moments_of(states, kind))
        return LiveLog(
            step=step,
            split=values.split,
            is_evaluation=bool(values.prefix),
            values={**logs, **hidden},
            setting=self._setting,
            nonfinite=logs.nonfinite,
            weights=weights,
            highest_kl=_with_highest_kl(rows),
        )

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


def _setting_of(trainer: Any, states: alert_evidence.States, weights: WeightChange | None) -> Setting:
    kind = alert_evidence.kind_of(states)
    dropped = dropped_pairs(trainer) if kind == "pairs" else None
    return Setting(
        kind=kind,
        args=vars(trainer.args),
        dtype=weights.dtype if weights else None,
        group_size=alert_evidence.group_size_of(states) or 1,
        rows=len(trainer.train_dataset) if dropped else None,
        dropped=dropped,
        end_tokens=end_tokens(trainer) if kind == "rollouts" else {},
        has_reference=alert_evidence.has_reference(states),
        correct=next((name.removeprefix(CORRECT) for name in states if name.startswith(CORRECT)), None),
    )


def _with_highest_kl(rows: Sequence[Row]) -> dict[str, Any] | None:
    row = highest_kl(rows) if rows else None
    if row is None or math.isnan(row.candidate.kl) or not row.origin:
        return None
    return {**row.cells, **row.origin, "kl": row.candidate.kl}
