"""There is a gradient, but the policy stays where it began.

It is judged on a sample of the weights, and so needs no reference model. Adam moves a weight by about the learning
rate in each step, and so by at least that times the square root of the steps in all, even on pure noise.
"""

import math

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem, Remark

#: No model learns at a rate below this. The lowest that people use with success are near 1e-7.
_LEAST_RATE = 3e-8
#: In half precision, most updates are being rounded away if less than this share of the weights has ever changed.
_LEAST_MOVED = 0.15
_LEAST_STEPS = 3


def find(evidence: Evidence) -> Problem | Remark | None:
    rate = evidence.arg("learning_rate")
    is_too_low = rate is not None and rate < _LEAST_RATE
    if not evidence.weights and not is_too_low:
        raise CannotCheck("The run has no sample of its weights, which is read at each log from format 3 on.")
    if not is_too_low and _is_warming_up(evidence):
        raise CannotCheck("The learning rate is still warming up.")
    # After a late resume the schedule may have nearly ended, so the longest attempt is judged.
    step = max(evidence.weights, key=lambda step: step - evidence.weights[step].since, default=evidence.step)
    change = evidence.weights.get(step)
    steps = _steps_with_gradient(evidence, 1 if change is None else change.since + 1, step)
    if steps < _LEAST_STEPS or (change is not None and change.nonfinite):
        return None
    higher = (
        "a higher learning rate" + ("" if rate is None else f" than {rate:.3g}") + ", such as 1e-6, or 1e-5 with LoRA"
    )
    if change is None:
        finding = f"a learning rate of {rate:.3g} is too low to move the weights"
        return None if _is_learning(evidence) else Problem("not_moving", 1, finding, higher, {"learning_rate": rate})
    is_rounded = change.dtype in ("bfloat16", "float16") and change.moved < _LEAST_MOVED and not is_too_low
    if is_rounded:
        finding = (
            f"{change.dtype} rounds the updates away: {1 - change.moved:.0%} of the sampled weights have not changed "
            f"in {step - change.since} steps"
        )
        advice = "float32 weights with bf16=True for mixed precision, or LoRA, or else a higher learning rate"
    elif change.distance < _LEAST_RATE * math.sqrt(steps) * (1 if is_too_low else 0.5) and change.since == 0:
        finding = (
            f"the policy stays where it began: in {step} steps its weights have moved by {change.distance:.2g} on "
            f"average, against their size of {change.size:.2g}"
        )
        advice = (
            higher
            if is_too_low
            else "a higher learning rate, and check the schedule, max_grad_norm and which weights the optimizer has"
        )
    else:
        return None
    if is_rounded and _is_learning(evidence):
        return Remark(f"The run is learning, but {finding}. It may learn faster with float32 weights.")
    numbers = {"dtype": change.dtype, "moved": change.moved, "distance": change.distance, "learning_rate": rate}
    return Problem("not_moving", change.since + 1, finding, advice, numbers, explains=("length_bias", "chosen_falling"))


def _is_warming_up(evidence: Evidence) -> bool:
    if not (evidence.arg("warmup_steps") or evidence.arg("warmup_ratio")):
        return False
    rates = evidence.get("learning_rate").means
    return not len(rates) or (rates.max() < evidence.arg("learning_rate", 0) / 2 and rates.argmax() == len(rates) - 1)


def _steps_with_gradient(evidence: Evidence, first: int, last: int) -> float:
    norms = evidence.get("grad_norm").between(first, last)
    if evidence.setting.kind != "rollouts" or not len(varies := evidence.get("varies").between(first, last)):
        return 0 if norms.mean == 0 else last - first + 1
    steps = last - first + 1
    return steps * (1 - (1 - varies.mean) ** max(varies.units / steps, 1))


def _is_learning(evidence: Evidence) -> bool:
    """Whether the reward is clearly higher in the second half. Of pairs, any tiny change makes some win."""
    if evidence.setting.kind == "pairs":
        margins = evidence.get("margin")
        return margins[len(margins) // 2 :].mean > 0.1
    rewards = evidence.get("reward")
    early, late = rewards[: len(rewards) // 2], rewards[len(rewards) // 2 :]
    if min(early.units, late.units) < 8:
        return False
    return late.mean - early.mean > 3 * math.sqrt(early.variance / early.units + late.variance / late.units)


CHECK = Check("not_moving", find)
