"""The DPO and GRPO losses of one microbatch, padded or packed. Each reports to the bus that is listening."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from metricsbus.core.objectives import PairObjective, TokenObjective, call_pair_objective, call_token_objective
from metricsbus.core.reporting import about_sequences, report
from metricsbus.measures import dpo_loss as dpo
from metricsbus.measures import grpo_loss as grpo
from metricsbus.observations.offline import Pairs
from metricsbus.observations.tokens import Scored

Count = Tensor | float | None


def dpo_loss(
    policy: Scored,
    reference: Scored | Tensor | None,
    *,
    objective: PairObjective | None = None,
    beta: float = 0.1,
    loss_type: str | Sequence[str] = "sigmoid",
    loss_weights: Sequence[float] | None = None,
    label_smoothing: float = 0.0,
    pair_mask: Tensor | None = None,
    num_pairs: Count = None,
    num_chosen_tokens: Count = None,
) -> Tensor:
    """The loss of a batch that holds all its chosen sequences and then their rejected ones, in the same order.

    ``reference`` is the same batch under the reference model, or each sequence's summed log-prob. The result is the
    microbatch's mean. Given ``num_pairs`` and, for ``sft``, ``num_chosen_tokens`` (those of the whole optimizer
    step, divided by the number of ranks), it is the microbatch's share of the step's mean instead. A pair that is
    false in ``pair_mask`` is left out of the result, though not out of the metrics.

    ``objective(chosen, rejected)`` gives each pair's loss in place of the sigmoid loss, and may do without a reference.
    """
    weights = dpo_weights(loss_type, loss_weights, beta, label_smoothing)
    if objective is not None:
        check_pair_objective(objective, weights)
    elif reference is None:
        raise ValueError("DPO's own losses need a reference; only an objective= can do without one.")
    layout, pairs = policy.layout, len(policy.layout) // 2
    if len(layout) % 2 or not pairs:
        raise ValueError(f"DPO needs a chosen and a rejected sequence for each pair; the batch has {len(layout)}.")
    if "sft" in weights and (num_pairs is None) != (num_chosen_tokens is None):
        raise ValueError("with the sft loss, give both num_pairs and num_chosen_tokens, or neither.")
    ref_logps = None
    if isinstance(reference, Scored):
        policy = replace(policy, ref_logprobs=_per_token("reference", reference, policy))
        ref_logps = layout.sum(reference.logprobs.detach(), policy.mask)
    elif reference is not None:
        ref_logps = _per_item("reference", reference, len(layout), "sequences", policy)
    logps, lengths = layout.sum(policy.logprobs, policy.mask), layout.sum(policy.mask)
    sft = weights.get("sft", 0.0)
    with about_sequences(pairs, layout):
        if objective is not None:
            losses = weights["sigmoid"] * call_pair_objective(objective, logps, ref_logps, lengths)
        else:
            assert ref_logps is not None
            losses = dpo.pair_losses(weights, logps - ref_logps, lengths, beta, label_smoothing)
        report(lambda: Pairs(tokens=policy, logps=logps, ref_logps=ref_logps, beta=beta, losses=losses, sft_weight=sft))

    used = torch.ones_like(losses) if pair_mask is None else _per_item("pair_mask", pair_mask, pairs, "pairs", policy)
    loss = share(losses, used != 0, num_pairs)
    if "sft" in weights:
        chosen = dpo.chosen_tokens(policy) & layout.spread(used.repeat(2) != 0)
        loss = loss - weights["sft"] * share(policy.logprobs, chosen, num_chosen_tokens)
    return loss


def grpo_loss(
    policy: Scored,
    advantages: Tensor,
    *,
    objective: TokenObjective | None = None,
    reference: Scored | Tensor | None = None,
    old_logprobs: Scored | Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    loss_type: str = "dapo",
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    delta: float | None = None,
    importance_sampling_level: str = "token",
    use_bias_correction_kl: bool = True,
    max_completion_length: int | None = None,
    sampler_correction: str | None = None,
    sampler_clip_min: float | None = None,
    sampler_clip_max: float | None = 3.0,
    num_sequences: Count = None,
    num_tokens: Count = None,
) -> Tensor:
    """The loss of a batch of completions. ``advantages`` has a value for each of them, or for each token.

    ``reference``, ``old_logprobs`` and ``sampler_logprobs`` describe the same batch, token by token. The result is
    the microbatch's mean. Given ``num_sequences`` and ``num_tokens`` (the completions and their counted tokens in the
    whole optimizer step, divided by the number of ranks), it is the microbatch's share of the step's mean instead.

    ``objective(tokens)`` gives each token's loss in place of the clipped one. The sampler correction and the KL are
    applied to it, and ``loss_type`` says how it is averaged.
    """
    if objective is not None:
        check_token_objective(objective, loss_type, importance_sampling_level, delta)
    if epsilon_high is None:
        epsilon_high = 5.0 if loss_type == "cispo" else epsilon  # cispo's is a cap on the ratio itself
    settings = grpo.Objective(
        loss_type=one_of("loss_type", loss_type, grpo.LOSSES),
        epsilon_low=epsilon,
        epsilon_high=epsilon_high,
        delta=delta,
        level=one_of("importance_sampling_level", importance_sampling_level, ("token", "sequence")),
        beta=beta,
        correct_kl=use_bias_correction_kl,
        max_completion_length=max_completion_length,
        sampler_mode=sampler_correction and one_of("sampler_correction", sampler_correction, grpo.SAMPLER_MODES),
        sampler_min=sampler_clip_min,
        sampler_max=sampler_clip_max,
    )
    if beta and reference is None:
        raise ValueError(f"beta={beta} weighs the KL to a reference model, so it needs reference=.")
    if sampler_correction and sampler_logprobs is None:
        raise ValueError(f"sampler_correction={sampler_correction!r} needs sampler_logprobs=.")
    if (num_sequences is None) != (num_tokens is None):
        raise ValueError("give both num_sequences and num_tokens, or neither.")
    size = len(policy.layout)
    policy = replace(policy, ref_logprobs=_per_token("reference", reference, policy))
    advantages, old = _advantages(advantages, policy), _per_token("old_logprobs", old_logprobs, policy)
    sampled = _per_token("sampler_logprobs", sampler_logprobs, policy)
    with about_sequences(size, policy.layout):
        surrogate = None if objective is None else call_token_objective(objective, policy, advantages, old)
        terms = grpo.token_terms(settings, policy, advantages, old, sampled, surrogate)
        by_sequence = grpo.sequence_losses(settings, policy, terms.loss)
        report(lambda: grpo.policy_update(settings, policy, terms, is_whole_loss=True))

    if by_sequence is not None:
        return by_sequence.sum() / (size if num_sequences is None else num_sequences)
    if loss_type == "bnpo":  # by definition a mean over the microbatch's own tokens
        return share(terms.loss, policy.mask, None) * (1 if num_sequences is None else size / num_sequences)
    return share(terms.loss, policy.mask, num_tokens)


def dpo_weights(
    loss_type: str | Sequence[str], loss_weights: Sequence[float] | None, beta: float, label_smoothing: float
) -> dict[str, float]:
    """Each loss type's weight, once the settings are seen to make sense."""
    names = [loss_type] if isinstance(loss_type, str) else list(loss_type)
    given = [1.0] * len(names) if loss_weights is None else loss_weights
    if not names or len(given) != len(names):
        raise ValueError(f"expected at least one loss type and a weight for each; got {names} and {list(given)}.")
    if not beta > 0:
        raise ValueError(f"DPO's beta must be above 0, got {beta}.")
    if not 0 <= label_smoothing < 0.5 or (label_smoothing and "robust" not in names):
        raise ValueError(f"label_smoothing is for the robust loss, and lies in [0, 0.5); got {label_smoothing}.")
    weights = {one_of("loss_type", name, (*dpo.PAIR_LOSSES, "sft")): 0.0 for name in names}
    for name, weight in zip(names, given, strict=True):
        weights[name] += weight
    return weights


