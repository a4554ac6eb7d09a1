"""The metrics of one rollout: its completions, rewards and groups. Each is measured once, however often it is used."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from metricsbus.measures.declared import Merged, Values, after_merge, metric, parts_of
from metricsbus.observations.correct import deciding_function
from metricsbus.observations.online import Completions, GroupRewards
from metricsbus.recording.statistics import State
from metricsbus.tensors.devices import send, wide

#: Each function's part in the learning signal.
SIGNAL = "~signal/{}"
#: For the alerts: completions in a rollout without any reward; the reward that says what is right; the others.
UNREWARDED, CORRECT, PAID = "~unrewarded", "~correct/{}", "~paid/{}"


@metric("reward", GroupRewards, replaces=True, chart="Reward")
@metric("reward_std", GroupRewards, "std", replaces=True, chart="Reward")
@metric("hist/reward", GroupRewards, "distribution", groups=("histograms",))
def reward(seen: GroupRewards) -> Values:
    return seen.totals, seen.rewarded


@metric("rewards/{}/mean", GroupRewards, replaces=True, chart="Reward")
@metric("rewards/{}/std", GroupRewards, "std", replaces=True)
def function_reward(seen: GroupRewards) -> Values:
    alone = len(seen.rewards) == 1
    return {name: (values, seen.rewarded if alone else ~values.isnan()) for name, values in seen.by_function.items()}


@metric("reward/stderr", GroupRewards, "stderr", groups=("stderr",), only_in="eval")
def group_reward(seen: GroupRewards) -> Values:
    means = seen.per_group(wide(seen.all_totals), lambda groups: groups.nanmean(1))
    return means, seen.leads & ~seen.per_group(seen.all_totals, lambda groups: groups.isnan().all(1))


@metric("hist/advantage", GroupRewards, "distribution", groups=("histograms",))
def advantage(seen: GroupRewards) -> Values:
    return (seen.advantages, seen.rewarded) if seen.has_advantages else None


def no_signal(groups: Tensor) -> Tensor:
    """``[groups]``: whether a group's rewards are all alike. One with a single reward among Nones is not, in TRL."""
    if groups.shape[1] == 1:
        return torch.ones_like(groups[:, 0], dtype=torch.bool)
    known = (groups == groups).sum(1)
    gaps = groups - groups.nansum(1, keepdim=True) / known.unsqueeze(1)
    return (((gaps * gaps).nansum(1) / (known - 1)).sqrt() <= 1e-8) & (known > 1)


@metric("frac_reward_zero_std", GroupRewards, replaces=True, chart="Reward")
def zero_deviation(seen: GroupRewards) -> Values:
    return seen.per_group(seen.all_totals, no_signal) if seen.advantages_follow_totals else seen.flat


@metric(SIGNAL, GroupRewards, "sum", groups=("shares",))
def signal(seen: GroupRewards) -> Values:
    rewards = wide(seen.all_rewards)
    gaps = seen.local(rewards) - seen.per_group(rewards, lambda groups: groups.nanmean(1))
    parts = (gaps * seen.function_weights * seen.advantages[:, None]).masked_fill_(gaps.isnan(), 0)
    return dict(zip(seen.rewards, parts.unbind(1), strict=True))


@after_merge("rewards/{}/share", GroupRewards, groups=("shares",), chart="Reward")
def share(states: Mapping[str, State]) -> Merged:
    signals = parts_of(SIGNAL, states)
    total = sum(state.total for state in signals.values())
    return {name: (state.total / total, state.weight) for name, state in signals.items()} if total else None


@metric("waste/token_share", GroupRewards, groups=("time",), only_in="train", sliced=False, chart="Throughput")
def wasted_tokens(seen: GroupRewards) -> Values:
    """Tokens teach nothing if their group has no advantage, or if the loss leaves them out."""
    if seen.token_counts is None or not seen.has_advantages:
        return None

    def all_alike(groups: Tensor) -> Tensor:
        varies = groups.nan_to_num(-torch.inf).amax(1) > groups.nan_to_num(torch.inf).amin(1)
        return ~varies.view(len(groups), -1).any(1)

    # Rounding can leave a small advantage in a group whose rewards are all alike, so this goes by the rewards.
    rewards = seen.all_totals if seen.advantages_follow_totals else seen.all_rewards
    wasted = (seen.per_group(rewards, all_alike) if seen.flat is None else seen.flat) | ~seen.rewarded
    return wasted if seen.masked is None else wasted | seen.masked, send(seen.token_counts, wasted.device)


@metric(UNREWARDED, GroupRewards, only_in="train", sliced=False)
def unrewarded(seen: GroupRewards) -> Values:
    return seen.all_totals.isnan().all().expand(len(seen))


