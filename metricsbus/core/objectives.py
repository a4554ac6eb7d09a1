"""What a user's objective is given, and how it is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from metricsbus.observations.tokens import Scored
from metricsbus.tensors.layout import SequenceLayout


@dataclass(frozen=True)
class PairSide:
    """The chosen or the rejected completions of a microbatch. Each tensor is ``[pairs]``."""

    #: The sum over the completion's tokens, with its gradient.
    logprob: Tensor
    #: The same sum under the reference, or None without one.
    reference: Tensor | None
    #: The number of those tokens. It is at least 1, so a completion that was cut off whole can be divided by it.
    length: Tensor


@dataclass(frozen=True)
class PolicyTokens:
    """A microbatch of completions. Each tensor is ``[rows, time]``, and 0 outside ``mask``."""

    logprobs: Tensor
    #: Under the weights that made the rollout. If those are the present ones, it is ``logprobs`` with no gradient.
    old_logprobs: Tensor
    advantages: Tensor
    #: It has a gradient if it came from ``token_logprobs(entropy_grad=True)``.
    entropy: Tensor | None
    #: The reference's log-probs, or None without one.
    reference: Tensor | None
    #: The tokens that count.
    mask: Tensor
    #: Where each sequence is. In a packed batch, a row holds several.
    layout: SequenceLayout


PairObjective = Callable[[PairSide, PairSide], Tensor]
TokenObjective = Callable[[PolicyTokens], Tensor]


def call_pair_objective(objective: PairObjective, logps: Tensor, ref_logps: Tensor | None, lengths: Tensor) -> Tensor:
    """The tensors are ``[2 * pairs]``, the chosen first."""
    pairs = len(logps) // 2
    # Copies, since the metrics read the originals afterwards.
    chosen, rejected = (
        PairSide(
            logps[side].clone(), None if ref_logps is None else ref_logps[side].clone(), lengths[side].clamp(min=1)
        )
        for side in (slice(pairs), slice(pairs, None))
    )
    return _checked(objective(chosen, rejected), (pairs,), "pair")


def call_token_objective(
    objective: TokenObjective, policy: Scored, advantages: Tensor, old_logprobs: Tensor | None
) -> Tensor:
    """``advantages`` is ``[sequences]``, or per token."""

    def masked(values: Tensor) -> Tensor:
        # This also stops a NaN that the objective makes of a masked token from reaching the gradient.
        return values.masked_fill(~policy.mask, 0)

    tokens = PolicyTokens(
        logprobs=masked(policy.logprobs),
        old_logprobs=masked(policy.logprobs.detach() if old_logprobs is None else old_logprobs),
        advantages=masked(policy.layout.spread(advantages) if advantages.ndim == 1 else advantages),
        entropy=None if policy.entropy is None else masked(policy.entropy),
        reference=None if policy.ref_logprobs is None else masked(policy.ref_logprobs),
        mask=policy.mask.clone(),
        layout=policy.layout,
    )
    return masked(_checked(objective(tokens), tuple(policy.mask.shape), "token"))


def _checked(losses: Any, shape: tuple[int, ...], item: str) -> Tensor:
    expected = f"the objective must return a loss for each {item}, as a tensor of shape {list(shape)}"
    if not isinstance(losses, Tensor):
        raise TypeError(f"{expected}; it returned {type(losses).__name__}.")
    if losses.shape != shape:
        raise ValueError(f"{expected}; it returned {list(losses.shape)}. Leave the mean or the sum to the core.")
    return losses
