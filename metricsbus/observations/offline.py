"""Observations of trainers that learn from fixed sequences."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from metricsbus.observations.base import Observation
from metricsbus.observations.tokens import Scored


@dataclass(frozen=True, kw_only=True, eq=False)
class Sequences(Observation):
    """Whole sequences that went through a language model."""

    tokens: Scored | None = None
    #: The length at which the trainer cuts a sequence.
    max_length: int | None = None

    @cached_property
    def lengths(self) -> Tensor | None:
        """The counted tokens of each sequence."""
        return None if self.tokens is None else self.tokens.layout.sum(self.tokens.mask)


@dataclass(frozen=True, kw_only=True, eq=False)
class Pairs(Sequences):
    """One microbatch of preference pairs. All the chosen sequences come first, then their rejected ones."""

    #: ``[2 * pairs]``: each completion's log-prob under the policy, and under the reference.
    logps: Tensor
    #: None without a reference. A side's reward is then beta times its mean log-prob per token, as in SimPO.
    ref_logps: Tensor | None
    #: None for a hand-written loss: rows then show rewards at a beta of 1, and no ``rewards/`` key is logged.
    beta: float | None
    #: ``[pairs]``. It makes ``eval_loss`` exact.
    losses: Tensor | None = None
    #: The weight in the loss of the chosen tokens' mean negative log-prob.
    sft_weight: float = 0.0

    def __post_init__(self) -> None:
        layout = None if self.tokens is None else self.tokens.layout
        self._check_lengths(2 * len(self), logps=self.logps, ref_logps=self.ref_logps, tokens=layout)
        self._check_lengths(len(self), losses=self.losses)

    def __len__(self) -> int:
        return self.logps.shape[0] // 2

    @cached_property
    def rewards(self) -> tuple[Tensor, ...]:
        """Of the chosen, and of the rejected."""
        if self.ref_logps is None:
            assert self.lengths is not None
            gains = self.logps / self.lengths.clamp(min=1)
        else:
            gains = self.logps - self.ref_logps
        return (gains if self.beta is None else self.beta * gains).chunk(2)

    @cached_property
    def margins(self) -> Tensor:
        return self.rewards[0] - self.rewards[1]

    @cached_property
    def wins(self) -> Tensor:
        """1 where the chosen has the higher reward, and NaN where the margin is."""
        return torch.where(self.margins.isnan(), torch.nan, self.margins > 0)

    @cached_property
    def length_gaps(self) -> Tensor | None:
        return None if self.lengths is None else torch.sub(*self.lengths.chunk(2))


@dataclass(frozen=True, kw_only=True, eq=False)
class UnscoredPairs(Sequences):
    """Pairs as they were collated, for a loss that shows nothing. So ``tokens.logprobs`` is empty."""

    tokens: Scored

    def __len__(self) -> int:
        return len(self.tokens.layout) // 2


@dataclass(frozen=True, kw_only=True, eq=False)
class Supervised(Sequences):
    """One microbatch of supervised fine-tuning."""

    tokens: Scored
    #: Per token.
    losses: Tensor
    #: Whether the trainer's loss is the mean of ``losses``, with nothing added.
    is_whole_loss: bool = True
    #: What the trainer has added to the dataset's text. It is no part of a ``prompt_id``.
    end_token: str = ""

    def __len__(self) -> int:
        return len(self.tokens.layout)


@dataclass(frozen=True, kw_only=True, eq=False)
class HiddenSupervised(Sequences):
    """The same, with a loss that shows nothing of single tokens. So ``tokens.logprobs`` is empty."""

    tokens: Scored
    end_token: str = ""

    def __len__(self) -> int:
        return len(self.tokens.layout)


@dataclass(frozen=True, kw_only=True, eq=False)
class Unpaired(Sequences):
    """KTO's completions, each of them desirable or not."""

    tokens: Scored
    ref_logps: Tensor
    desirable: Tensor
    beta: float

    def __len__(self) -> int:
        return len(self.tokens.layout)

    @cached_property
    def logps(self) -> Tensor:
        return self.tokens.layout.sum(self.tokens.logprobs, self.tokens.mask)

    @cached_property
    def rewards(self) -> Tensor:
        return self.beta * (self.logps - self.ref_logps)


@dataclass(frozen=True, kw_only=True, eq=False)
class RatedPairs(Observation):
    """A reward model's scores of padded sequences: all the chosen, then all the rejected."""

    ids: Tensor
    attended: Tensor
    scores: Tensor
    #: ``[pairs]``.
    losses: Tensor
    end_token: str = ""

    def __len__(self) -> int:
        return self.scores.shape[0] // 2

    @cached_property
    def margins(self) -> Tensor:
        return torch.sub(*self.scores.chunk(2))
