"""The metrics of one GRPO update. Those of its rollout are in ``rollouts.py``."""

from collections.abc import Mapping

from torch import Tensor

from metricsbus.measures.declared import Merged, Values, after_merge, metric
from metricsbus.measures.grpo_loss import k3
from metricsbus.measures.work import LOSS
from metricsbus.observations.online import Clipping, PolicyUpdate, ReferenceGap
from metricsbus.recording.statistics import State
from metricsbus.text import keys

SAMPLER_RATIO, SAMPLER_WEIGHT = "~sampler_ratio", "~sampler_weight"


def _masked(seen: PolicyUpdate, values: Tensor | None) -> Values:
    """Values that are per token get the mask; those that are per completion need none."""
    return None if values is None else (values, None if values.ndim == 1 else seen.tokens.mask)


@metric("kl", PolicyUpdate, replaces=True, chart="Policy")
def kl(seen: PolicyUpdate) -> Values:
    return _masked(seen, seen.kl)


@metric("kl", ReferenceGap, replaces=True, chart="Policy")
def rollout_kl(seen: ReferenceGap) -> Values:
    return seen.gaps, seen.mask


@metric("entropy", PolicyUpdate, replaces=True, chart="Policy")
def entropy(seen: PolicyUpdate) -> Values:
    return _masked(seen, seen.tokens.entropy)


@metric(LOSS, PolicyUpdate)
def loss(seen: PolicyUpdate) -> Values:
    return _masked(seen, seen.losses)


def _two_sided(seen: PolicyUpdate) -> Clipping | None:
    return None if seen.clipping is None or seen.clipping.capped_only else seen.clipping


@metric("clip_ratio/low_mean", PolicyUpdate, replaces=True, sliced=False)
def clipped_below(seen: PolicyUpdate) -> Values:
    return (clipping.low, clipping.tokens) if (clipping := _two_sided(seen)) else None


@metric("clip_ratio/high_mean", PolicyUpdate, replaces=True, sliced=False)
def clipped_above(seen: PolicyUpdate) -> Values:
    return (clipping.high, clipping.tokens) if (clipping := _two_sided(seen)) else None


def _by_completion(clipping: Clipping, shares: Tensor) -> Values:
    return shares, None if clipping.tokens is None else clipping.tokens > 0


@metric("clip_ratio/low_min", PolicyUpdate, "min", replaces=True)
def least_clipped_below(seen: PolicyUpdate) -> Values:
    return _by_completion(clipping, clipping.low) if (clipping := _two_sided(seen)) else None


@metric("clip_ratio/high_max", PolicyUpdate, "max", replaces=True)
def most_clipped_above(seen: PolicyUpdate) -> Values:
    return _by_completion(clipping, clipping.high) if (clipping := _two_sided(seen)) else None


@metric("clip_ratio/region_mean", PolicyUpdate, replaces=True, sliced=False, chart="Policy")
def clipped(seen: PolicyUpdate) -> Values:
    return (clipping.low + clipping.high, clipping.tokens) if (clipping := _two_sided(seen)) else None


@metric("cispo_clip_ratio", PolicyUpdate, replaces=True, sliced=False)
def capped(seen: PolicyUpdate) -> Values:
    clipping = seen.clipping
    return (clipping.high, clipping.tokens) if clipping is not None and clipping.capped_only else None


def _sampled(seen: PolicyUpdate, gap: Tensor) -> Tensor:
    """The tokens for which the sampler gave a log-prob."""
    return seen.tokens.mask & ~gap.isnan()


@metric("sampler/kl", PolicyUpdate, groups=("sampler",), sliced=False, chart="Policy")
def sampler_kl(seen: PolicyUpdate) -> Values:
    return None if (gap := seen.sampler_gap) is None else (k3(gap), _sampled(seen, gap))


@metric(SAMPLER_RATIO, PolicyUpdate, "std", groups=("sampler",), sliced=False)
def sampler_ratio(seen: PolicyUpdate) -> Values:
    return None if (gap := seen.sampler_gap) is None else (gap.exp(), _sampled(seen, gap))


@after_merge("sampler/ess", PolicyUpdate, groups=("sampler",), chart="Policy")
def effective_sample_size(states: Mapping[str, State]) -> Merged:
    """(sum of ratios)² / (n * sum of squared ratios)."""
    ratios = states.get(SAMPLER_RATIO, State())
    return (
        (1 / (1 + ratios.spread * ratios.weight / ratios.total / ratios.total), ratios.weight) if ratios.total else None
    )


@metric("sampling/sampling_logp_difference/mean", PolicyUpdate, replaces=True, sliced=False)
@metric("sampling/sampling_logp_difference/max", PolicyUpdate, "max", replaces=True)
def sampler_distance(seen: PolicyUpdate) -> Values:
    return None if (gap := seen.sampler_gap) is None or not seen.correction else (gap.abs(), _sampled(seen, gap))


@metric("sampling/importance_sampling_ratio/mean", PolicyUpdate, replaces=True, sliced=False)
@metric("sampling/importance_sampling_ratio/min", PolicyUpdate, "min", replaces=True)
@metric("sampling/importance_sampling_ratio/max", PolicyUpdate, "max", replaces=True)
def correction(seen: PolicyUpdate) -> Values:
    return _masked(seen, seen.correction.get("used"))


@metric("sampling/raw_importance_sampling_ratio/mean", PolicyUpdate, replaces=True, sliced=False)
@metric("sampling/raw_importance_sampling_ratio/min", PolicyUpdate, "min", replaces=True)
@metric("sampling/raw_importance_sampling_ratio/max", PolicyUpdate, "max", replaces=True)
def raw_correction(seen: PolicyUpdate) -> Values:
    return _masked(seen, seen.correction.get("raw"))


@metric("sampling/frac_modified_importance_sampling_ratio", PolicyUpdate, replaces=True, sliced=False)
def correction_was_bounded(seen: PolicyUpdate) -> Values:
    return _masked(seen, seen.correction.get("modified"))


@metric(SAMPLER_WEIGHT, PolicyUpdate, groups=("time",), only_in="train", sliced=False)
def sampler_weight(seen: PolicyUpdate) -> Values:
    """The weight that the sampler correction gives each token in the loss."""
    if (used := seen.correction.get("used")) is None:
        return None
    return used, seen.tokens.layout.sum(seen.tokens.mask) if used.ndim == 1 else seen.tokens.mask


def _weight_lost(states: Mapping[str, State]) -> float | None:
    """Uncut importance ratios have a mean of 1, so what the mean lacks was masked or truncated away."""
    kept = states.get(SAMPLER_WEIGHT, State()).value("mean")
    return None if kept is None else max(1 - kept, 0.0)


@after_merge("waste/sampler_share", PolicyUpdate, groups=("time",), only_in="train", sliced=False, chart="Throughput")
def sampler_waste(states: Mapping[str, State]) -> Merged:
    return None if (lost := _weight_lost(states)) is None else (lost, states[SAMPLER_WEIGHT].weight)


@after_merge("waste/token_share", PolicyUpdate, groups=("time",), only_in="train", sliced=False, chart="Throughput")
def waste_with_sampler(states: Mapping[str, State]) -> Merged:
    """If 20% of a rollout's tokens teach nothing, and the correction halves the weight of the rest, 60% is waste."""
    rollout, lost = states.get(f"{keys.DIAGNOSTIC}waste/token_share", State()), _weight_lost(states)
    if lost is None or (wasted := rollout.value("mean")) is None:
        return None
    return wasted + (1 - wasted) * lost, rollout.weight
