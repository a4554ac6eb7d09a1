"""Completions differ, but the total reward never does within a group."""

import math

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem

#: A few groups are all alike by chance. Training looks again at every log, and so asks for more.
_CHANCE, _CHANCE_IN_TRAINING = 0.01, 0.005


def chance_all_alike(group_size: float) -> float:
    """For right or wrong answers to prompts that are mostly easy or hard: 0.75 for two, and 0.39 for eight.

    It is the mean of p^n + (1 - p)^n when p has the arcsine distribution.
    """
    return 2 * math.exp(math.lgamma(group_size + 0.5) - math.lgamma(group_size + 1)) / math.sqrt(math.pi)


def never_varies(evidence: Evidence) -> bool:
    """Whether no group has had different rewards, in more groups than chance explains."""
    varies = evidence.need_groups()
    chance = chance_all_alike(evidence.setting.group_size) ** varies.units
    return varies.mean == 0 and chance < (_CHANCE_IN_TRAINING if evidence.run is None else _CHANCE)


def find(evidence: Evidence) -> Problem | None:
    varies = evidence.need_groups()
    evidence.need_start()
    if varies.mean > 0 or evidence.get("same_text").mean >= 0.9 or "reward" not in evidence.scales:
        return None
    if not never_varies(evidence):
        raise CannotCheck("No group has had different rewards yet, but there are too few groups to tell why.")
    scale, step = evidence.scales["reward"], int(varies.first[0])
    groups = f"throughout each of {varies.units:,.0f} groups"
    if scale.high > scale.low:
        finding = f"the reward ignores the completion: it differs between prompts, but is the same {groups}"
        advice = "checking that the reward functions read each completion, and not the prompt or the group's first"
    else:
        finding = f"the reward does not tell completions apart: it is {scale.low:.3g} {groups}"
        advice = (
            "calling the reward functions on a right and a wrong completion; "
            "only if they score those differently are the prompts too hard or too easy"
        )
    if cancelling := _functions_that_vary(evidence):
        finding += f", although {', '.join(map(repr, cancelling))} did differ"
        advice = "other reward_weights, since these cancel the rewards that differ"
    return Problem(
        "reward_constant",
        step,
        finding,
        advice,
        {"groups": varies.units, "lowest": scale.low, "highest": scale.high},
        evidence.examples("true", step),
        explains=("no_gradient", "not_moving", "no_signal"),
    )


def _functions_that_vary(evidence: Evidence) -> list[str]:
    if (stored := evidence.stored) is None or not stored.functions:
        return []
    varies = ", ".join(f"max({value}) > min({value}) AS v{n}" for n, value in enumerate(stored.functions.values()))
    groups = f"SELECT {varies} FROM examples WHERE split = 'train' GROUP BY {stored.examples.group}"
    [found] = stored.examples.rows(f"SELECT bool_or(COLUMNS(*)) FROM ({groups})")
    return [name for name, differs in zip(stored.functions, found.values(), strict=True) if differs]


CHECK = Check("reward_constant", find, ("rollouts",))
