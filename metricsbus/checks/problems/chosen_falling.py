"""DPO widens its margins by making nearly all the chosen completions less likely too."""

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem, Threshold
from metricsbus.checks.recent import Log, RecentLogs
from metricsbus.checks.series import best_run, divergence

_SHARE, _REWARD = 0.8, -0.1
_ADVICE = "adding the sft loss, a higher beta or a lower learning rate, and look for pairs whose sides are nearly alike"


def find(evidence: Evidence) -> Problem | None:
    if not evidence.setting.has_reference:
        raise CannotCheck("The run has no reference model.")
    rewards = evidence.need("chosen_reward", "the pairs' rewards")
    start, stop = best_run(_REWARD * rewards.count - rewards.total)
    if start == stop:
        return None
    step = int(rewards.first[start])
    below, reward = evidence.need("chosen_below", "the pairs' rewards").between(step), rewards[start:].mean
    if not (below.mean > _SHARE and reward < _REWARD and below.units * divergence(below.mean, 0.6) > 9):
        return None
    return Problem(
        "chosen_falling",
        step,
        _finding(below.mean, reward),
        _ADVICE,
        {"share": below.mean, "chosen_reward": reward},
        evidence.examples("true", step, order="{chosen_reward}"),
    )


def _finding(share: float, reward: float) -> str:
    return f"{share:.0%} of chosen completions are less likely than under the reference (reward {reward:.3g})"


def _are_below(recent: RecentLogs, log: Log, share: float) -> str | None:
    reward, key = log.get("rewards/chosen", 0.0), "pairs/chosen_below_reference"
    return _finding(log[key], reward) if reward < _REWARD and recent.holds(log, key, lambda x: x > share) else None


CHECK = Check("chosen_falling", find, ("pairs",), threshold=Threshold("chosen_falling", _SHARE, _are_below, _ADVICE))
