"""DPO's losses. Sequence ``i`` is a chosen one, and ``pairs + i`` is its rejected one."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from metricsbus.observations.tokens import Scored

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
