"""The metrics of SFT, KTO and reward models."""

from collections.abc import Mapping

import torch

from metricsbus.measures.declared import Merged, Values, after_merge, metric
from metricsbus.measures.work import LOSS
from metricsbus.observations.offline import RatedPairs, Sequences, Supervised, Unpaired
from metricsbus.recording.statistics import State

#: Marks a window as KTO's.
UNPAIRED = "~unpaired"


@metric("entropy", Sequences, replaces=True, chart="Policy")
def entropy(seen: Sequences) -> Values:
    return None if seen.tokens is None or seen.tokens.entropy is None else (seen.tokens.entropy, seen.tokens.mask)


@metric("mean_token_accuracy", Supervised, replaces=True)
def token_accuracy(seen: Supervised) -> Values:
    return None if seen.tokens.top1 is None else (seen.tokens.top1, seen.tokens.mask)


@metric(LOSS, Supervised)
def token_loss(seen: Supervised) -> Values:
    return (seen.losses, seen.tokens.mask) if seen.is_whole_loss else None


@metric(UNPAIRED, Unpaired)
def any_reward(seen: Unpaired) -> Values:
    return seen.rewards


@metric("rewards/chosen", Unpaired, replaces=True)
def desirable_reward(seen: Unpaired) -> Values:
    return seen.rewards, seen.desirable


@metric("rewards/rejected", Unpaired, replaces=True)
def undesirable_reward(seen: Unpaired) -> Values:
    return seen.rewards, ~seen.desirable


@metric("logps/chosen", Unpaired, replaces=True)
def desirable_logp(seen: Unpaired) -> Values:
    return seen.logps, seen.desirable


@metric("logps/rejected", Unpaired, replaces=True)
def undesirable_logp(seen: Unpaired) -> Values:
    return seen.logps, ~seen.desirable


@metric("logits/chosen", Unpaired, replaces=True)
def desirable_logits(seen: Unpaired) -> Values:
    logits = seen.tokens.mean_logits
    return None if logits is None else (logits, seen.tokens.mask & seen.desirable[:, None])


@metric("logits/rejected", Unpaired, replaces=True)
def undesirable_logits(seen: Unpaired) -> Values:
    logits = seen.tokens.mean_logits
    return None if logits is None else (logits, seen.tokens.mask & ~seen.desirable[:, None])


@after_merge("rewards/margins", Unpaired, replaces=True)
def unpaired_margin(states: Mapping[str, State]) -> Merged:
    """The difference of two means."""
    if UNPAIRED not in states:
        return None
    chosen, rejected = (states.get(f"rewards/{side}", State()).value("mean") for side in ("chosen", "rejected"))
    return None if chosen is None or rejected is None else chosen - rejected, states[UNPAIRED].weight


@metric("mean_reward", RatedPairs, replaces=True)
@metric("min_reward", RatedPairs, "min", replaces=True)
@metric("max_reward", RatedPairs, "max", replaces=True)
def score(seen: RatedPairs) -> Values:
    return seen.scores


@metric("margin", RatedPairs, replaces=True)
def score_margin(seen: RatedPairs) -> Values:
    return seen.margins


@metric("accuracy", RatedPairs, replaces=True)
def rating_accuracy(seen: RatedPairs) -> Values:
    return torch.where(seen.margins.isnan(), torch.nan, seen.margins > 0)


@metric(LOSS, RatedPairs)
def rating_loss(seen: RatedPairs) -> Values:
    return seen.losses
