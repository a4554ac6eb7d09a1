"""What the collator, the samplers, ``Rewards`` and ``token_logprobs`` can tell of a loss that is written by hand.

Each makes an offer, which the collector drops if ``group_advantages``, a core loss or an adapter reports instead.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from metricsbus.collecting.collector import Collector
from metricsbus.collecting.fallbacks import Offer, Stage
from metricsbus.core import models
from metricsbus.core.collators import PreferenceCollator
from metricsbus.core.reporting import active_collector
from metricsbus.core.rollouts import Rollout
from metricsbus.observations.base import Observation
from metricsbus.observations.batch import Batch
from metricsbus.observations.offline import Pairs, Supervised, UnscoredPairs
from metricsbus.observations.online import Completions, GroupRewards, PolicyUpdate, total_reward
from metricsbus.observations.tokens import Scored
from metricsbus.tensors.layout import SequenceLayout

#: The models that are known to be trained.
_policies: WeakSet[nn.Module] = WeakSet()


class _Source(IntEnum):
    """Where the scores of a batch came from. The later, the better they describe the policy."""

    COLLATOR = 0
    UNKNOWN_MODEL = 1
    SEVERAL_UNKNOWN_MODELS = 2
    POLICY = 3
    WITH_GRADIENT = 4


def offer_inputs(trainer: Any, inputs: Any) -> None:
    """A trainer is about to work on this batch."""
    if (collector := active_collector()) is None:
        return
    _policies.add(models.language_model(trainer.model))
    collator, batch = getattr(trainer, "data_collator", None), collector.batch
    if not isinstance(collator, PreferenceCollator) or batch is None or not batch.paired:
        return
    if not isinstance(inputs, Mapping) or "completion_mask" not in inputs:
        return
    fields = dict(inputs)  # the trainer may take some out

    def make() -> Observation:
        layout, ids = SequenceLayout.from_batch(fields), fields["input_ids"]
        tokens = Scored(layout, ids, (layout.positions > 0) & (fields["completion_mask"] != 0), torch.empty(0))
        return UnscoredPairs(batch=batch, tokens=tokens, max_length=collator.max_length)

    collector.fallbacks.add(Offer(Stage.LOSS, make, _Source.COLLATOR))


def offer_completions(rollouts: Sequence[Rollout], n: int) -> None:
    """A sampler has drawn ``n`` completions for each prompt. Outside a batch they are not the trainer's examples."""
    collector = active_collector()
    if collector is None or collector.batch is None or not rollouts:
        return
    in_hand, size = collector.batch, len(rollouts)
    is_first = not any(offer.stage == Stage.GENERATION for offer in collector.fallbacks.offers)
    batch = in_hand.repeated(n) if is_first and size == n * in_hand.size else None
    collector.fallbacks.rollout_size = size
    # Copies, since the trainer may change the lists.
    prompt_ids, completion_ids = [[list(getattr(x, ids)) for x in rollouts] for ids in ("prompt_ids", "completion_ids")]
    truncated = [rollout.finish_reason == "length" for rollout in rollouts]

    def make() -> Observation:
        has_prompts = batch is not None and batch.columns.has("prompt")
        return Completions(
            batch=batch or collector.unbatched(size),
            prompts=batch.column("prompt") if batch is not None and has_prompts else [None] * size,
            completions=[None] * size,
            prompt_ids=prompt_ids,
            completion_ids=completion_ids,
            truncated=truncated,
        )

    collector.fallbacks.add(Offer(Stage.GENERATION, make))


