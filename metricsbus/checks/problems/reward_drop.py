"""The reward fell over a stretch of steps, whether or not it came back. It stands alone when the policy is intact."""

import math
import statistics

import numpy as np

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.falls import Fall
from metricsbus.checks.problem import Check, Problem, Remark, Threshold, steps_before
from metricsbus.checks.recent import STEP, Log, RecentLogs


def find(evidence: Evidence) -> Problem | Remark | None:
    evidence.need("reward", "the rewards")
    if (fall := evidence.reward_fall) is None:
        return None
    is_pairs = evidence.setting.kind == "pairs" and evidence.scales["reward"][:2] == (0, 1)
    what = "the share of pairs whose chosen side wins" if is_pairs else "the reward"
    finding = f"{what} fell from {fall.before:.3g} to {fall.during:.3g}"
    if fall.until is not None:
        finding += ", and then came back"
    for label, words in (("prompt", "prompts"), ("slice", "sources")):
        if _is_due_to(evidence, fall, label):
            return Remark(f"At step {fall.step} {finding}, but only because {words} came up that always score lower.")
    if function := _function_behind(evidence, fall):
        finding += f", most of all through {function!r}"
    advice = "reading the examples of those steps for wrong labels or harder prompts"
    if not is_pairs:
        advice += ", and check whether a reward function or a service that it calls changed then"
    if evidence.arg("shuffle_dataset") is False:
        advice += "; the dataset is not shuffled, so its order may be the reason"
    return Problem(
        "reward_drop",
        fall.step,
        finding,
        advice,
        {"before": fall.before, "during": fall.during, "standard_errors": fall.errors, "function": function},
        evidence.examples("true", fall.step, fall.until, "coalesce({reward}, {margin}), step"),
        fall.until,
        good_steps=steps_before(fall.step) if fall.until is None else (),
        explains=("no_signal", "entropy_collapse", "chosen_falling", *(() if fall.until else ["eval_falling"])),
    )


def _is_due_to(evidence: Evidence, fall: Fall, label: str) -> bool:
    """Whether the same prompts, or the same sources, score about as low outside the stretch."""
    if evidence.stored is None:
        return False
    units = evidence.stored.units
    known = np.isfinite(units["reward"])
    steps, rewards = units["step"][known], units["reward"][known]
    inside = (steps >= fall.step) & (steps <= (fall.until or math.inf))
    labels, index = np.unique(units[label][known], return_inverse=True)
    # Outside is the time before the stretch, and after it if it came back.
    outside = ~inside & ((steps >= fall.since) | (fall.until is not None))
    counts, totals = (np.bincount(index[outside], weights, len(labels)) for weights in (None, rewards[outside]))
    comparable = inside & (counts[index] > 0)
    if comparable.sum() < inside.sum() / 2:
        return label == "slice"
    gaps = totals[index[comparable]] / counts[index[comparable]] - rewards[comparable]
    return len(labels) > 1 and gaps.mean() < (fall.before - fall.during) / 3


def _function_behind(evidence: Evidence, fall: Fall) -> str | None:
    falls = {
        name: paid.between(fall.since, fall.step - 1).mean - paid.between(fall.step, fall.until).mean
        for name, paid in evidence.named("paid/").items()
    }
    falls = {name: size for name, size in falls.items() if size > 0}
    return max(falls, key=falls.__getitem__) if falls and len(evidence.named("paid/")) > 1 else None


def _has_collapsed(recent: RecentLogs, log: Log, share: float) -> str | None:
    if not recent.has_fallen(log, "reward", share):
        return None
    then = recent.best["reward"]
    before, now = statistics.fmean(then["reward"]), recent.latest("reward")
    # A reward whose mean is near 0 can lose any share of that by chance.
    if before - now < statistics.fmean(then.get("reward_std", [0.0])) / 2:
        return None
    return f"the reward has collapsed to {now:.3g}, from {before:.3g} at step {then[STEP][-1]:.0f}"


_COLLAPSE_ADVICE = "checking the reward functions, then an earlier checkpoint with a lower learning rate"
CHECK = Check(
    "reward_drop",
    find,
    ("rollouts", "pairs"),
    threshold=Threshold("reward_collapse", 0.7, _has_collapsed, _COLLAPSE_ADVICE),
)
