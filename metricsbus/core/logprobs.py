"""Per-token log-probs and entropy, a few thousand rows of logits at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

#: The most logits that are in float32 at once: 64 MiB.
CHUNK_ELEMENTS = 2**24

#: Log-probs, entropy, mean logits, and whether the target was the first choice. Only the first has a gradient.
Scores = tuple[Tensor, Tensor, Tensor, Tensor]


def score_targets(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Scores:
    """Score ``[...]`` targets under the ``[..., vocab]`` logits that predict them, in float32."""
    if logits.shape[:-1] != targets.shape:
        raise ValueError(f"logits of shape {list(logits.shape)} do not predict targets of shape {list(targets.shape)}.")
    return in_chunks(lambda rows: rows, logits, targets, logits.shape[-1], temperature)


def in_chunks(
    head: Callable[[Tensor], Tensor], states: Tensor, targets: Tensor, vocab: int, temperature: float
) -> Scores:
    """Score targets under ``head(states)``. The backward pass makes each chunk's logits again, and keeps none."""
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}.")
    step = max(1, CHUNK_ELEMENTS // vocab)
    chunks = list(_chunks(states, targets, step))

    def score(rows: Tensor, wanted: Tensor) -> Scores:
        return _score(head(rows), wanted, temperature)

    if torch.is_grad_enabled() and len(chunks) > 1:
        parts = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    else:
        parts = [score(*chunk) for chunk in chunks]
    logprobs, entropy, means, top1 = (torch.cat(part).view(targets.shape) for part in zip(*parts, strict=True))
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


def _score(logits: Tensor, targets: Tensor, temperature: float) -> Scores:
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    every = logits.log_softmax(-1)
    with torch.no_grad():
        # A token that is ruled out has a log-prob of -inf, and adds nothing.
        entropy = -every.exp().mul_(every.clamp(min=torch.finfo(every.dtype).min)).sum(-1)
        means, top1 = logits.mean(-1), logits.argmax(-1) == targets
    return every.gather(-1, targets[:, None]).squeeze(-1), entropy, means, top1
