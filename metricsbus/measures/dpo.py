"""The metrics of preference pairs: DPO's, and Online DPO's. A hand-written loss has no beta, and so no rewards."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from metricsbus.measures.declared import Merged, Values, after_merge, metric
from metricsbus.measures.dpo_loss import chosen_tokens
from metricsbus.measures.work import LOSS, TOKEN_LOSS
from metricsbus.observations.offline import Pairs
from metricsbus.observations.online import OnlinePairs
from metricsbus.recording.statistics import State
from metricsbus.tensors.devices import wide

MARGIN, LENGTH_GAP, MARGIN_PLUS_GAP = "~margin", "~length_gap", "~margin_plus_gap"
_CHOSEN, _REJECTED = 0, 1


@metric("rewards/accuracies", Pairs, replaces=True, chart="Preference")
@metric("rewards/accuracies/stderr", Pairs, "stderr", groups=("stderr",), only_in="eval")
def accuracy(seen: Pairs) -> Values:
    return None if seen.beta is None else seen.wins


@metric("rewards/margins", Pairs, replaces=True, chart="Preference")
@metric("rewards/margins/stderr", Pairs, "stderr", groups=("stderr",), only_in="eval")
@metric("pairs/margin", Pairs, "histogram", groups=("histograms",), chart="Preference")
@metric(MARGIN, Pairs, "std", groups=("pairs",))
def margin(seen: Pairs) -> Values:
    return None if seen.beta is None else seen.margins


@metric("rewards/chosen", Pairs, replaces=True, chart="Preference: rewards")
def chosen_reward(seen: Pairs) -> Values:
    return None if seen.beta is None else seen.rewards[_CHOSEN]


@metric("rewards/rejected", Pairs, replaces=True, chart="Preference: rewards")
def rejected_reward(seen: Pairs) -> Values:
    return None if seen.beta is None else seen.rewards[_REJECTED]


@metric("logps/chosen", Pairs, replaces=True, chart="Policy: log-probs")
def chosen_logp(seen: Pairs) -> Values:
    return seen.logps[: len(seen)]


@metric("logps/rejected", Pairs, replaces=True, chart="Policy: log-probs")
def rejected_logp(seen: Pairs) -> Values:
    return seen.logps[len(seen) :]


def _side(seen: Pairs, field: str, side: int) -> tuple[Tensor, Tensor] | None:
    """One of the per-token values, with the mask of one side's tokens."""
    tokens = seen.tokens
    if tokens is None or (values := getattr(tokens, field)) is None:
        return None
    if not tokens.layout.packed:
        return values.chunk(2)[side], tokens.mask.chunk(2)[side]
    return values, chosen_tokens(tokens) if side == _CHOSEN else chosen_tokens(tokens) ^ tokens.mask


@metric("logits/chosen", Pairs, replaces=True)
def chosen_logits(seen: Pairs) -> Values:
    return _side(seen, "mean_logits", _CHOSEN)


@metric("logits/rejected", Pairs, replaces=True)
def rejected_logits(seen: Pairs) -> Values:
    return _side(seen, "mean_logits", _REJECTED)


@metric("mean_token_accuracy", Pairs, replaces=True, chart="Policy")
def token_accuracy(seen: Pairs) -> Values:
    return _side(seen, "top1", _CHOSEN)


@metric(LOSS, Pairs)
def pair_loss(seen: Pairs) -> Values:
    return seen.losses


@metric(TOKEN_LOSS, Pairs)
def sft_loss(seen: Pairs) -> Values:
    chosen = _side(seen, "logprobs", _CHOSEN) if seen.losses is not None and seen.sft_weight else None
    return None if chosen is None else (-seen.sft_weight * chosen[0], chosen[1])


@metric("pairs/chosen_below_reference", Pairs, groups=("pairs",), chart="Policy")
def chosen_below_reference(seen: Pairs) -> Values:
    return None if seen.ref_logps is None else seen.rewards[_CHOSEN] < 0


@metric(LENGTH_GAP, Pairs, "std", groups=("pairs",))
def length_gap(seen: Pairs) -> Values:
    return None if seen.length_gaps is None or seen.beta is None else (seen.length_gaps, seen.margins.isfinite())


@metric(MARGIN_PLUS_GAP, Pairs, "std", groups=("pairs",))
def margin_plus_gap(seen: Pairs) -> Values:
    return None if seen.length_gaps is None or seen.beta is None else wide(seen.margins) + seen.length_gaps


@after_merge("pairs/margin_length_correlation", Pairs, groups=("pairs",), chart="Policy")
def margin_length_correlation(states: Mapping[str, State]) -> Merged:
    """Pearson's r, from var(x + y) = var(x) + var(y) + 2 cov(x, y)."""
    x, y, both = (states.get(name, State()) for name in (MARGIN, LENGTH_GAP, MARGIN_PLUS_GAP))
    if not x.weight == y.weight == both.weight or x.low >= x.high or y.low >= y.high:
        return None
    return max(-1.0, min(1.0, (both.spread - x.spread - y.spread) / (2 * math.sqrt(x.spread * y.spread)))), both.weight


def _kl(seen: OnlinePairs) -> Tensor:
    return torch.sub(*seen.objective_sums or (seen.logps, seen.ref_logps))


@metric("objective/kl", OnlinePairs, replaces=True)
def online_kl(seen: OnlinePairs) -> Values:
    return _kl(seen)


@metric("objective/entropy", OnlinePairs, replaces=True)
def online_entropy(seen: OnlinePairs) -> Values:
    return -(seen.objective_sums or [seen.logps])[0]


@metric("objective/non_score_reward", OnlinePairs, replaces=True)
def kl_penalty(seen: OnlinePairs) -> Values:
    return -seen.beta * _kl(seen)


@metric("objective/rlhf_reward", OnlinePairs, replaces=True)
def penalised_score(seen: OnlinePairs) -> Values:
    return seen.scores - seen.beta * _kl(seen), ~seen.scores.isnan()


@metric("objective/scores", OnlinePairs, replaces=True)
def score(seen: OnlinePairs) -> Values:
    return seen.scores, ~seen.scores.isnan()


@metric("objective/scores_margin", OnlinePairs, replaces=True)
def score_margin(seen: OnlinePairs) -> Values:
    return torch.sub(*seen.scores.chunk(2)), ~seen.scores.view(2, -1).isnan().any(0)


@metric("val/contain_eos_token", OnlinePairs, replaces=True)
def finished(seen: OnlinePairs) -> Values:
    return seen.finished


@metric("beta", OnlinePairs, replaces=True)
def beta(seen: OnlinePairs) -> Values:
    return torch.full((len(seen),), seen.beta, dtype=torch.float64)
