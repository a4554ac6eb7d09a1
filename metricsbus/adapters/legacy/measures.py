"""The keys that mean something else in TRL 0.22 to 0.24. They are exact in the meaning that they have there."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from metricsbus.measures.declared import Values, metric
from metricsbus.measures.rollouts import no_signal
from metricsbus.measures.work import NEW_TOKENS
from metricsbus.observations.online import PolicyUpdate, Rollouts
from metricsbus.tensors.devices import wide


@dataclass(frozen=True, kw_only=True, eq=False)
class LegacyRollouts(Rollouts):
    #: Whether advantages are scaled by the deviation of the whole batch, and not of each group.
    scales_by_batch: bool
    #: What the trainer adds to its count of tokens.
    new_tokens: int

    @cached_property
    def paid_totals(self) -> Tensor:
        """Of all ranks. The trainer pays 0 for a completion that no function has scored; its row has no reward."""
        return self.all_totals.masked_fill(self.all_rewards.isnan().all(1), 0)


@dataclass(frozen=True, kw_only=True, eq=False)
class LegacyUpdate(PolicyUpdate):
    pass


@metric("reward", LegacyRollouts, replaces=True)
def reward(seen: LegacyRollouts) -> Values:
    return seen.local(seen.paid_totals)


@metric("reward_std", LegacyRollouts, replaces=True)
def deviation_within_groups(seen: LegacyRollouts) -> Values:
    return None if seen.scales_by_batch else seen.per_group(wide(seen.paid_totals), lambda groups: groups.std(1))


@metric("reward_std", LegacyRollouts, "std", replaces=True)
def deviation_over_groups(seen: LegacyRollouts) -> Values:
    return seen.local(seen.paid_totals) if seen.scales_by_batch else None


@metric("frac_reward_zero_std", LegacyRollouts, replaces=True)
def zero_deviation(seen: LegacyRollouts) -> Values:
    return None if seen.scales_by_batch else seen.per_group(seen.paid_totals, no_signal)


@metric(NEW_TOKENS, LegacyRollouts, "sum", per_example=False)
def new_tokens(seen: LegacyRollouts) -> Values:
    return torch.tensor(seen.new_tokens)


@metric("clip_ratio/low_min", LegacyUpdate, "min", replaces=True)
@metric("clip_ratio/high_max", LegacyUpdate, "max", replaces=True)
def clipping_extremes(seen: LegacyUpdate) -> Values:
    """These are extremes of each rank's microbatch mean, which no example defines. The trainer's values stand."""
    return None
