"""Values are NaN or infinite. Once the weights are, nothing that follows means anything."""

import re

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import Check, Problem, steps_before

BROKEN_REWARDS = "checking what the reward functions return, and returning None where there is no reward"
BROKEN_MODEL = "a lower learning rate or higher precision, and check the data for empty examples"
_MODEL_KEYS = ("loss", "entropy", "kl", "logps/chosen", "logps/rejected", "rewards/margins", "grad_norm")
#: What torch raises when it is to sample from broken logits.
_SAMPLING_ERROR = re.compile(r"probability tensor contains|invalid multinomial distribution")
_CONSEQUENCES = (
    *("diverged", "no_gradient", "not_moving", "ended_early", "truncation", "rewards_missing", "kl_spike"),
    *("sampler_mismatch", "chosen_falling", "length_bias", "correct_falling", "reward_drop", "eval_falling"),
    *("entropy_collapse", "no_signal"),
)


def advice_for(key: str, dtype: str | None) -> str:
    if key == "reward":
        return BROKEN_REWARDS
    if dtype == "float16":
        return "float32 or bfloat16 weights, since these are float16, in which the optimizer's small numbers underflow"
    return BROKEN_MODEL


def find(evidence: Evidence) -> Problem | None:
    # Under fp16 the loss scaler overflows the gradient on purpose now and then, and skips that step.
    broken = [one for one in evidence.broken if one.key != "grad_norm" or not evidence.arg("fp16")]
    weights_step = min((step for step, change in evidence.weights.items() if change.nonfinite), default=None)
    first_row = _first_broken_row(evidence)
    error = (evidence.run and evidence.run.ending.error) or ""
    crashed = evidence.step + 1 if _SAMPLING_ERROR.search(error) else None
    of_model = [one for one in broken if one.key in _MODEL_KEYS and one.split == "train"]
    of_rewards = [one for one in broken if one.key == "reward" and one.split == "train"]
    seen_at = [one.last for one in of_model + of_rewards] + [
        step for step in (weights_step, first_row, crashed) if step
    ]
    if not seen_at:
        if not broken:
            return None
        one = min(broken, key=lambda one: one.last)
        finding = f"{one.broken:g} of the {one.split} values of {one.key} were NaN or infinite, and are left out"
        advice = (
            advice_for(one.key, evidence.setting.dtype)
            if one.key in (*_MODEL_KEYS, "reward")
            else "checking how that value is worked out"
        )
        return Problem("nonfinite", one.first, finding, advice, {"key": one.key, "count": one.broken}, is_minor=True)

    # A log says only that it happened since the log before.
    step = min(seen_at) if first_row or crashed else min([one.first for one in of_model + of_rewards] or seen_at)
    rewards_came_first = bool(of_rewards) and of_rewards[0].first <= step
    dtype = evidence.setting.dtype
    if weights_step or crashed:
        finding = f"the {f'{dtype} ' if dtype else ''}weights have turned NaN or infinite"
        if rewards_came_first:
            finding += ", after a reward was infinite"
        if evidence.get("loss").between(step + 1).mean == 0:
            finding += "; the loss of 0 that follows is only what the Trainer logs in place of NaN"
    elif of_rewards or of_model:
        one = min(of_rewards or of_model, key=lambda one: (one.last, one.key != "loss"))
        finding = f"{one.broken:g} of the values of {one.key} up to step {one.last} were NaN or infinite"
    else:
        finding = "the examples have rewards or log-probs that are NaN or infinite"
    is_lasting = bool(weights_step or crashed) or not evidence.weights
    return Problem(
        "nonfinite",
        step,
        finding,
        advice_for("reward" if rewards_came_first else "loss", dtype),
        {"dtype": dtype, "weights": bool(weights_step or crashed)},
        evidence.examples(
            "{kl} IS NULL OR {entropy} IS NULL OR coalesce({reward}, {margin}, {loss}) IS NULL", step, step
        ),
        good_steps=steps_before(step - 1) if is_lasting else (),
        explains=_CONSEQUENCES if is_lasting else (),
    )


def _first_broken_row(evidence: Evidence) -> int | None:
    """None and NaN both mean that a reward is missing, so only an infinite one counts."""
    if evidence.stored is None:
        return None
    examples = evidence.stored.examples

    def value(cell: str) -> str:
        return f"try_cast({examples.text(cell) if examples.ours(cell) else 'NULL'} AS DOUBLE)"

    # An example with no tokens has no mean.
    has_tokens = f"coalesce({examples.our_number('length')}, {examples.our_number('chosen_length')}, 1) > 0"
    conditions = [f"NOT isfinite({value(cell)})" for cell in ("entropy", "margin", "loss")] + [
        f"isinf({value('reward')})"
    ]
    where = f"split = 'train' AND {has_tokens} AND ({' OR '.join(conditions)})"
    return examples.rows(f"SELECT min(step) AS step FROM examples WHERE {where}")[0]["step"]


CHECK = Check("nonfinite", find)
