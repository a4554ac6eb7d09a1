"""Nearly all groups have their rewards all alike, and so give no gradient.

Small groups are often alike by chance, and so are those of a policy that has learned its task. Neither is a problem.
"""

import math

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import Check, Problem, Remark, Threshold
from metricsbus.checks.problems.reward_constant import never_varies
from metricsbus.checks.recent import Log, RecentLogs
from metricsbus.checks.series import high_stretch

_ADVICE = (
    "reading some completions: if they all game a reward, fix it; "
    "if they are all right or all wrong, use prompts nearer the model's level or larger groups"
)
_NEVER_ADVICE = "checking that the completions of a group differ, and that the reward functions read them"
#: Of groups of eight or more, at least this share should have different rewards.
_LEAST_MIXED = 0.2


def find(evidence: Evidence) -> Problem | Remark | None:
    varies = evidence.need_groups()
    if "reward" not in evidence.scales:
        return None
    if never_varies(evidence):
        finding = f"all {varies.units:,.0f} groups have their rewards alike, and so give no gradient"
        return Problem("no_signal", int(varies.first[0]), finding, _NEVER_ADVICE, {"share": 1.0})
    # On the same prompts, the share of mixed groups grows about as the logarithm of their size.
    mixed = _LEAST_MIXED * min(math.log(evidence.setting.group_size) / math.log(8), 1)
    if (stretch := high_stretch(varies.scaled(1, 0), 1 - mixed, 1 - mixed / 2)) is None:
        return None
    if evidence.has_converged(stretch.step, stretch.until):
        return Remark(
            f"From step {stretch.step}, {stretch.share:.0%} of the groups have their rewards alike, most of them near "
            "the highest reward. Harder prompts would teach more."
        )
    reward = evidence.get("reward").between(stretch.step, stretch.until).mean
    return Problem(
        "no_signal",
        stretch.step,
        _finding(stretch.share, reward),
        _ADVICE,
        {"share": stretch.share, "reward": reward},
        evidence.examples("abs({advantage}) < 1e-3", stretch.step, stretch.until),
        stretch.until,
    )


def _are_alike(recent: RecentLogs, log: Log, share: float) -> str | None:
    if not recent.holds(log, "frac_reward_zero_std", lambda value: value > share):
        return None
    return _finding(log["frac_reward_zero_std"], log.get("reward"))


def _finding(share: float, reward: float | None) -> str:
    seen = f"{share:.0%} of groups have all their rewards alike and so give no gradient"
    return seen if reward is None else f"{seen}, at a mean reward of {reward:.3g}"


CHECK = Check("no_signal", find, ("rollouts",), threshold=Threshold("no_signal", 0.8, _are_alike, _ADVICE))
