"""Advantages within groups of completions, which may lie on several ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metricsbus.core.losses import one_of
from metricsbus.core.ranks import from_all
from metricsbus.core.reporting import report
from metricsbus.core.rewards import Rewarded
from metricsbus.observations.online import GroupRewards, total_reward

SCALES = ("group", "batch", "none")
AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")


def group_advantages(
    rewards: Rewarded | Tensor | Sequence[float | None],
    group_size: int,
    *,
    scale_rewards: str | bool = "group",
    multi_objective_aggregation: str = "sum_then_normalize",
    accelerator: Any = None,
) -> Tensor:
    """``[completions]``: each reward less its group's mean, over a deviation plus 1e-4. A missing reward gets 0.

    Every ``group_size`` completions in a row are a group. With ``accelerator``, the row runs through all ranks in
    order, and every rank must call this. Rewards 1, 0, None, 1 give 0.58, -1.15, 0, 0.58.
    """
    scale = SCALES[0 if scale_rewards else 2] if isinstance(scale_rewards, bool) else scale_rewards
    one_of("scale_rewards", scale, SCALES)
    one_of("multi_objective_aggregation", multi_objective_aggregation, AGGREGATIONS)
    device = rewards.device if isinstance(rewards, Tensor) else "cpu"
    if not isinstance(rewards, Rewarded):
        if not isinstance(rewards, Tensor):
            rewards = torch.tensor([torch.nan if reward is None else reward for reward in rewards])
        if rewards.ndim != 1:
            raise ValueError(f"expected one reward for each completion, got shape {list(rewards.shape)}.")
        rewards = Rewarded(["reward"], rewards.detach().float()[:, None], torch.ones(1))
    parts = [torch.from_numpy(part) for part in from_all(rewards.values.cpu().numpy(), accelerator)]
    values, weights = torch.cat(parts), rewards.weights
    if group_size < 1 or len(values) % group_size or not len(values):
        raise ValueError(f"{len(values)} completions do not make whole groups of {group_size}.")
    if values.isinf().any():
        raise ValueError(f"the reward of completion {int(values.isinf().nonzero()[0, 0])} is infinite.")

    if multi_objective_aggregation == "normalize_then_sum":
        by_function = torch.stack([_standard(one, group_size, group_size) for one in values.double().unbind(1)], 1)
        every = _standard(total_reward(by_function, weights), len(values), len(values))
    else:
        span = {"group": group_size, "batch": len(values), "none": None}[scale]
        every = _standard(total_reward(values.double(), weights), group_size, span)
    start = sum(map(len, parts[: 0 if accelerator is None else accelerator.process_index]))
    mine = every[start : start + len(rewards.values)].nan_to_num(0.0).float()

    if len(mine):
        report(partial(_observed, rewards, values, group_size, start, mine))
    return mine.to(device)


def _observed(local: Rewarded, values: Tensor, group_size: int, start: int, advantages: Tensor) -> GroupRewards:
    """``values`` are the rewards of all ranks."""
    return GroupRewards(
        rewards=dict(zip(local.names, values.unbind(1), strict=True)),
        weights=local.weights,
        advantages=advantages,
        group_size=group_size,
        start=start,
        token_counts=None if local.lengths is None else torch.tensor(local.lengths),
        masked=None if local.masked is None else torch.tensor(local.masked),
    )


def _standard(values: Tensor, centred_by: int, scaled_by: int | None) -> Tensor:
    """Less the mean of each run of ``centred_by`` values, over the deviation of each run of ``scaled_by``."""

    def gaps(size: int) -> Tensor:
        return values.view(-1, size) - values.view(-1, size).nanmean(1, keepdim=True)

    if scaled_by is None:
        return gaps(centred_by).flatten()
    spread = gaps(scaled_by)
    deviation = (spread.square().nansum(1) / ((~spread.isnan()).sum(1) - 1).clamp(min=1)).sqrt()
    return gaps(centred_by).flatten() / (deviation.repeat_interleave(scaled_by) + 1e-4)
