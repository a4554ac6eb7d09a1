"""The alerts of a run that is training. All ranks see the same merged values, and so agree.

They come from the same checks as the verdict on a record. Some names also have a threshold on the logged values. That
alone decides ``stop_on`` for such a name, and whether it is raised if the user has changed the threshold.
"""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from metricsbus.checks.catalog import CHECKS, Findings, run_checks
from metricsbus.checks.evidence import Setting
from metricsbus.checks.history import History
from metricsbus.checks.problem import Problem
from metricsbus.checks.problems import nonfinite
from metricsbus.checks.recent import Log, RecentLogs
from metricsbus.checks.series import FIRST_STEPS
from metricsbus.common.notices import MetricsBusWarning
from metricsbus.common.weight_change import WeightChange

_WITH_THRESHOLD = {check.threshold.name: check for check in CHECKS if check.threshold}
#: By name, for the alerts that have one.
THRESHOLDS = {"nonfinite": 0.0} | {check.threshold.name: check.threshold.default for check in CHECKS if check.threshold}
NAMES = tuple(dict.fromkeys([*THRESHOLDS, *(check.name for check in CHECKS)]))
#: These need the examples or the whole record.
ONLY_IN_CHECK = tuple(check.name for check in CHECKS if not check.is_live and check.name not in THRESHOLDS)
#: The checks run at most once in this many steps, unless a threshold is crossed.
_EVERY = 5
_MAX_QUOTE = 160


def thresholds_from(
    alerts: bool | Collection[str] | Mapping[str, float | None], stop_on: Collection[str]
) -> dict[str, float]:
    """The alerts that are on: all, none, those listed, or all with some thresholds changed or set to None.

    An alert that has no threshold has 0.
    """
    if isinstance(alerts, bool):
        alerts = NAMES if alerts else ()
    elif isinstance(alerts, str) or not isinstance(alerts, Collection):
        raise TypeError(f"alerts is True, False, a list of names, or thresholds by name; got {alerts!r}.")
    for argument, names in (("alerts", alerts), ("stop_on", stop_on)):
        if unknown := [name for name in names if name not in NAMES]:
            raise ValueError(f"{argument}: there is no alert {unknown[0]!r}; the alerts are {', '.join(NAMES)}.")
    changed = alerts if isinstance(alerts, Mapping) else {}
    for name, value in changed.items():
        if value is not None and name not in THRESHOLDS:
            raise TypeError(f"alerts: {name!r} has no threshold, and None turns it off; got {value!r}.")
        if isinstance(value, bool) or not isinstance(value, int | float | None):
            raise TypeError(f"alerts: the threshold of {name!r} is a number, or None to turn it off; got {value!r}.")
    given = {name: THRESHOLDS.get(name, 0.0) for name in (NAMES if isinstance(alerts, Mapping) else alerts)}
    on = {name: value for name, value in {**given, **changed}.items() if value is not None}
    if silent := [name for name in stop_on if name not in on]:
        raise ValueError(f"stop_on names {silent[0]!r}, but that alert is turned off.")
    if never := [name for name in stop_on if name in ONLY_IN_CHECK]:
        message = f"metricsbus: only `metricsbus check` finds {', '.join(never)}, so stop_on cannot stop on that."
        warnings.warn(message, MetricsBusWarning, stacklevel=3)
    return on


@dataclass(frozen=True)
class LiveLog:
    """One log, whose window is already in the history."""

    step: int
    split: str
    is_evaluation: bool
    #: Without a prefix, and with the statistics in ``recent.UNLOGGED``.
    values: Log
    setting: Setting
    #: For each key that had any: how many of its values were NaN or infinite.
    nonfinite: Mapping[str, float] = field(default_factory=dict)
    weights: WeightChange | None = None
    #: The row of its table with the highest KL.
    highest_kl: Mapping[str, Any] | None = None


class Alert(NamedTuple):
    #: As it is recorded.
    fields: dict[str, Any]
    stops: bool


