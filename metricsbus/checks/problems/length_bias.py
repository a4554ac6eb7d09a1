"""DPO's margin follows length, because the data prefers the longer or the shorter side.

While all log-probs rise, each further token earns reward, so the longer side wins without any bias. While they all
fall, the shorter does.
"""

import math

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import Check, Problem, Threshold
from metricsbus.checks.recent import Log, RecentLogs

_LIMIT = 0.7
_ADVICE = "pairs of like length, or the sigmoid_norm loss, which divides by length"
#: The correlation is taken over this many of the latest pairs, since margins that grow with time would blur it.
_PAIRS = 48


def find(evidence: Evidence) -> Problem | None:
    gaps = evidence.need("length_gap", "the pairs' lengths")
    late = gaps.tail(_PAIRS)
    step, r = int(late.first[0]), _correlation(evidence, int(late.first[0]), evidence.step)
    if not abs(r) > _LIMIT or late.units < _PAIRS / 2:
        return None
    sign = math.copysign(1, r)
    is_clear = (math.atanh(min(abs(r), 0.999)) - math.atanh(0.4)) * math.sqrt(late.units - 3) > 3
    data_prefers_it = sign * gaps.mean > 0.3 * math.sqrt(gaps.variance)
    both_drift = sign * evidence.get("rejected_reward" if r > 0 else "chosen_reward").between(step).mean > 0
    if not is_clear or not data_prefers_it or both_drift:
        return None
    while (earlier := gaps.between(0, step - 1).tail(_PAIRS)).units:
        if not sign * _correlation(evidence, int(earlier.first[0]), step - 1) > _LIMIT:
            break
        step = int(earlier.first[0])
    side = "longer" if r > 0 else "shorter"
    return Problem(
        "length_bias",
        step,
        f"{_finding(side, r)}, and the chosen side is {side} by {abs(gaps.mean):.3g} tokens on average",
        _ADVICE,
        {"correlation": r, "length_gap": gaps.mean},
        evidence.examples("true", step, order="{margin} DESC"),
    )


def _correlation(evidence: Evidence, first: int, last: int) -> float:
    """Pearson's r, from var(x + y) = var(x) + var(y) + 2 cov(x, y)."""
    x, y, both = (
        evidence.get(name).between(first, last).variance for name in ("margin", "length_gap", "margin_plus_gap")
    )
    return (both - x - y) / (2 * math.sqrt(x * y)) if x > 1e-12 and y > 1e-12 else math.nan


def _finding(side: str, r: float) -> str:
    return f"the margin follows length, in favour of the {side} answer (r = {r:.2f})"


def _follows_length(recent: RecentLogs, log: Log, limit: float) -> str | None:
    key = "pairs/margin_length_correlation"
    shorter = log.get("rewards/chosen", 0.0) >= 0 and recent.holds(log, key, lambda r: r < -limit)
    if shorter or recent.holds(log, key, lambda r: r > limit):
        return _finding("shorter" if shorter else "longer", log[key])
    return None


CHECK = Check("length_bias", find, ("pairs",), threshold=Threshold("length_bias", _LIMIT, _follows_length, _ADVICE))