def check_pair_objective(objective: PairObjective, loss_types: Collection[str]) -> None:
    _require_function(objective)
    if set(loss_types) - {"sft"} != {"sigmoid"}:
        raise ValueError(
            "an objective takes the place of the sigmoid loss, so loss_type must be 'sigmoid' or ['sigmoid', 'sft']; "
            f"got {list(loss_types)}."
        )


def check_token_objective(objective: TokenObjective, loss_type: str, level: str, delta: float | None) -> None:
    _require_function(objective)
    if loss_type == "cispo" or level != "token" or delta is not None:
        raise ValueError(
            "an objective takes the place of the clipped loss, so loss_type='cispo', delta and "
            "importance_sampling_level='sequence' would have no effect. Leave them out, and write them into it."
        )


def _require_function(objective: object) -> None:
    if not callable(objective):
        raise TypeError(f"objective is a function that returns losses, got {objective!r:.80}.")


def one_of(option: str, value: str, known: Collection[str]) -> str:
    if value not in known:
        raise ValueError(f"{option}={value!r} is not implemented; the choices are {', '.join(known)}.")
    return value


def share(values: Tensor, mask: Tensor, count: Count) -> Tensor:
    """The sum of the unmasked values over ``count``, or over their own number. With none at all it is 0."""
    count = torch.as_tensor(mask.sum() if count is None else count, device=values.device)
    return values.masked_fill(~mask, 0).sum() / count.masked_fill(count == 0, 1).to(values.dtype)


def _per_item(name: str, values: Tensor, size: int, items: str, policy: Scored) -> Tensor:
    values = torch.as_tensor(values).detach()
    if values.shape != (size,):
        raise ValueError(f"{name} needs a value for each of the {size} {items}; its shape is {list(values.shape)}.")
    return values.to(policy.logprobs, copy=True)


def _advantages(advantages: Tensor, policy: Scored) -> Tensor:
    values, size = torch.as_tensor(advantages).detach().to(policy.logprobs), len(policy.layout)
    if values.shape == policy.mask.shape:
        return values.masked_fill(~policy.mask, 0)
    if values.shape != (size,):
        raise ValueError(
            f"advantages needs a value for each of the {size} sequences, or the batch's shape "
            f"{list(policy.mask.shape)}; its shape is {list(values.shape)}."
        )
    return values.clone()


def _per_token(name: str, values: Scored | Tensor | None, policy: Scored) -> Tensor | None:
    values = values.logprobs if isinstance(values, Scored) else values
    if values is not None and values.shape != policy.mask.shape:
        raise ValueError(f"{name} needs the batch's shape {list(policy.mask.shape)}; it has {list(values.shape)}.")
    return None if values is None else values.detach().to(policy.logprobs)