@metric(CORRECT, GroupRewards, only_in="train", sliced=False)
def correctness(seen: GroupRewards) -> Values:
    if len(seen.rewards) == 1:
        return None
    if callable(seen.correct):
        return {"": (seen.local(seen.verdicts[0]), seen.local(seen.verdicts[1]))}
    name = deciding_function(seen.correct, seen.rewards)
    return None if name is None else {name: seen.by_function[name]}


@metric(PAID, GroupRewards, only_in="train", sliced=False)
def paid(seen: GroupRewards) -> Values:
    if len(seen.rewards) == 1:
        return None
    return dict(zip(seen.rewards, (seen.local(seen.all_rewards) * seen.function_weights).unbind(1), strict=True))


def _judged_groups(seen: GroupRewards) -> Tensor:
    return seen.leads.logical_and(seen.tally[1])


@metric("groups/{}", GroupRewards, groups=("groups",), chart="Reward")
def outcomes(seen: GroupRewards) -> Values:
    (right, tries), counted = seen.tally, _judged_groups(seen)
    all_right, all_wrong = right == tries, right.logical_not()
    kinds = {"all_right": all_right, "all_wrong": all_wrong, "mixed": ~(all_right | all_wrong)}
    return {name: (flags, counted) for name, flags in kinds.items()}


def pass_at(k: int, right: Tensor, tries: Tensor) -> Tensor:
    """The chance that k of a group's tries, drawn without replacement, hold a right one (Chen et al., 2021)."""
    drawn = torch.arange(k, device=right.device)
    return 1 - (wide((tries - right)[:, None] - drawn).clamp(min=0) / (tries[:, None] - drawn).clamp(min=1)).prod(1)


@metric("pass_at_{}", GroupRewards, groups=("groups",), only_in="eval", chart="Reward")
def pass_at_k(seen: GroupRewards) -> Values:
    right, tries = seen.tally
    ks = sorted({2**n for n in range(seen.group_size.bit_length())} | {seen.group_size})
    return {str(k): (pass_at(k, right, tries), seen.leads & (tries >= k)) for k in ks}


@metric("pass_at_1/stderr", GroupRewards, "stderr", groups=("groups", "stderr"), only_in="eval")
def pass_at_1(seen: GroupRewards) -> Values:
    return pass_at(1, *seen.tally), _judged_groups(seen)


@metric("completions/mean_length", Completions, replaces=True, chart="Completions")
@metric("completions/min_length", Completions, "min", replaces=True)
@metric("completions/max_length", Completions, "max", replaces=True)
@metric("hist/length", Completions, "distribution", groups=("histograms",))
def length(seen: Completions) -> Values:
    return seen.lengths


@metric("completions/mean_terminated_length", Completions, replaces=True)
@metric("completions/min_terminated_length", Completions, "min", replaces=True)
@metric("completions/max_terminated_length", Completions, "max", replaces=True)
def finished_length(seen: Completions) -> Values:
    return seen.lengths, seen.finished


@metric("completions/clipped_ratio", Completions, replaces=True, chart="Completions")
def truncated(seen: Completions) -> Values:
    return ~seen.finished


@metric("completions/mean_length_{}", GroupRewards, groups=("lengths",), chart="Completions")
def length_by_outcome(seen: GroupRewards) -> Values:
    if seen.token_counts is None:
        return None
    right, judged = map(seen.local, seen.verdicts)
    lengths = send(seen.token_counts, right.device)
    return {"right": (lengths, right), "wrong": (lengths, judged ^ right)}


def _calls_by_tool(seen: Completions) -> dict[str, Tensor]:
    """For each tool, ``[2, completions]``: its calls, and those that failed."""
    counts = {name: np.zeros((2, len(seen))) for name in seen.tools or ()}
    for row, calls in enumerate(seen.calls):
        for call in calls:
            # A name that the model made up is its text, and there is no end to them.
            name = call.name if seen.tools is None or call.name in seen.tools else "unknown"
            counts.setdefault(name, np.zeros((2, len(seen))))[:, row] += (1, call.failed)
    return {seen.label(name): torch.from_numpy(calls) for name, calls in counts.items()}


@metric("tools/{}/calls", Completions, "sum", groups=("tools",), chart="Tools")
def tool_calls(seen: Completions) -> Values:
    return {name: calls for name, (calls, _) in _calls_by_tool(seen).items()}


@metric("tools/{}/failure_rate", Completions, groups=("tools",), chart="Tools")
def tool_failures(seen: Completions) -> Values:
    return {name: (failures / calls, calls) for name, (calls, failures) in _calls_by_tool(seen).items()}
