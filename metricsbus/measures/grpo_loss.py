"""GRPO's per-token loss. The core trains with it, and the adapters work TRL's own out again with it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from metricsbus.observations.online import Clipping, PolicyUpdate
from metricsbus.observations.tokens import Scored
from metricsbus.tensors.devices import wide

LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo")
#: Losses that clip the ratio on both sides, and so have the ``clip_ratio`` keys.
CLIPPED = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
SAMPLER_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


class Objective(NamedTuple):
    loss_type: str = "dapo"
    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    #: An upper bound on the ratio, whatever the advantage.
    delta: float | None = None
    #: ``token``, or ``sequence`` for one ratio from the mean log-ratio.
    level: str = "token"
    beta: float = 0.0
    #: Weigh the KL by the token's ratio, which unbiases its gradient.
    correct_kl: bool = True
    max_completion_length: int | None = None
    #: One of ``SAMPLER_MODES``, to correct for the sampler's log-probs.
    sampler_mode: str | None = None
    sampler_min: float | None = None
    sampler_max: float | None = None


@dataclass
class Terms:
    """Each is per token, or ``[sequences]`` where it is defined for a sequence as a whole."""

    loss: Tensor
    #: None where nothing can be clipped, since the policy is still the one that made the rollout.
    ratio: Tensor | None
    advantages: Tensor
    kl: Tensor | None = None
    #: The trainer's log-prob less the sampler's, per token; NaN where the sampler gave none.
    sampler_gap: Tensor | None = None
    #: The sampler correction as it is ``raw`` and as it is ``used``, and where it was ``modified``.
    correction: dict[str, Tensor] = field(default_factory=dict)


def token_terms(
    objective: Objective,
    scored: Scored,
    advantages: Tensor,
    old_logprobs: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    surrogate: Tensor | None = None,
) -> Terms:
    """The differentiable loss of each token, 0 where masked. ``advantages`` is ``[sequences]``, or per token.

    ``surrogate`` is a per-token loss to use in place of the clipped one.
    """
    layout, idle = scored.layout, ~scored.mask
    logprobs = scored.logprobs.masked_fill(idle, 0)
    old = logprobs.detach() if old_logprobs is None else old_logprobs.masked_fill(idle, 0)
    logratio = logprobs - old
    ratio = (logratio if objective.level == "token" else layout.mean(logratio, scored.mask)).exp()
    if objective.delta is not None and objective.loss_type in CLIPPED:
        capped = ratio.clamp(max=objective.delta)
    else:
        capped = ratio

    def per_token(values: Tensor) -> Tensor:
        return layout.spread(values) if values.ndim == 1 else values

    gain = per_token(advantages)
    if surrogate is not None:
        loss = surrogate
    elif objective.loss_type == "cispo":
        loss = -gain * per_token(ratio.detach().clamp(max=objective.epsilon_high)) * logprobs
    else:
        loss = clipped_loss(objective, per_token(ratio), per_token(capped), gain)

    terms = Terms(loss, capped, advantages)
    if sampler_logprobs is not None:
        terms.sampler_gap = (old - sampler_logprobs).masked_fill(idle, 0)
        if objective.sampler_mode is not None:
            terms.correction = _sampler_correction(objective, scored, terms.sampler_gap)
            loss = loss * per_token(terms.correction["used"])
    if objective.beta and scored.ref_logprobs is not None:
        terms.kl = k3(scored.ref_logprobs.masked_fill(idle, 0) - logprobs)
        if objective.correct_kl:
            terms.kl = terms.kl * logratio.exp()
        loss = loss + objective.beta * terms.kl
    terms.loss = loss.masked_fill(idle, 0)
    return terms


def clipped_loss(objective: Objective, ratio: Tensor, capped: Tensor, advantages: Tensor) -> Tensor:
    """PPO's pessimistic bound. ``capped`` is the ratio under ``delta``."""
    clipped = ratio.clamp(1 - objective.epsilon_low, 1 + objective.epsilon_high)
    return -torch.minimum(advantages * capped, advantages * clipped)


def k3(logratio: Tensor) -> Tensor:
    """Schulman's estimate of KL(p, q) from log q - log p at a sample of p: never negative, and unbiased."""
    return logratio.expm1() - logratio


def _sampler_correction(objective: Objective, scored: Scored, gap: Tensor) -> dict[str, Tensor]:
    level, action = str(objective.sampler_mode).split("_")
    gap = gap.nan_to_num(0.0)
    raw = (gap if level == "token" else scored.layout.sum(gap, scored.mask)).exp()
    low = -math.inf if objective.sampler_min is None else objective.sampler_min
    high = math.inf if objective.sampler_max is None else objective.sampler_max
    outside = (raw < low) | (raw > high)
    used = raw.clamp(low, high) if action == "truncate" else raw.masked_fill(outside, 0)
    return {"raw": raw, "used": used, "modified": outside}


def sequence_losses(objective: Objective, scored: Scored, loss: Tensor) -> Tensor | None:
    """``[sequences]`` for the losses that are a mean over completions; None for those that are one over tokens."""
    if objective.loss_type == "grpo":
        return scored.layout.mean(loss, scored.mask)
    if objective.loss_type == "dr_grpo":
        if not objective.max_completion_length:
            raise ValueError("the dr_grpo loss divides by max_completion_length, so it needs one.")
        return scored.layout.sum(loss, scored.mask) / objective.max_completion_length
    return None


@torch.no_grad()
def policy_update(
    objective: Objective, scored: Scored, terms: Terms, is_whole_loss: bool, prompt_mask: Tensor | None = None
) -> PolicyUpdate:
    """``is_whole_loss`` says that the terms make up the trainer's loss, with nothing added."""
    losses = None
    if is_whole_loss:
        by_sequence = terms.loss if terms.loss.ndim == 1 else sequence_losses(objective, scored, terms.loss)
        losses = terms.loss if by_sequence is None else by_sequence
    return PolicyUpdate(
        tokens=scored,
        kl=terms.kl,
        losses=losses,
        prompt_mask=prompt_mask,
        clipping=_clipping(objective, scored, terms) if objective.loss_type in (*CLIPPED, "cispo") else None,
        sampler_gap=terms.sampler_gap,
        correction=terms.correction,
    )


def _clipping(objective: Objective, scored: Scored, terms: Terms) -> Clipping:
    layout, ratio, gain, capped_only = scored.layout, terms.ratio, terms.advantages, objective.loss_type == "cispo"
    lengths = layout.sum(scored.mask) if objective.level == "token" or gain.ndim > 1 else None
    if ratio is None:
        low = high = torch.zeros_like(gain)
    else:
        if ratio.ndim != gain.ndim:
            ratio, gain = (layout.spread(values) if values.ndim == 1 else values for values in (ratio, gain))
        ceiling = objective.epsilon_high if capped_only else 1 + objective.epsilon_high
        hits = (ratio < 1 - objective.epsilon_low) & (gain < 0), (ratio > ceiling) & (gain > 0)
        low, high = (wide(hit) if lengths is None else wide(layout.sum(hit, scored.mask)) / lengths for hit in hits)
    return Clipping(low=low, high=high, tokens=lengths, capped_only=capped_only)
