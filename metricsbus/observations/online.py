"""Observations of trainers that learn from their own completions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.observations.base import Observation
from metricsbus.observations.correct import Correct, judge
from metricsbus.observations.offline import Pairs
from metricsbus.observations.tokens import Scored
from metricsbus.tensors.devices import send
from metricsbus.text import keys
from metricsbus.text.content import ToolCall, calls_in


@dataclass(frozen=True, kw_only=True, eq=False)
class Completions(Observation):
    """What this rank generated."""

    about = "rollouts"

    #: Text or chats, one for each completion. One that is None is decoded from its ids.
    prompts: Sequence[Any]
    completions: Sequence[Any]
    completion_ids: Sequence[Sequence[int]]
    #: For each completion, whether it was cut off before its end token.
    truncated: Sequence[bool]
    #: They count in ``num_tokens``.
    prompt_ids: Sequence[Sequence[int]] | None = None
    #: For each token: 1 if the model wrote it, and 0 if a tool or an environment did.
    written: Sequence[Sequence[int]] | None = None
    #: The tools on offer, if known. A model may call others, which then share the name ``unknown``.
    tools: Collection[str] | None = None
    #: Further table columns.
    extras: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: Where an environment reads more of a dataset's row than the prompt shows: that row, which then names the task.
    tasks: Sequence[Mapping[str, Any] | None] | None = None
    #: Turns a tool's name into part of a key.
    label: Callable[[str], str] = keys.spelled

    def __post_init__(self) -> None:
        names = ("prompts", "completions", "truncated", "prompt_ids", "written", "tasks")
        self._check_lengths(len(self), **{name: getattr(self, name) for name in names})

    def __len__(self) -> int:
        return len(self.completion_ids)

    @cached_property
    def lengths(self) -> Tensor:
        """The tokens that the model wrote, on the host."""
        counts = map(len, self.completion_ids) if self.written is None else map(sum, self.written)
        return torch.from_numpy(np.fromiter(counts, np.int64))

    @cached_property
    def calls(self) -> list[list[ToolCall]]:
        return list(map(calls_in, self.completions))

    @cached_property
    def finished(self) -> Tensor:
        return torch.from_numpy(~np.array(self.truncated, dtype=bool))


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupRewards(Observation):
    """What completions were paid. Every ``group_size`` of them in a row are a group."""

    #: For each reward function, a value for each completion; None or NaN where it gave none. Where groups span
    #: ranks, these are the values of all ranks, and this rank's begin at ``start``.
    rewards: Mapping[str, Tensor | Sequence[float | None]]
    #: Of this rank's completions.
    advantages: Tensor
    group_size: int
    #: Of each function in the total; 1 by default.
    weights: Tensor | Sequence[float] | None = None
    start: int = 0
    #: The tokens in each completion, and whether the loss leaves it out.
    token_counts: Tensor | None = None
    masked: Tensor | None = None
    #: False if advantages depend on more than each group's own totals. ``flat`` then says which groups have none.
    advantages_follow_totals: bool = True
    flat: Tensor | None = None
    correct: Correct = None
    #: False if the trainer works out its own. ``advantages`` are then the rewards less their group's mean.
    has_advantages: bool = True

    def __post_init__(self) -> None:
        count = len(next(iter(self.rewards.values()), ()))
        self._check_lengths(count, **{f"rewards[{name!r}]": values for name, values in self.rewards.items()})
        self._check_lengths(len(self.rewards), weights=self.weights)
        if self.group_size < 1 or count % self.group_size or self.start + len(self.advantages) > count:
            raise ValueError(
                f"{type(self).__name__}: {count} rewards must be whole groups of {self.group_size}, "
                f"and cover the {len(self.advantages)} advantages."
            )

    def __len__(self) -> int:
        return self.advantages.shape[0]

    @cached_property
    def all_rewards(self) -> Tensor:
        """``[completions of all ranks, functions]``."""
        return torch.stack([send(_numbers(values), self.advantages.device) for values in self.rewards.values()], 1)

    @cached_property
    def function_weights(self) -> Tensor:
        given = [1.0] * len(self.rewards) if self.weights is None else self.weights
        return send(_numbers(given), self.advantages.device)

    @cached_property
    def all_totals(self) -> Tensor:
        return total_reward(self.all_rewards, self.function_weights)

    @cached_property
    def totals(self) -> Tensor:
        return self.local(self.all_totals)

    @cached_property
    def rewarded(self) -> Tensor:
        """Which of this rank's completions have any reward."""
        return ~self.totals.isnan()

    @cached_property
    def by_function(self) -> dict[str, Tensor]:
        return dict(zip(self.rewards, self.local(self.all_rewards).unbind(1), strict=True))

    @cached_property
    def verdicts(self) -> tuple[Tensor, Tensor]:
        """For the completions of all ranks: which are right, and which could be judged at all."""
        return judge(self.correct, dict(zip(self.rewards, self.all_rewards.unbind(1), strict=True)), self.all_totals)

    @cached_property
    def tally(self) -> tuple[Tensor, ...]:
        """For each of this rank's completions: how many of its group are right, and how many were judged."""
        return tuple(self.per_group(flags, lambda groups: groups.sum(1)) for flags in self.verdicts)

    @cached_property
    def leads(self) -> Tensor:
        """Which completions are the first of their group. A group counts on the rank that holds that one."""
        return self._indices % self.group_size == 0

    def local(self, values: Tensor) -> Tensor:
        """This rank's part of values for all ranks."""
        return values if values.shape[0] == len(self) else values[self.start : self.start + len(self)]

    def per_group(self, values: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Reduce ``[groups, group_size, ...]``, and give each of this rank's completions its group's result."""
        return reduce(values.unflatten(0, (-1, self.group_size))).index_select(0, self._groups)

    @cached_property
    def _indices(self) -> Tensor:
        return torch.arange(self.start, self.start + len(self), device=self.advantages.device)

    @cached_property
    def _groups(self) -> Tensor:
        return self._indices // self.group_size


@dataclass(frozen=True, kw_only=True, eq=False)
class Rollouts(Completions, GroupRewards):
    """This rank's completions with their rewards and advantages. Observe them once, however often they are used."""

    def __post_init__(self) -> None:
        Completions.__post_init__(self)
        GroupRewards.__post_init__(self)
        self._check_lengths(len(self), advantages=self.advantages)
        if self.token_counts is None:
            object.__setattr__(self, "token_counts", self.lengths)


@dataclass(frozen=True, kw_only=True, eq=False)
class QueuedRollouts(Observation):
    """Completions that another process scored. They come one by one, so they give rows but no metrics."""

    about = "rollouts"

    completions: Completions
    groups: Sequence[int]
    totals: Sequence[float | None]
    advantages: Sequence[float]

    def __len__(self) -> int:
        return len(self.completions)


@dataclass(frozen=True, kw_only=True, eq=False)
class Clipping:
    """Each completion's share of ratios that were clipped below and above."""

    low: Tensor
    high: Tensor
    #: The tokens behind each share; None where a completion has one ratio.
    tokens: Tensor | None
    #: CISPO only caps the ratio, and has a key of its own.
    capped_only: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class PolicyUpdate(Observation):
    """One microbatch of completions going through the loss."""

    tokens: Scored
    #: Per token.
    kl: Tensor | None = None
    #: Per completion or per token. Its mean is the trainer's loss, which makes ``eval_loss`` exact.
    losses: Tensor | None = None
    #: The prompts' attention mask, if ``tokens`` has the completions alone.
    prompt_mask: Tensor | None = None
    clipping: Clipping | None = None
    #: The trainer's log-prob less the sampler's, per token; NaN where the sampler gave none.
    sampler_gap: Tensor | None = None
    #: The sampler correction as it is ``raw`` and as it is ``used``, and where it was ``modified``.
    correction: Mapping[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens.layout)


@dataclass(frozen=True, kw_only=True, eq=False)
class HiddenUpdate(Observation):
    """Completions going through a loss that cannot be followed. It still tells which step used them."""

    size: int

    def __len__(self) -> int:
        return self.size


@dataclass(frozen=True, kw_only=True, eq=False)
class ReferenceGap(Observation):
    """RLOO's KL, which it takes once, with the rollout: the policy's log-prob less the reference's, per token."""

    gaps: Tensor
    mask: Tensor

    def __len__(self) -> int:
        return self.gaps.shape[0]


@dataclass(frozen=True, kw_only=True, eq=False)
class OnlinePairs(Pairs):
    """Pairs that the policy wrote itself. The tensors are ``[2 * pairs]``, the chosen first."""

    prompts: Sequence[Any]
    ref_logps: Tensor
    beta: float
    #: What the reward functions gave; NaN for None.
    scores: Tensor
    finished: Tensor
    #: The policy's and the reference's log-probs as the ``objective/`` keys sum them, if not as ``logps``.
    objective_sums: tuple[Tensor, Tensor] | None = None
    #: The same with padding, which TRL's own sums include.
    padded_sums: tuple[Tensor, Tensor] | None = None

    def as_the_trainer_has_it(self) -> "OnlinePairs":
        return replace(self, objective_sums=self.padded_sums)


def total_reward(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over ``[completions, functions]``. NaN stands for None, and stays only if all are None."""
    total = (rewards * send(weights, rewards.device)).nansum(1)
    return total.masked_fill(rewards.isnan().all(1), torch.nan)


def _numbers(values: Tensor | Sequence[float | None]) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float32))
