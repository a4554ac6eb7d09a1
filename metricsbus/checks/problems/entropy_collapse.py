"""The policy has stopped exploring before it has learned its task."""

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import Check, Problem, Threshold, steps_before
from metricsbus.checks.recent import Log, RecentLogs
from metricsbus.checks.series import best_run

_SHARE = 0.1
_ADVICE = "metricsbus explain to see what is being paid for, a lower learning rate or a higher epsilon_high"


def find(evidence: Evidence) -> Problem | None:
    entropy = evidence.need("entropy", "the policy's entropy")
    first = entropy.head(8).mean
    start, stop = best_run(_SHARE * first * entropy.count - entropy.total)
    low = entropy[start:]
    if not low.mean < _SHARE * first or stop == start or low.units < 12 or low.last[-1] - low.first[0] < 2:
        return None
    if evidence.has_converged(step := int(low.first[0])):
        return None
    return Problem(
        "entropy_collapse",
        step,
        f"entropy has collapsed from {first:.3g} to {low.mean:.3g}",
        _ADVICE,
        {"before": first, "after": low.mean},
        evidence.examples("true", step),
        good_steps=steps_before(step - 1),
        explains=("no_signal",),
    )


def _has_collapsed(recent: RecentLogs, log: Log, share: float) -> str | None:
    # Only a policy that samples needs entropy; in DPO or SFT a fall is the aim.
    if "reward" in log and recent.holds(log, "entropy", lambda value: value < share * recent.first["entropy"]):
        return f"entropy has collapsed from {recent.first['entropy']:.3g} to {log['entropy']:.3g}"
    return None


CHECK = Check(
    "entropy_collapse", find, ("rollouts",), threshold=Threshold("entropy_collapse", _SHARE, _has_collapsed, _ADVICE)
)
