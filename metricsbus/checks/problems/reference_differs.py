"""DPO's rewards are not 0 before any update, so the reference is not the model that training starts from."""

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem

#: Rounding errors add up as the square root of the tokens. These are the most that they give for one token.
_FULL_PRECISION, _HALF_PRECISION = 0.005, 0.1


def find(evidence: Evidence) -> Problem | None:
    if not evidence.setting.has_reference:
        raise CannotCheck("The run has no reference model.")
    gap = evidence.need("reference_gap", "the pairs of its first step").mean
    is_half = evidence.setting.dtype != "float32" or any(map(evidence.arg, ("bf16", "fp16", "tf32")))
    # Log-probs that were worked out beforehand, in other batches, round differently in a frozen half-precision model.
    if gap <= (_HALF_PRECISION if is_half or evidence.arg("precompute_ref_log_probs") else _FULL_PRECISION):
        return None
    advice = "the policy's own starting weights as the reference, or ref_model=None"
    if evidence.arg("precompute_ref_log_probs"):
        advice += ", and work out the reference's log-probs again, in case they are cached from another model"
    if evidence.arg("disable_dropout") is False:
        advice = f"disable_dropout=True, since dropout alone does this; if that does not help, {advice}"
    return Problem(
        "reference_differs",
        1,
        f"the rewards are not 0 before any update: the reference's log-probs are off by about {gap:.2g} a token",
        advice,
        {"gap": gap},
        evidence.examples("true", 1, 1, "abs({chosen_reward}) DESC"),
        explains=("chosen_falling", "length_bias"),
    )


CHECK = Check("reference_differs", find, ("pairs",))