class Alerts:
    def __init__(self, thresholds: Mapping[str, float], state: Mapping[str, Any] | None = None) -> None:
        self._thresholds = thresholds
        self._sent: list[str] = [] if state is None else list(state["fired"])
        self._recent = RecentLogs() if state is None else RecentLogs.from_json(state)
        self.history = History.from_json(state["history"]) if state and "history" in state else History()
        self._checked_at = 0 if state is None else int(state.get("checked_at", 0))

    def state(self) -> dict[str, Any]:
        return {
            "fired": self._sent,
            "checked_at": self._checked_at,
            "history": self.history.to_json(),
            **self._recent.to_json(),
        }

    def check(self, log: LiveLog, stop_on: Collection[str] = ()) -> list[Alert]:
        """Every alert that holds in this log, causes first."""
        if not self._thresholds:
            return []
        crossed = self._crossed(log)
        is_due = log.step >= max(FIRST_STEPS, self._checked_at + _EVERY)
        findings = Findings()
        if is_due or log.is_evaluation or crossed.keys() - self._sent:
            self._checked_at = log.step if is_due and not log.is_evaluation else self._checked_at
            live = (check for check in CHECKS if check.is_live and check.name != "nonfinite")
            findings = run_checks(self.history.evidence(log.setting, log.step, log.weights), live)

        alerts = self._nonfinite(log, stop_on)
        # Then all else that follows is its symptom.
        is_broken = bool(log.weights and log.weights.nonfinite)
        for cause, symptoms in findings.causes if not is_broken else ():
            # Faults from the start wait for enough steps, unless a symptom of theirs is about to be raised. Until
            # then no_signal says all that is known of reward_constant.
            has_symptom = any(_WITH_THRESHOLD[name].name in cause.explains for name in crossed)
            is_ready = log.step >= FIRST_STEPS or (has_symptom and cause.name != "reward_constant")
            if cause.name == "eval_falling" or (is_ready and not log.is_evaluation):
                asked_for = [one for one in symptoms if one.name in stop_on and one.name not in THRESHOLDS]
                alerts += [
                    self._of(one, log, stop_on) for one in (cause, *asked_for) if self._is_raised(one, log, crossed)
                ]
        for name, seen in crossed.items():
            if (alert := self._of_threshold(name, seen, log, findings, name in stop_on)) is not None:
                alerts.append(alert)
        return alerts

    def unsent(self, alerts: Collection[Alert]) -> list[dict[str, Any]]:
        """Those that the run has not sent yet. They now count as sent."""
        new = [alert.fields for alert in alerts if alert.fields["name"] not in self._sent]
        self._sent += [fields["name"] for fields in new]
        return new

    def _crossed(self, log: LiveLog) -> dict[str, str]:
        """What each threshold that is crossed has seen."""
        if log.is_evaluation:
            return {}
        self._recent.add(log.step, log.values)
        crossed = {}
        for name in [name for name in _WITH_THRESHOLD if name in self._thresholds]:
            threshold = _WITH_THRESHOLD[name].threshold
            assert threshold is not None
            if seen := threshold.crossed(self._recent, log.values, self._thresholds[name]):
                crossed[name] = seen
        return crossed

    def _nonfinite(self, log: LiveLog, stop_on: Collection[str]) -> list[Alert]:
        if (limit := self._thresholds.get("nonfinite")) is None:
            return []
        if broken := {key: count for key, count in log.nonfinite.items() if count > limit}:
            key = next((key for key in ("reward", "loss") if key in broken), min(broken))
            seen = f"{broken[key]:g} of the {log.split} values of {key} were NaN or infinite"
            advice = nonfinite.advice_for(key, log.setting.dtype)
            return [Alert(_fields("nonfinite", log.step, seen, advice), "nonfinite" in stop_on)]
        if log.weights and log.weights.nonfinite and not limit:
            seen = f"the {log.weights.dtype} weights have turned NaN or infinite"
            return [Alert(_fields("nonfinite", log.step, seen, nonfinite.advice_for("loss", log.weights.dtype)), False)]
        return []

    def _is_raised(self, problem: Problem, log: LiveLog, crossed: Collection[str]) -> bool:
        """A crossed threshold raises the name by itself, and a changed one is all that raises it."""
        if problem.name in crossed or self._thresholds.get(problem.name) != THRESHOLDS.get(problem.name, 0.0):
            return False
        # Only the examples can show that a fall is due to the dataset's order.
        return problem.name != "reward_drop" or log.setting.args.get("shuffle_dataset") is not False

    def _of(self, problem: Problem, log: LiveLog, stop_on: Collection[str]) -> Alert:
        since = f" (since step {problem.step})" if 1 < problem.step < log.step else ""
        stops = problem.name in stop_on and problem.name not in THRESHOLDS
        return Alert(_fields(problem.name, log.step, problem.finding + since, problem.advice), stops)

    def _of_threshold(self, name: str, seen: str, log: LiveLog, findings: Findings, stops: bool) -> Alert | None:
        check = _WITH_THRESHOLD[name]
        assert check.threshold is not None
        explaining = (one for one, _ in findings.causes if check.name in one.explains and one.until is None)
        advice, cause = check.threshold.advice, findings.cause_of(check.name) or next(explaining, None)
        # A user who has listed only alerts with thresholds gets those thresholds.
        is_listed = self._thresholds.keys() <= THRESHOLDS.keys()
        is_asked_for = stops or is_listed or self._thresholds[name] != check.threshold.default
        if cause is None and check.threshold.needs_support and not is_asked_for:
            return None
        example = {}
        if name == "kl_spike" and log.highest_kl is not None:
            seen += f"; {_quoted(log.highest_kl)}"
            example = {key: log.highest_kl[key] for key in ("step", "prompt_id", "example_id") if key in log.highest_kl}
        if log.weights and log.weights.nonfinite:
            seen, advice = f"{seen}, which follows from nonfinite", nonfinite.advice_for("loss", log.weights.dtype)
        elif cause is not None and check.threshold.needs_support:
            advice = cause.advice
            seen += "" if cause.name == check.name else f", which follows from {cause.name}"
        # An alert about one example has that example's step, also in its message.
        return Alert(_fields(name, example.get("step", log.step), seen, advice) | example, stops)


def _fields(name: str, step: int, seen: str, advice: str) -> dict[str, Any]:
    return {"name": name, "message": f"At step {step}, {seen}; try {advice}."}


def _quoted(row: Mapping[str, Any]) -> str:
    text = str(row.get("completion", ""))
    shown = text if len(text) <= _MAX_QUOTE else f"{text[:_MAX_QUOTE]}..."
    return f"the highest was {row['kl']:.3g}, for this completion of step {row['step']}: {shown!r}"
