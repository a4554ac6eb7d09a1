"""Right answers become rarer while the total reward rises: the model trades them for another reward."""

import statistics

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.falls import find_fall
from metricsbus.checks.problem import CannotCheck, Check, Problem, Threshold, steps_before
from metricsbus.checks.recent import CORRECT, PAID, STEP, Log, RecentLogs

_ADVICE = "metricsbus explain to see what is being paid for, and a lower weight for that reward"


def find(evidence: Evidence) -> Problem | None:
    if "right" not in evidence.scales:
        if len(evidence.named("paid/")) > 1:
            raise CannotCheck(
                "No reward function is known to say what is right; name one with MetricsBus(correct=...)."
            )
        return None
    if (fall := find_fall(evidence.get("right"), evidence.scales["right"])) is None or fall.until is not None:
        return None

    def change(name: str) -> tuple[float, float]:
        return evidence.get(name).between(fall.since, fall.step - 1).mean, evidence.get(name).between(fall.step).mean

    before, after = change("reward")
    rises = {
        name: now - then for name in evidence.named("paid/") for then, now in [change(f"paid/{name}")] if now > then
    }
    if not after > before or not rises:
        return None
    function, name = max(rises, key=rises.__getitem__), evidence.setting.correct
    return Problem(
        "correct_falling",
        fall.step,
        _finding(before, after, fall.step - 1, function, name, fall.before, fall.during),
        _ADVICE,
        {"function": function, "right_before": fall.before, "right_after": fall.during},
        evidence.examples("{correct} = 0", fall.step, order="{reward} DESC"),
        good_steps=steps_before(fall.step - 1),
        # The total rose, so completions that grow past the cap are paid for it, and a higher cap is no fix.
        explains=("truncation", "eval_falling", "entropy_collapse", "no_signal", "kl_spike"),
    )


def _finding(before: float, after: float, step: float, function: str, name: str | None, then: float, now: float) -> str:
    return (
        f"the reward has risen from {before:.3g} to {after:.3g} since step {step:.0f}, most of all through "
        f"{function!r}, while {repr(name) if name else 'the share of right answers'} fell from {then:.3g} to {now:.3g}"
    )


def _has_traded(recent: RecentLogs, log: Log, share: float) -> str | None:
    key = next((key for key in log if key.startswith(CORRECT)), None)
    if key is None or "reward" not in log or not recent.has_fallen(log, key, share):
        return None
    then = {watched: statistics.fmean(values) for watched, values in recent.best[key].items()}
    rises = {paid.removeprefix(PAID): recent.latest(paid) - then[paid] for paid in then if paid.startswith(PAID)}
    if not rises or recent.latest("reward") <= then.get("reward", float("inf")):
        return None
    step, function = recent.best[key][STEP][-1], max(rises, key=rises.__getitem__)
    name = key.removeprefix(CORRECT)
    return _finding(then["reward"], recent.latest("reward"), step, function, name, then[key], recent.latest(key))


CHECK = Check("correct_falling", find, ("rollouts",), threshold=Threshold("correct_falling", 0.5, _has_traded, _ADVICE))
