"""The per-token values of a forward pass."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from metricsbus.tensors.layout import SequenceLayout


@dataclass
class Scored:
    """Every tensor has the shape of ``layout.mask``, and describes the token at its own place."""

    layout: SequenceLayout
    ids: Tensor
    #: Boolean: the tokens that count, such as the completion's. Never true on padding.
    mask: Tensor
    logprobs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    #: Boolean: whether the token was the model's first choice.
    top1: Tensor | None = None
    ref_logprobs: Tensor | None = None

    def copy(self) -> "Scored":
        """Without a graph, and safe from later changes to these tensors."""
        copies: dict[str, Any] = {name: x.detach().clone() for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **copies)
