"""DPO's losses and metrics. Sequence ``i`` is a chosen one, and ``pairs + i`` is its rejected one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from metricsbus.measures import context
from metricsbus.measures.tokens import Scored, original, wide
from metricsbus.recording.recorder import Recorder

#: Losses with a value for each pair. ``sft`` is the other one defined here: a mean over the chosen tokens.
PAIR_LOSSES = ("sigmoid", "ipo", "hinge", "robust", "sigmoid_norm")


def pair_losses(
    weights: Mapping[str, float], logratios: Tensor, lengths: Tensor, beta: float, label_smoothing: float = 0.0
) -> Tensor:
    """``[pairs]``: the weighted sum of the per-pair losses, from each sequence's log-ratio and completion length."""
    gap = torch.sub(*logratios.chunk(2))
    gap_per_token = torch.sub(*(logratios / lengths.clamp(min=1)).chunk(2))
    definitions = {
        "sigmoid": lambda: -logsigmoid(beta * gap),
        "sigmoid_norm": lambda: -logsigmoid(beta * gap_per_token),
        "hinge": lambda: (1 - beta * gap).relu(),
        "ipo": lambda: (gap_per_token - 0.5 / beta).square(),
        # The sigmoid loss, unbiased when this share of the labels is flipped (Chowdhury et al., 2024).
        "robust": lambda: (
            (label_smoothing * logsigmoid(-beta * gap) - (1 - label_smoothing) * logsigmoid(beta * gap))
            / (1 - 2 * label_smoothing)
        ),
    }
    return sum((weight * definitions[name]() for name, weight in weights.items() if name != "sft"), gap * 0)


def chosen_tokens(scored: Scored) -> Tensor:
    sequences = len(scored.layout)
    return scored.mask & scored.layout.spread(torch.arange(sequences, device=scored.mask.device) < sequences // 2)


def _side(scored: Scored, values: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Per-token values, and the mask of the chosen (0) or the rejected (1) tokens among them."""
    if not scored.layout.packed:
        return values.chunk(2)[side], scored.mask.chunk(2)[side]
    return values, chosen_tokens(scored) ^ scored.mask if side else chosen_tokens(scored)


def report_pairs(
    recorder: Recorder,
    scored: Scored,
    logps: Tensor,
    ref_logps: Tensor,
    beta: float,
    prompts: Any,
    losses: Tensor | None = None,
    sft_weight: float = 0.0,
) -> None:
    """Record one microbatch. ``logps`` and ``ref_logps`` are ``[2 * pairs]``; ``prompts`` is a table column.

    ``losses`` (from :func:`pair_losses`) and ``sft_weight`` make the loss exact; leave them out where it cannot be.
    Nothing passed may carry a graph, or be changed afterwards.
    """
    pairs, on = len(logps) // 2, context.context_of(recorder)
    batch = recorder._fitted(pairs).laid_out(scored.layout)
    own = recorder._own
    with recorder._in(batch):
        chosen, rejected = (beta * (logps - ref_logps)).chunk(2)
        margin, wins = chosen - rejected, torch.where((chosen - rejected).isnan(), torch.nan, chosen > rejected)
        lengths = scored.layout.sum(scored.mask).chunk(2)
        for side, rewards, side_logps in zip(("chosen", "rejected"), (chosen, rejected), logps.chunk(2), strict=True):
            own("mean", f"rewards/{side}", rewards)
            own("mean", f"logps/{side}", side_logps)
        own("mean", "rewards/margins", margin)
        own("mean", "rewards/accuracies", wins)
        if scored.entropy is not None:
            own("mean", "entropy", scored.entropy, scored.mask)
        if scored.mean_logits is not None:
            own("mean", "logits/chosen", *_side(scored, scored.mean_logits, 0))
            own("mean", "logits/rejected", *_side(scored, scored.mean_logits, 1))
        if scored.top1 is not None:
            own("mean", "mean_token_accuracy", *_side(scored, scored.top1, 0))
        if losses is not None:
            own("mean", context.LOSS, losses)
            if sft_weight:
                own("mean", context.TOKEN_LOSS, *_side(scored, -sft_weight * scored.logprobs, 0))

        if "pairs" in on.diagnostics:
            gap = lengths[0] - lengths[1]
            own("mean", "pairs/chosen_below_reference", chosen < 0)
            own("std", context.MARGIN, margin)
            own("std", context.LENGTH_GAP, gap, margin.isfinite())
            own("std", context.MARGIN_PLUS_GAP, wide(margin) + gap)
        if "histograms" in on.diagnostics:
            own("histogram", "pairs/margin", margin)
        if "stderr" in on.diagnostics and on.evaluating:
            own("stderr", "rewards/margins/stderr", margin)
            own("stderr", "rewards/accuracies/stderr", wins)

    if recorder._max_samples:
        columns = {
            "prompt": original(batch, "prompt") or prompts,
            "chosen": scored.column(recorder, 0, original(batch, "chosen")),
            "rejected": scored.column(recorder, pairs, original(batch, "rejected")),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "margin": margin,
            "chosen_length": lengths[0],
            "rejected_length": lengths[1],
        }
        recorder._rows(batch, columns, margin)
