"""Watches the logged values for the usual ways a run goes wrong. All ranks see the same values, and so agree."""

from collections.abc import Collection, Mapping
from typing import Any

from metricsbus.measures.alert_rules import RULES, STEP, WATCHED, History, Log

THRESHOLDS = {"nonfinite": 0.0} | {name: rule.threshold for name, rule in RULES.items()}

_BROKEN_REWARDS = "checking what the reward functions return, and returning None where there is no reward"
_BROKEN_MODEL = "a lower learning rate or higher precision, and check the data for empty examples"
_MAX_QUOTE = 160


def thresholds_from(
    alerts: bool | Collection[str] | Mapping[str, float | None], stop_on: Collection[str]
) -> dict[str, float]:
    """The alerts that are on: all, none, those listed, or all with some thresholds changed or set to None."""
    if isinstance(alerts, bool):
        alerts = THRESHOLDS if alerts else ()
    elif isinstance(alerts, str) or not isinstance(alerts, Collection):
        raise TypeError(f"alerts is True, False, a list of names, or thresholds by name; got {alerts!r}.")
    for argument, names in (("alerts", alerts), ("stop_on", stop_on)):
        if unknown := [name for name in names if name not in THRESHOLDS]:
            raise ValueError(f"{argument}: there is no alert {unknown[0]!r}; the alerts are {', '.join(THRESHOLDS)}.")
    given = {**THRESHOLDS, **alerts} if isinstance(alerts, Mapping) else {name: THRESHOLDS[name] for name in alerts}
    on = {name: value for name, value in given.items() if value is not None}
    for name, value in on.items():
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"alerts: the threshold of {name!r} is a number, or None to turn it off; got {value!r}.")
    if silent := [name for name in stop_on if name not in on]:
        raise ValueError(f"stop_on names {silent[0]!r}, but that alert is turned off.")
    return on


class Alerts:
    def __init__(self, thresholds: Mapping[str, float], state: Mapping[str, Any] | None = None) -> None:
        self._thresholds = thresholds
        self._sent: list[str] = [] if state is None else list(state["fired"])
        self._history = History() if state is None else History.from_json(state)

    def state(self) -> dict[str, Any]:
        return {"fired": self._sent, **self._history.to_json()}

    def check(
        self, step: int, split: str, log: Log, evaluating: bool, highest_kl: Mapping[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Every alert that holds in this log, whose keys have no prefix. ``highest_kl`` is a row of its table."""
        found = {}
        limit = self._thresholds.get("nonfinite", float("inf"))
        counts = {key.removeprefix("nonfinite/"): n for key, n in log.items() if key.startswith("nonfinite/")}
        if broken := {key: count for key, count in counts.items() if count > limit}:
            key = next((key for key in ("reward", "loss") if key in broken), min(broken))
            evidence = f"{broken[key]:g} of the {split} values of {key} were NaN or infinite"
            found["nonfinite"] = (evidence, _BROKEN_REWARDS if key == "reward" else _BROKEN_MODEL)
        if not evaluating:
            self._history.add({key: x for key, x in log.items() if key.startswith(WATCHED)} | {STEP: step})
            for name, rule in RULES.items():
                if name in self._thresholds and (seen := rule.evidence(self._history, log, self._thresholds[name])):
                    found[name] = (seen, rule.advice)
        example = {}
        if "kl_spike" in found and highest_kl is not None:
            found["kl_spike"] = (f"{found['kl_spike'][0]}; {_quoted(highest_kl)}", found["kl_spike"][1])
            example = {"step": highest_kl["step"], "prompt_id": highest_kl["prompt_id"]}
        return [
            {"name": name, "message": f"At step {step}, {seen}; try {advice}."}
            | (example if name == "kl_spike" else {})
            for name, (seen, advice) in found.items()
        ]

    def unsent(self, alerts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Those that the run has not sent yet. They now count as sent."""
        new = [alert for alert in alerts if alert["name"] not in self._sent]
        self._sent += [alert["name"] for alert in new]
        return new


def _quoted(row: Mapping[str, Any]) -> str:
    text = str(row.get("completion", ""))
    shown = text if len(text) <= _MAX_QUOTE else f"{text[:_MAX_QUOTE]}..."
    return f"the highest was {row['kl']:.3g}, for this completion of step {row['step']}: {shown!r}"
