"""Per-token values of a forward pass, and what every kind of trainer reports of them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from metricsbus.layout import SequenceLayout
from metricsbus.measures.context import NEW_TOKENS, PLACES, TOKENS, context_of
from metricsbus.recording.batch import Batch
from metricsbus.recording.cells import DatasetColumn, TokenColumn
from metricsbus.recording.recorder import Recorder
from metricsbus.recording.window import float64_device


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

    def detached(self) -> "Scored":
        cut = {name: value.detach() for name, value in vars(self).items() if getattr(value, "requires_grad", False)}
        return replace(self, **cut) if cut else self

    def column(self, recorder: Recorder, first: int = 0, original: Any = None) -> TokenColumn:
        """The counted tokens as a table column, with the token view if that is on."""
        scores = {"logprob": self.logprobs, "entropy": self.entropy, "reference": self.ref_logprobs}
        wanted = "tokens" in context_of(recorder).diagnostics
        known = {name: values for name, values in scores.items() if wanted and values is not None}
        return TokenColumn(self.ids, self.mask, self.layout if self.layout.packed else None, known, first, original)


def original(batch: Batch, name: str, part: slice | None = None) -> DatasetColumn | None:
    """The dataset's own text or chat, which reads better than its decoded template."""
    one_each = isinstance(batch.rows, range)
    return DatasetColumn(batch.columns, name, batch.rows, part) if one_each and batch.columns.stored(name) else None


def report_work(recorder: Recorder, attended: Tensor, new: bool = True, places: int | None = None) -> None:
    """Count a forward pass, filler included. ``attended`` is its mask; ``new`` is false for a rollout's tokens.

    ``places`` is the size of what the model was given, if ``attended`` has been padded further.
    """
    tokens, window = attended.count_nonzero().view(1), recorder._window
    for key in (TOKENS, NEW_TOKENS) if new else (TOKENS,):
        window.reductions[key] = "sum"
        window.add(key, tokens)
    window.reductions[PLACES] = "sum"
    window.add_numbers(PLACES, (attended.numel() if places is None else places,), 1)


def wide(values: Tensor) -> Tensor:
    """In float64 where the device has it."""
    return values.double() if float64_device(values.device) == values.device else values.to(torch.float32)
