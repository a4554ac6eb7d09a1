"""Updates wrecked the model.

In GRPO the reward fell, and the policy broke at the same time or before. If the reward fell first, with the policy
intact, the fault is in the rewards or the data, whatever training on them did later. In DPO, both sides of the pairs
became far less likely.
"""

import math
from typing import NamedTuple

import numpy as np

from metricsbus.checks.evidence import Evidence, beta_in
from metricsbus.checks.falls import LEAST_FALL, Fall
from metricsbus.checks.problem import CannotCheck, Check, Problem, steps_before
from metricsbus.checks.series import Series

_CONSEQUENCES = (
    *(
        "identical_samples",
        "no_gradient",
        "truncation",
        "answer_unpaid",
        "rewards_missing",
        "reward_constant",
        "kl_spike",
    ),
    *("chosen_falling", "length_bias", "correct_falling", "reward_drop", "eval_falling"),
    *("entropy_collapse", "no_signal"),
)
#: Entropy or length has begun to break once it is off by this factor, and is broken at the second.
_BEGUN, _BROKEN = 1.15, 1.5
#: In nats a token: the least KL of a broken policy, and the least loss of log-prob on chosen text.
_BROKEN_KL, _BROKEN_LOGPROB = 0.3, 0.7


class Sign(NamedTuple):
    step: int
    text: str


def find(evidence: Evidence) -> Problem | None:
    return _in_pairs(evidence) if evidence.setting.kind == "pairs" else _in_rollouts(evidence)


def _in_rollouts(evidence: Evidence) -> Problem | None:
    rewards = evidence.need("reward", "the rewards")
    if not {"entropy", "kl", "length"} & evidence.series.keys():
        raise CannotCheck("The run has no record of the policy's entropy, KL or lengths.")
    fall = evidence.reward_fall
    signs = _signs(evidence, fall) if fall else []
    if fall and signs:
        # A wrecked model seldom recovers, so then one sign is not enough.
        if fall.until is not None and len(signs) < 2:
            return None
        while_intact = rewards.between(fall.step, min(sign.step for sign in signs) - 1)
        if len(while_intact) > 2 and fall.before - while_intact.mean > 0.6 * (fall.before - fall.during):
            return None
    else:
        fall, signs = _wrecked_at_once(evidence, rewards)
    if fall is None:
        return None
    broke = min(sign.step for sign in signs)
    step = min(broke, fall.step)
    finding = (
        f"updates have wrecked the model: the reward fell from {fall.before:.3g} to {fall.during:.3g}, "
        f"while {' and '.join(sign.text for sign in signs)}"
    )
    numbers = {"reward_before": fall.before, "reward_after": fall.during}
    return _problem(evidence, step, finding, numbers, "{reward}", fall.until)


def _signs(evidence: Evidence, fall: Fall) -> list[Sign]:
    shifts = [_shift(evidence, name, fall) for name in ("entropy", "length")]
    return [sign for sign in (*shifts, _kl(evidence, fall), _gradient(evidence, fall)) if sign is not None]


def _wrecked_at_once(evidence: Evidence, rewards: Series) -> tuple[Fall | None, list[Sign]]:
    """That leaves few prompts to compare with. So a less certain fall will do, if the policy broke right with it."""
    scale = evidence.scales["reward"]
    for sound in range(1, min(len(rewards) - 1, 4)):
        before, after = rewards[:sound], rewards[sound:].head(200)
        drop, both = before.mean - after.mean, rewards[: sound + len(after)]
        errors = drop / math.sqrt(max(both.variance, 1e-300) * (1 / before.units + 1 / after.units))
        is_at_floor = scale.position(after.mean) < scale.position(before.mean) / 4
        if errors < 1.5 or not (drop >= LEAST_FALL * scale.unit or is_at_floor) or after.units < 4:
            continue
        fall = Fall(int(after.first[0]), None, before.mean, after.mean, int(before.first[0]), errors)
        signs = [sign for sign in _signs(evidence, fall) if sign.step <= after.first[min(2, len(after) - 1)]]
        if len(signs) >= (1 if is_at_floor and errors > 2.5 else 2):
            return fall, signs
    return None, []


def _just_before(before: Series) -> Series:
    """Learning moves a policy slowly, so only the last steps before a fall say what is usual."""
    return before[-max(len(before.tail(24)), 6) :]


