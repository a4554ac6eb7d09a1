"""There is something to learn from, yet the gradient is 0.

A group whose rewards are all alike gives no gradient by right. The Trainer logs the norm of a log's last step alone,
so a norm of 0 counts only as far as that step is known to have had a group with different rewards.
"""

import math

import numpy as np

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import Check, Problem
from metricsbus.checks.series import Series

#: One log never counts for more than this, as minus the logarithm of its chance.
_MOST_A_LOG = 4.0


def find(evidence: Evidence) -> Problem | None:
    if not len(evidence.get("grad_norm")) and _has_frozen_weights(evidence):
        return _problem(evidence, 1, "no sampled weight has changed at all")
    norms = evidence.need("grad_norm", "the gradient's norm, which comes with each log")
    is_zero = norms.total == 0
    if not is_zero[-1]:
        return None
    first = len(norms) - int((~is_zero[::-1]).argmax()) if not is_zero.all() else 0
    zeros = norms[first:]
    surprise = np.array([_surprise(evidence, zeros[index : index + 1]) for index in range(min(len(zeros), 200))])
    if first == 0:
        is_clear = surprise.sum() >= _MOST_A_LOG or (surprise.any() and _has_frozen_weights(evidence))
        # Some optimizers and back ends log a norm of 0 when they have not worked it out.
        if not is_clear or _are_pushed(evidence):
            return None
    else:
        # Without each step's own groups, the signal may have ended within the first of these logs.
        is_unsure = evidence.setting.kind == "rollouts" and evidence.stored is None and zeros.first[0] < zeros.last[0]
        if surprise[int(is_unsure) :].sum() < 1.5 * _MOST_A_LOG:
            return None
    return _problem(evidence, int(zeros.first[0]), "the gradient's norm is 0 in every log")


def _surprise(evidence: Evidence, log: Series) -> float:
    """Minus the logarithm of the chance that the log's last step had nothing to learn from."""
    step = int(log.last[0])
    if evidence.setting.kind != "rollouts":
        has_loss = abs(evidence.get("loss").between(step, step).mean) > 1e-3
        # A hinge is flat for pairs that are well apart, and one step's may all be.
        is_apart = evidence.get("margin").between(step, step).mean > 1
        return _MOST_A_LOG if has_loss and not is_apart else 0.0
    varies = evidence.get("varies")
    rollout = varies[varies.first <= step][-1:]
    if not rollout.mean > 0:
        return 0.0
    steps = max(
        step - int(rollout.first[0]) + 1,
        evidence.arg("steps_per_generation", 1) // evidence.arg("gradient_accumulation_steps", 1),
    )
    chance = 0.0 if steps == 1 else (1 - rollout.mean) ** (rollout.units / steps)
    if evidence.arg("mask_truncated_completions") and (cut := evidence.get("cut").mean) < 0.9:
        chance = max(chance, cut ** (rollout.mean * rollout.units / steps), cut / 2)
    return min(-math.log(max(chance, 1e-9)), _MOST_A_LOG)


def _has_frozen_weights(evidence: Evidence) -> bool:
    """Whether they are exactly as they were, although rounding cannot be the reason."""
    if not evidence.weights or evidence.arg("learning_rate", 0) < 1e-7 or evidence.step < 3:
        return False
    change = evidence.weights[max(evidence.weights)]
    has_signal = evidence.setting.kind == "pairs" or evidence.get("varies").between(2).mean > 0
    is_plain = change.since == 0 and change.dtype == "float32" and not evidence.arg("warmup_steps")
    return is_plain and has_signal and change.moved == 0


def _are_pushed(evidence: Evidence) -> bool:
    """Whether the weights have gone further than weight decay alone could take them."""
    if not evidence.weights:
        return False
    change = evidence.weights[max(evidence.weights)]
    decay = evidence.arg("weight_decay", 0) * evidence.arg("learning_rate", 0) * evidence.step * change.size
    return change.distance > 2 * decay + 1e-3 * evidence.arg("learning_rate", 0)


def _problem(evidence: Evidence, step: int, seen: str) -> Problem:
    numbers: dict[str, float] = {}
    advice = (
        "checking that the loss is attached to the trainable weights (an adapter that is active, no detach or "
        "no_grad) and that its mask keeps some tokens"
    )
    signal = "the loss is not 0"
    if evidence.setting.kind == "rollouts" and (share := evidence.get("varies").between(step).mean) > 0:
        signal, numbers = f"{share:.0%} of the groups have advantages", {"groups_with_advantages": share}
        if evidence.arg("mask_truncated_completions") and (cut := evidence.get("cut").between(step).mean) >= 0.9:
            seen += f", since {cut:.0%} of the completions are cut off and mask_truncated_completions leaves them out"
            advice = "a higher max_completion_length, or the right end token, so that completions end"
    return Problem(
        "no_gradient",
        step,
        f"nothing is being learned: {signal}, yet {seen}",
        advice,
        numbers,
        evidence.examples("coalesce({advantage}, 1) != 0", step),
        explains=("not_moving",),
    )


CHECK = Check("no_gradient", find)
