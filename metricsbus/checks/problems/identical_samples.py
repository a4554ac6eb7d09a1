"""A group's completions are the same text from the start, so sampling is not random.

A policy that is sure of its answer repeats it too. Its entropy tells the two apart: two samples are the same with a
chance of about exp(-entropy * length).
"""

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import Check, Problem
from metricsbus.checks.series import FIRST_STEPS

_LEAST_SAME = 0.8
#: Below this, the temperature is the reason for a low entropy, since the trainer measures it after the temperature.
_COLD = 0.3


def find(evidence: Evidence) -> Problem | None:
    evidence.need_start()
    same = evidence.need("same_text", "the completions within each group").between(0, FIRST_STEPS)
    comparisons = same.units * (evidence.setting.group_size - 1)
    if not same.mean >= _LEAST_SAME or same.units < 3 or comparisons < 5:
        return None
    if same.head(4).mean < _LEAST_SAME - 0.25:
        return None  # training made them so
    entropy, length = (evidence.get(name).between(0, FIRST_STEPS).mean for name in ("entropy", "length"))
    nats, temperature = entropy * length, evidence.arg("temperature")
    if temperature is not None and temperature < _COLD:
        cause, advice = f"at a temperature of {temperature:g}", "a temperature near 1"
    elif evidence.arg("top_k") == 1 or evidence.arg("top_p", 1) < 0.3:
        cause, advice = "since top_k or top_p leaves one token to choose", "sampling without top_k and top_p"
    elif nats > 0.5 + 3 * (1 - same.mean) and nats * comparisons > 10:
        cause = f"although the policy is unsure, with an entropy of {entropy:.2g} a token"
        advice = "a different seed for each sample, and check that the sampler is not greedy and does not cache"
    elif not nats >= 0 and same.mean >= 0.95 and same.units >= 8:
        cause, advice = (
            "from the first step",
            "checking the sampler's temperature, and that each sample has its own seed",
        )
    else:
        return None
    first = int(same.first[0])
    return Problem(
        "identical_samples",
        first,
        f"sampling is not random: two completions of a prompt are the same text {same.mean:.0%} of the time, {cause}",
        advice,
        {"same": same.mean, "temperature": temperature},
        evidence.examples("true", first, first + 2),
        explains=("reward_constant", "no_gradient", "not_moving", "entropy_collapse", "no_signal"),
    )


CHECK = Check("identical_samples", find, ("rollouts",))