def _shift(evidence: Evidence, name: str, fall: Fall) -> Sign | None:
    """Where entropy or length left the range that it had, if it went on to be far from it."""
    series = evidence.get(name)
    before, during = series.between(fall.since, fall.step - 1), series.between(fall.step, fall.until)
    if not before.mean > 0 or not len(during):
        return None
    # A lower cap shortens completions with the policy intact.
    cut = evidence.get("cut")
    if name == "length" and during.mean < before.mean and cut.between(fall.step, fall.until).mean > 0.25:
        return None
    noise = max(before.variance**0.5 / before.mean, 0.1) if before.units >= 8 else 0.3
    before = _just_before(before)
    usual = float(np.median(before.means))
    later = series.between(before.first[0] + 1, fall.until)
    shifts = np.abs(np.log(np.maximum(later.means, 1e-9) / max(usual, 1e-9)))
    is_clear = shifts > 3 * noise * np.sqrt(1 / later.count + 1 / before.units)
    is_broken = is_clear & (shifts > math.log(_BROKEN)) & (later.last >= fall.step)
    if is_broken.sum() < max(min(2, len(during)), len(during) / 5):
        return None
    is_off, first = is_clear & (shifts > math.log(_BEGUN)), int(is_broken.argmax())
    # A wrecked policy swings through its old range, so within the fall any step that is off counts.
    first = min(first, int((is_off & (later.last >= fall.step)).argmax()))
    while first and is_off[first - 1] and later.last[first - 1] >= fall.step - 3:
        first -= 1
    worst = float(np.median(later.means[is_broken]))
    label = "entropy" if name == "entropy" else "the mean length"
    return Sign(int(later.first[first]), f"{label} went from {usual:.3g} to {worst:.3g}")


def _kl(evidence: Evidence, fall: Fall) -> Sign | None:
    kl = evidence.get("kl")
    before, during = kl.between(fall.since, fall.step - 1), kl.between(fall.step, fall.until)
    if not len(before) or not len(during):
        return None
    usual, now = float(np.median(_just_before(before).means)), float(np.median(during.means))
    limit = max(5 * usual, _BROKEN_KL)
    if now < limit:
        return None
    later = kl.between(fall.step - 3, fall.until)
    return Sign(int(later.first[(later.means >= limit).argmax()]), f"KL rose from {usual:.3g} to {now:.3g}")


def _gradient(evidence: Evidence, fall: Fall) -> Sign | None:
    """Only one that comes before the fall, since wrong rewards give large gradients too."""
    norms = evidence.get("grad_norm")
    earlier, just_before = (
        norms[norms.last < fall.step - 3],
        norms[(norms.last >= fall.step - 3) & (norms.last < fall.step)],
    )
    if len(earlier) < 3 or not len(just_before) or not 0 < 20 * earlier.means.max() < just_before.means.max():
        return None
    step = int(just_before.last[just_before.means.argmax()]) + 1
    return Sign(
        step, f"the gradient's norm jumped from at most {earlier.means.max():.3g} to {just_before.means.max():.3g}"
    )


def _in_pairs(evidence: Evidence) -> Problem | None:
    chosen = evidence.need("chosen_reward", "the pairs' rewards")
    length, beta = evidence.need("length", "the pairs' lengths").mean, beta_in(evidence.setting.args)
    if not beta or not length:
        raise CannotCheck("The run has no record of beta.")
    per_token = beta * length if evidence.setting.has_reference else beta
    start = chosen[:1].mean if chosen.last[0] == 1 or not evidence.setting.has_reference else 0.0
    lost = (start - chosen.means) / per_token
    is_broken = lost > _BROKEN_LOGPROB
    first = int(is_broken.argmax())
    if not is_broken.any() or chosen[first:].units < 4 or np.median(lost[first:]) < _BROKEN_LOGPROB:
        return None
    level = float(np.median(lost[first:]))
    while first and lost[first - 1] > _BROKEN_LOGPROB / 3:
        first -= 1
    step = int(chosen.first[first])
    wins = evidence.get("reward").between(step).mean
    # DPO often lowers both sides while it learns to tell them apart. That is chosen_falling at most.
    is_sudden = np.median(lost[first : first + 5]) > 2 * _BROKEN_LOGPROB
    if wins >= (0.85 if is_sudden else 0.7):
        return None
    finding = f"updates have wrecked the model: its log-prob of the chosen text has fallen by {level:.3g} a token"
    if 0 <= wins <= 1:
        finding += f", and it prefers the chosen side in {wins:.0%} of the pairs"
    return _problem(evidence, step, finding, {"logprob_lost": level}, "{chosen_reward}", None)


def _problem(
    evidence: Evidence, step: int, finding: str, numbers: dict[str, float], order: str, until: int | None
) -> Problem:
    rates = evidence.get("learning_rate").between(step - 1, step)
    rate = float(rates.means.max()) if len(rates) else evidence.arg("learning_rate")
    lower = f"a learning rate well below {rate:.3g}" if rate else "a lower learning rate"
    return Problem(
        "diverged",
        step,
        finding,
        f"{lower}, with a warm-up and gradient clipping, from weights older than step {step - 1}"
        if step > 2
        else f"starting again with {lower}, and a warm-up",
        numbers,
        evidence.examples("true", step, step + 2, order),
        until,
        # The examples of a step come from the weights of the step before.
        good_steps=steps_before(step - 1),
        explains=_CONSEQUENCES,
    )


CHECK = Check("diverged", find, ("rollouts", "pairs"))
