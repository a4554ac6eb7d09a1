"""Which reward teaches, and whether it ranks right answers above wrong ones."""

from dataclasses import replace
from typing import Any

import numpy as np

from metricsbus.analysis.explain.examples import Rollouts


def shares(rollouts: Rollouts, weights: dict[str, float]) -> list[dict[str, Any]]:
    """Each function's share of the learning signal, the largest first."""
    groups = rollouts.groups
    advantage = np.where(np.isnan(rollouts.advantage), groups.centred(rollouts.reward), rollouts.advantage)
    functions = rollouts.functions or {"reward": rollouts.reward}
    signal = {name: float(groups.centred(values) @ advantage) for name, values in functions.items()}
    total = sum(signal.values())
    found: list[dict[str, Any]] = [
        {
            "name": name,
            "share": signal[name] / total if total else 0.0,
            "weight": weights.get(name, 1.0),
            "varies": float(groups.varies(values).mean()),
        }
        for name, values in functions.items()
    ]
    return sorted(found, key=lambda reward: -reward["share"])


def right_only_means_paid(rollouts: Rollouts) -> bool:
    """Whether being right is just a total above 0, where the total is more than a mark of right or wrong.

    Whatever is paid would then seem to go with being right, and no wrong answer could outrank a right one.
    """
    judged = ~np.isnan(rollouts.correct)
    totals = rollouts.reward[judged]
    return np.array_equal(rollouts.correct[judged] == 1, totals > 0) and len(np.unique(totals)) > 2


def unjudged(rollouts: Rollouts) -> Rollouts:
    return replace(rollouts, correct=np.full_like(rollouts.correct, np.nan))


def wrong_over_right(rollouts: Rollouts) -> dict[str, Any] | None:
    """Of the pairs of a right and a wrong completion in one group, the share in which the wrong one earns more."""
    groups = rollouts.groups
    right, wrong = rollouts.correct == 1, rollouts.correct == 0
    rights, pairs = groups.sum(right), groups.sum(right) * groups.sum(wrong)
    if not pairs.any():
        return None
    # By rising reward within each group, a wrong one first in a tie: it then outranks the right ones before it.
    order = np.lexsort((right, rollouts.reward.astype(np.float32), groups.of_row))
    outranked = np.cumsum(right[order]) - (np.cumsum(rights) - rights)[groups.of_row]
    return {"share": float(outranked[wrong[order]].sum() / pairs.sum()), "pairs": int(pairs.sum())}