def offer_rewards(rollouts: Sequence[Rollout], names: Sequence[str], values: Tensor, weights: Tensor) -> None:
    """``values`` is ``[completions, functions]``, for the batch in hand."""
    if (collector := active_collector()) is None or not rollouts:
        return
    batch, values, weights = collector.batch, values.clone(), weights.clone()
    # A prompt's completions were asked for together, or else its row was repeated.
    size = _common_run(x.group for x in rollouts)
    size = size if size > 1 else _common_run(x.prompt_ids for x in rollouts)
    lengths = [len(rollout.completion_ids) for rollout in rollouts]

    def make() -> Observation:
        totals = total_reward(values, weights).view(-1, size)
        return GroupRewards(
            batch=batch,
            rewards=dict(zip(names, values.unbind(1), strict=True)),
            weights=weights,
            group_size=size,
            advantages=(totals - totals.nanmean(1, keepdim=True)).flatten().nan_to_num(0.0),
            has_advantages=False,
            token_counts=torch.tensor(lengths),
        )

    collector.fallbacks.add(Offer(Stage.REWARDS, make))


def offer_scores(model: nn.Module | Tensor, scored: Scored) -> None:
    """A trainer may also score its batch under a reference, or under older weights. Those scores are left out."""
    collector = active_collector()
    if collector is None or collector.batch is None or (source := _source_of(model, scored, collector)) is None:
        return
    if any(offer.subject is scored.ids and offer.priority == source for offer in collector.fallbacks.offers):
        if source == _Source.UNKNOWN_MODEL:
            make = _without_scores(collector, collector.batch, scored.copy())
            collector.fallbacks.add(Offer(Stage.LOSS, make, _Source.SEVERAL_UNKNOWN_MODELS))
        return
    make = _with_scores(collector, collector.batch, scored.copy())
    collector.fallbacks.add(Offer(Stage.LOSS, make, source, scored.ids))


def _source_of(model: nn.Module | Tensor, scored: Scored, collector: Collector) -> _Source | None:
    """None if it cannot be the policy."""
    inner = None if isinstance(model, Tensor) else models.language_model(model)
    if scored.logprobs.requires_grad:
        if inner is not None:
            _policies.add(inner)
        return _Source.WITH_GRADIENT
    if collector.in_microbatch and not collector.evaluating:
        return None
    if inner is not None and not any(weight.requires_grad for weight in inner.parameters()):
        return None
    return _Source.POLICY if inner in _policies else _Source.UNKNOWN_MODEL


def _with_scores(collector: Collector, in_hand: Batch, tokens: Scored) -> Callable[[], Observation]:
    def make() -> Observation:
        size, rollout_size = len(tokens.layout), collector.fallbacks.rollout_size
        if in_hand.paired and size == 2 * in_hand.size:
            logps = tokens.layout.sum(tokens.logprobs, tokens.mask)
            return Pairs(batch=in_hand, tokens=tokens, logps=logps, ref_logps=None, beta=None)
        # Part of a rollout cannot be matched with its rows.
        fits = in_hand.size > 0 and size % in_hand.size == 0 and rollout_size in (None, size)
        batch = in_hand.repeated(size // in_hand.size) if fits else collector.unbatched(size)
        if rollout_size is not None:
            return PolicyUpdate(batch=batch, tokens=tokens)
        if batch is not in_hand:  # these are not the dataset's texts
            batch = Batch(batch.ids, batch.real)
        return Supervised(batch=batch, tokens=tokens, losses=-tokens.logprobs, is_whole_loss=False)

    return make


def _without_scores(collector: Collector, in_hand: Batch, tokens: Scored) -> Callable[[], Observation | None]:
    def make() -> Observation | None:
        collector.setup.notices.warn(
            "policy",
            "token_logprobs scored one batch twice with no gradient, and nothing tells which was the policy, so its "
            "log-probs and entropy are not logged. Pass the models instead of their logits, and freeze the reference.",
        )
        if not in_hand.paired or len(tokens.layout) != 2 * in_hand.size:
            return None
        return UnscoredPairs(batch=in_hand, tokens=replace(tokens, logprobs=torch.empty(0), entropy=None))

    return make


def _common_run(values: Iterable[Any]) -> int:
    """The largest size that cuts the values into runs of equal ones: 2 for a, a, b, b, b, b."""
    return math.gcd(*(len(list(run)) for _, run in itertools.groupby(values)))
