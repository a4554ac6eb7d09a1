"""Watches the logged values for the usual ways a run goes wrong. All ranks see the same values, and so agree."""

import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

#: A level must hold for this many logs in a row, so that one noisy window raises nothing.
PATIENCE = 3
HISTORY = 20

Log = Mapping[str, float]


@dataclass(frozen=True)
class Rule:
    threshold: float
    key: str
    #: The evidence, or None: from the key's recent values, its first one, the whole log and the threshold.
    evidence: Callable[[Sequence[float], float, Log, float], str | None]
    advice: str


def _holds(values: Sequence[float], test: Callable[[float], bool]) -> bool:
    return len(values) >= PATIENCE and all(map(test, values[-PATIENCE:]))


def _entropy_collapse(values: Sequence[float], first: float, log: Log, share: float) -> str | None:
    # Only a policy that samples needs entropy; in DPO or SFT a fall is the aim.
    if "reward" in log and _holds(values, lambda value: value < share * first):
        return f"entropy has collapsed from {first:.3g} to {values[-1]:.3g}"
    return None


def _kl_spike(values: Sequence[float], first: float, log: Log, times: float) -> str | None:
    # KL starts at 0, so any rise is a large multiple at first.
    if "reward" in log and len(values) > PATIENCE:
        usual = statistics.median(values[:-1])
        if values[-1] > times * max(usual, values[-2], 0.01):
            return f"KL to the reference jumped to {values[-1]:.3g} from a recent median of {usual:.3g}"
    return None


def _no_signal(values: Sequence[float], first: float, log: Log, share: float) -> str | None:
    if _holds(values, lambda value: value > share):
        return f"{values[-1]:.0%} of groups have all their rewards alike and so give no gradient"
    return None


def _truncation(values: Sequence[float], first: float, log: Log, rise: float) -> str | None:
    before = min(first, statistics.median(values))
    if _holds(values, lambda value: value > before + rise):
        return f"the share of truncated completions has risen from {before:.0%} to {values[-1]:.0%}"
    return None


def _sampler_mismatch(values: Sequence[float], first: float, log: Log, kl: float) -> str | None:
    if _holds(values, lambda value: value > kl):
        return f"the sampler's log-probs differ from the trainer's by a KL of {values[-1]:.3g} a token"
    return None


def _chosen_falling(values: Sequence[float], first: float, log: Log, share: float) -> str | None:
    reward = log.get("rewards/chosen", 0.0)
    if reward < -0.1 and _holds(values, lambda value: value > share):
        return f"{values[-1]:.0%} of chosen completions are less likely than under the reference (reward {reward:.3g})"
    return None


RULES = {
    "entropy_collapse": Rule(0.1, "entropy", _entropy_collapse, "a lower learning rate or a higher epsilon_high"),
    "kl_spike": Rule(10.0, "kl", _kl_spike, "a lower learning rate, a higher beta or fewer iterations a rollout"),
    "no_signal": Rule(
        0.8, "frac_reward_zero_std", _no_signal, "prompts nearer the model's level, larger groups or a finer reward"
    ),
    "truncation": Rule(0.25, "completions/clipped_ratio", _truncation, "a higher length cap or a length penalty"),
    "sampler_mismatch": Rule(
        0.02, "sampler/kl", _sampler_mismatch, "checking the weight sync, the temperature and the server's precision"
    ),
    "chosen_falling": Rule(
        0.8, "pairs/chosen_below_reference", _chosen_falling, "adding the sft loss, a higher beta or a lower rate"
    ),
}
THRESHOLDS = {"nonfinite": 0.0} | {name: rule.threshold for name, rule in RULES.items()}


def thresholds_from(alerts: bool | Mapping[str, float | None], stop_on: Collection[str]) -> dict[str, float]:
    """The alerts that are on, checked."""
    given = alerts if isinstance(alerts, Mapping) else dict.fromkeys(() if alerts else THRESHOLDS)
    if unknown := [name for name in (*given, *stop_on) if name not in THRESHOLDS]:
        raise ValueError(f"there is no alert {unknown[0]!r}; the alerts are {', '.join(THRESHOLDS)}.")
    on = {name: value for name, value in {**THRESHOLDS, **given}.items() if value is not None}
    for name, value in on.items():
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"the threshold of {name!r} is a number, or None to turn it off; got {value!r}.")
    if silent := [name for name in stop_on if name not in on]:
        raise ValueError(f"stop_on names {silent[0]!r}, but that alert is turned off.")
    return on


class Alerts:
    def __init__(self, thresholds: Mapping[str, float], state: Mapping[str, Any] | None = None) -> None:
        self.thresholds = thresholds
        state = state or {"fired": [], "first": {}, "recent": {}}
        self._fired: list[str] = list(state["fired"])
        self._first = {key: float(value) for key, value in state["first"].items()}
        self._recent = {key: [float(value) for value in values] for key, values in state["recent"].items()}

    def state(self) -> dict[str, Any]:
        return {"fired": self._fired, "first": self._first, "recent": self._recent}

    def check(self, step: int, split: str, log: Log) -> list[dict[str, str]]:
        """The alerts that this log raises for the first time. Its keys have no prefix."""
        found = {}
        limit = self.thresholds.get("nonfinite", float("inf"))
        if broken := {key[10:]: n for key, n in log.items() if key.startswith("nonfinite/") and n > limit}:
            key = "loss" if "loss" in broken else min(broken)
            evidence = f"{broken[key]:g} of the {split} values of {key} were NaN or infinite"
            found["nonfinite"] = (evidence, "a lower learning rate or higher precision, and check the rewards and data")
        for name, rule in RULES.items() if split == "train" else ():
            if rule.key in log:
                first = self._first.setdefault(rule.key, log[rule.key])
                values = self._recent[rule.key] = [*self._recent.get(rule.key, ())[1 - HISTORY :], log[rule.key]]
                if name in self.thresholds and (seen := rule.evidence(values, first, log, self.thresholds[name])):
                    found[name] = (seen, rule.advice)
        new = [name for name in found if name not in self._fired]
        self._fired += new
        return [{"name": name, "message": f"At step {step}, {found[name][0]}; try {found[name][1]}."} for name in new]
