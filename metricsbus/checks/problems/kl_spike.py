"""KL to the reference jumped within a step or two."""

import statistics

import numpy as np

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem, Threshold, steps_before
from metricsbus.checks.recent import HISTORY, PATIENCE, Log, RecentLogs

_TIMES = 10.0
#: KL starts at 0, so any rise is a large multiple at first.
_FLOOR = 0.01
#: One unlikely token can give a completion any KL. So a spike must show in most of this many prompts.
_PROMPTS = 4
_ADVICE = "a lower learning rate, a higher beta or fewer iterations a rollout"


def find(evidence: Evidence) -> Problem | None:
    if not len(kl := evidence.get("kl")):
        raise CannotCheck("The run has no KL, which takes a beta above 0.")
    means = kl.means
    for index in np.flatnonzero(means[1:] > _TIMES * np.maximum(means[:-1], _FLOOR)) + 1:
        earlier = kl[max(index - HISTORY, 0) : index]
        usual = max(float(np.median(earlier.means)), earlier.tail(4 * _PROMPTS).mean)
        spike = kl[index:].head(_PROMPTS)
        step, typical = int(spike.first[0]), spike.means.min()
        if evidence.stored is not None:
            units = evidence.stored.units
            typical = np.nanquantile(units["kl"][(units["step"] >= step) & (units["step"] <= spike.last[-1])], 0.4)
        if index >= PATIENCE and spike.units >= _PROMPTS and typical > _TIMES * max(usual, _FLOOR):
            later = kl[index + 1 :]
            is_back = later.means < _TIMES * max(usual, _FLOOR) / 2
            until = int(kl.last[index + int(is_back.argmax())]) if is_back.any() else None
            return Problem(
                "kl_spike",
                step,
                f"KL to the reference jumped to {means[index]:.3g} from {usual:.3g} just before",
                _ADVICE,
                {"kl": float(means[index]), "usual": usual},
                evidence.examples("true", step, step, "{kl} DESC"),
                until,
                good_steps=steps_before(step - 1) if until is None else (),
            )
    return None


def _has_jumped(recent: RecentLogs, log: Log, times: float) -> str | None:
    # The logs of a reused rollout have no reward, so look for one in any log.
    if "reward" in recent.first and "kl" in log and len(values := recent.recent["kl"]) > PATIENCE:
        usual = statistics.median(values[:-1])
        if values[-1] > times * max(usual, values[-2], _FLOOR):
            return f"KL to the reference jumped to {values[-1]:.3g} from a recent median of {usual:.3g}"
    return None


CHECK = Check(
    "kl_spike",
    find,
    ("rollouts",),
    is_live=False,
    threshold=Threshold("kl_spike", _TIMES, _has_jumped, _ADVICE, needs_support=False),
)
