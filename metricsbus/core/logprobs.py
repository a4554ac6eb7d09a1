"""Per-token log-probs and entropy, one chunk of logits at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from metricsbus.core import models, parts
from metricsbus.observations.tokens import Scored
from metricsbus.tensors.layout import IGNORED_LABEL, SequenceLayout

#: The most logits that are in float32 at once: 64 MiB.
CHUNK_ELEMENTS = 2**24

#: In float32, the probability of anything below this is 0.
_LOWEST_LOGPROB = -200.0

#: Log-probs, entropy, mean logits, and whether the target was the first choice. The last two have no gradient.
Scores = tuple[Tensor, Tensor, Tensor, Tensor]


class _Options(NamedTuple):
    temperature: float
    entropy_grad: bool


def token_logprobs(
    model: nn.Module | Tensor,
    batch: Mapping[str, Any],
    *,
    temperature: float = 1.0,
    layout: SequenceLayout | None = None,
    entropy_grad: bool = False,
) -> Scored:
    """Score the tokens of a padded or packed batch under a causal language model, or under its logits.

    The tokens that count are those of ``completion_mask``, or else those with a label, or else all; never the first
    of a sequence. Every tensor of the result is ``[rows, time]``, describes the token at the same index, and is 0 on
    the tokens that do not count. Given the model, logits are made for the counted tokens only, a chunk at a time.
    The log-probs have a gradient, and with ``entropy_grad`` so has the entropy.
    """
    if not isinstance(batch.get("input_ids"), Tensor) or batch["input_ids"].ndim != 2:
        raise ValueError(f"the batch needs input_ids, a [rows, time] tensor; it has {list(batch)}.")
    ids = batch["input_ids"]
    layout = SequenceLayout.from_batch(batch) if layout is None else layout
    counted = layout.positions > 0
    if batch.get("completion_mask") is not None:
        counted = counted & (batch["completion_mask"] != 0)
    elif batch.get("labels") is not None:
        counted = counted & (batch["labels"] != IGNORED_LABEL)

    # Flat indices: of every token, of those that count, and of the token before each of these.
    tokens = layout.mask.flatten().nonzero().squeeze(1)
    numbers = counted.flatten()[tokens].nonzero().squeeze(1)
    indices, sources = tokens[numbers], tokens[numbers - 1]
    targets = ids.flatten()[indices]
    options = _Options(temperature, entropy_grad)
    if isinstance(model, Tensor):
        scores = _from_logits(model, ids, sources, targets, options)
    elif layout.packed:
        # Transformers only looks for packing where it has neither an attention mask nor a cache.
        models.require_isolation(model, ids.device)
        row = {"input_ids": ids.flatten()[None, tokens], "position_ids": layout.positions.flatten()[None, tokens]}
        scores = _from_model(model, row, numbers - 1, targets, options)
    else:
        rows = {"input_ids": ids, "attention_mask": layout.mask.long()}
        if (layout.mask[:, 1:] & ~layout.mask[:, :-1]).any():  # padding on the left would shift the positions
            rows["position_ids"] = layout.positions
        scores = _from_model(model, rows, sources, targets, options)
    spread = (ids.new_zeros(ids.numel(), dtype=s.dtype).index_put((indices,), s.to(ids.device)) for s in scores)
    scored = Scored(layout, ids, counted, *(values.view_as(ids) for values in spread))
    parts.offer_scores(model, scored)
    return scored


def _from_logits(logits: Tensor, ids: Tensor, sources: Tensor, targets: Tensor, options: _Options) -> list[Tensor]:
    if logits.shape[:-1] != ids.shape:
        raise ValueError(f"expected logits of shape {[*ids.shape, 'vocab']}, unshifted; got {list(logits.shape)}.")
    predicted = ids.new_zeros(ids.numel()).index_put((sources,), targets).view_as(ids).to(logits.device)
    return [values.flatten()[sources] for values in score_targets(logits, predicted, *options)]


def _from_model(
    model: nn.Module, inputs: dict[str, Tensor], sources: Tensor, targets: Tensor, options: _Options
) -> list[Tensor]:
    ids, head = inputs["input_ids"], models.output_head(model)
    if head is None:
        return _from_logits(model(**inputs, use_cache=False).logits, ids, sources, targets, options)
    fused, project = models.returns_head_output(model, head, ids.device), head.forward
    vocab = models.language_model(model).config.get_text_config().vocab_size
    scores: list[Tensor] = []

    def narrow_head(states: Tensor) -> Tensor:
        if states.shape[:2] != ids.shape:
            raise ValueError(
                f"the model turned {list(ids.shape)} tokens into {list(states.shape[:-1])} states. "
                "Models that add tokens of their own, as prompt tuning does, are not supported."
            )
        states = states.flatten(0, 1)[sources.to(states.device)]
        if not fused:
            return project(states[None])
        scores[:] = in_chunks(project, states, targets, vocab, *options)
        return torch.stack([values[None] for values in scores[:2]], -1)

    with models.replaced(head, narrow_head):
        output = model(**inputs, use_cache=False).logits.squeeze(0)
    if not fused:
        return list(score_targets(output, targets, *options))
    # The gradient must pass through the model's output, where the wrappers have their hooks. The values need not,
    # and FSDP2's mixed precision would round them.
    logprobs, entropy, means, top1 = scores
    if output.requires_grad:
        logprobs = _WithGradientOf.apply(logprobs.detach(), output[:, 0])
        entropy = _WithGradientOf.apply(entropy.detach(), output[:, 1]) if options.entropy_grad else entropy
    return [logprobs, entropy, means, top1]


class _WithGradientOf(torch.autograd.Function):
    """The first tensor's values, with the second one's gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, source: Tensor) -> Tensor:
        return values.to(source.device, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def score_targets(logits: Tensor, targets: Tensor, temperature: float = 1.0, entropy_grad: bool = False) -> Scores:
    """Score ``[...]`` targets under the ``[..., vocab]`` logits that predict them, in float32."""
    if logits.shape[:-1] != targets.shape:
        raise ValueError(f"logits of shape {list(logits.shape)} do not predict targets of shape {list(targets.shape)}.")
    return in_chunks(lambda rows: rows, logits, targets, logits.shape[-1], temperature, entropy_grad)


def in_chunks(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    vocab: int,
    temperature: float,
    entropy_grad: bool,
) -> Scores:
    """Score targets under ``head(states)``. The backward pass makes each chunk's logits again, and keeps none."""
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}.")
    step = max(1, CHUNK_ELEMENTS // vocab)
    chunks = list(_chunks(states, targets, step))

    def score(rows: Tensor, wanted: Tensor) -> Scores:
        logits = head(rows)
        return _score(logits, wanted.to(logits.device), temperature, entropy_grad)

    if torch.is_grad_enabled() and len(chunks) > 1:
        pieces = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    else:
        pieces = [score(*chunk) for chunk in chunks]
    logprobs, entropy, means, top1 = (torch.cat(part).view(targets.shape) for part in zip(*pieces, strict=True))
    return logprobs, entropy, means, top1


def _chunks(states: Tensor, targets: Tensor, step: int) -> Iterator[tuple[Tensor, Tensor]]:
    """``[rows, width]`` and ``[rows]`` pieces in reading order. Flattening a large slice whole would copy it."""
    if targets.numel() <= step:
        yield states.reshape(-1, states.shape[-1]), targets.reshape(-1)
    elif targets.ndim > 1 and len(targets) == 1:
        yield from _chunks(states.squeeze(0), targets.squeeze(0), step)
    else:
        size = max(1, step // targets[0].numel())
        for piece in zip(states.split(size), targets.split(size), strict=True):
            yield from _chunks(*piece, step)


def _score(logits: Tensor, targets: Tensor, temperature: float, entropy_grad: bool) -> Scores:
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    every = logits.log_softmax(-1)
    # A token that is ruled out has a log-prob of -inf, and must add nothing to the entropy or its gradient.
    if entropy_grad and every.requires_grad:
        entropy = -(every.exp() * every.clamp(min=_LOWEST_LOGPROB)).sum(-1)
    else:
        entropy = -every.detach().exp().mul_(every.detach().clamp(min=_LOWEST_LOGPROB)).sum(-1)
    with torch.no_grad():
        means, top1 = logits.mean(-1), logits.argmax(-1) == targets
    return every.gather(-1, targets[:, None]).squeeze(-1), entropy, means, top1
