"""Online DPO: the better of a prompt's two completions is the chosen one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from metricsbus.core.advantages import group_advantages
from metricsbus.core.losses import Count, one_of, share
from metricsbus.core.objectives import PairObjective, call_pair_objective
from metricsbus.core.reporting import about_sequences, report, without_rows
from metricsbus.core.rewards import Rewards
from metricsbus.core.rollouts import Rollout
from metricsbus.measures.dpo_loss import pair_losses
from metricsbus.observations.online import OnlinePairs
from metricsbus.observations.tokens import Scored

LOSSES = ("sigmoid", "ipo")


@dataclass(frozen=True)
class RankedPairs:
    prompts: list[Any]
    #: All the chosen, then all the rejected.
    rollouts: list[Rollout]
    #: Of each rollout; NaN where every reward function gave None.
    scores: Tensor


def rank_pairs(
    rollouts: Sequence[Rollout], rows: Sequence[Any], rewards: Rewards, missing_eos_penalty: float, **extra: Any
) -> RankedPairs:
    """Score two rollouts for each row, given side by side. A tie goes to the first."""
    with without_rows():  # the table has a row for each pair, and none for a single completion
        rewarded = rewards(rollouts, rows, **extra)
        group_advantages(rewarded, 2, scale_rewards="none")  # for its metrics: a pair is a group of two
    cut_short = torch.tensor([rollout.finish_reason == "length" for rollout in rollouts])
    scores = rewarded.total - missing_eos_penalty * cut_short
    winners = torch.arange(0, len(rollouts), 2) + (scores[1::2] > scores[::2])
    order = torch.cat([winners, winners ^ 1])
    return RankedPairs([row["prompt"] for row in rows], [rollouts[index] for index in order.tolist()], scores[order])


def online_dpo_loss(
    policy: Scored,
    reference: Scored,
    pairs: RankedPairs,
    *,
    beta: float,
    loss_type: str,
    objective: PairObjective | None = None,
    pair_mask: Tensor | None = None,
    num_pairs: Count = None,
) -> Tensor:
    """As ``dpo_loss``, but ``ipo`` is not divided by length, and a pair that lacks a score has a loss of 0."""
    layout, scores = policy.layout, pairs.scores.to(policy.logprobs.device)
    logps, ref_logps = (layout.sum(values, policy.mask) for values in (policy.logprobs, reference.logprobs.detach()))
    if objective is None:
        logratios = layout.sum(policy.logprobs - reference.logprobs.detach(), policy.mask)
        losses = pair_losses({one_of("loss_type", loss_type, LOSSES): 1.0}, logratios, torch.ones_like(logratios), beta)
    else:
        with about_sequences(len(pairs.prompts), layout):
            losses = call_pair_objective(objective, logps, ref_logps, layout.sum(policy.mask))
    losses = losses.masked_fill(scores.view(2, -1).isnan().any(0), 0)
    report(
        lambda: OnlinePairs(
            prompts=pairs.prompts,
            tokens=replace(policy, ref_logprobs=reference.logprobs),
            logps=logps,
            ref_logps=ref_logps,
            beta=beta,
            losses=losses,
            scores=scores,
            finished=torch.tensor([rollout.finish_reason == "stop" for rollout in pairs.rollouts]),
        )
    )
    used = torch.ones_like(losses, dtype=torch.bool) if pair_mask is None else pair_mask.to(losses.device)
    return share(losses, used, num_pairs)
