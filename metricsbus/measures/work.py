"""What every kind of trainer has: its loss, and the tokens that it works through."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from metricsbus.measures.declared import Formula, Merged, Values, after_merge, metric
from metricsbus.observations.base import Observation
from metricsbus.observations.offline import RatedPairs, Sequences
from metricsbus.observations.online import Completions, OnlinePairs, PolicyUpdate
from metricsbus.recording.statistics import State

#: The loss is the sum of these two means, where they are recorded.
LOSS, TOKEN_LOSS = "~loss", "~token_loss"
#: The batches whose loss is known only as a whole, and takes in some filler.
FILLER_IN_LOSS = "~filler_in_loss"
#: Tokens new to the run; tokens through the loss; places in those batches, padding included.
NEW_TOKENS, TOKENS, PLACES = "~new_tokens", "~tokens", "~places"


@after_merge("loss", Observation, replaces=True, chart="Optimisation")
def loss(states: Mapping[str, State]) -> Merged:
    parts = [states[name] for name in (LOSS, TOKEN_LOSS) if name in states]
    means = [mean for part in parts if (mean := part.value("mean")) is not None]
    return (sum(means) if means else None, parts[0].weight) if parts else None


@after_merge("nonfinite/loss", Observation, sliced=False, chart="Optimisation: nonfinite/*")
def broken_losses(states: Mapping[str, State]) -> Merged:
    broken = [states[name] for name in (LOSS, TOKEN_LOSS) if name in states and states[name].nonfinite]
    return (broken[0].nonfinite, broken[0].nonfinite + broken[0].weight) if broken else None


def _masks(seen: Sequences | RatedPairs | PolicyUpdate) -> list[Tensor]:
    """The attention masks of what went through the model."""
    if isinstance(seen, RatedPairs):
        return [seen.attended]
    prompts = [seen.prompt_mask] if isinstance(seen, PolicyUpdate) and seen.prompt_mask is not None else []
    return [] if seen.tokens is None else [seen.tokens.layout.mask, *prompts]


def _work(key: str, *kinds: type) -> Callable[[Formula], Formula]:
    """Declare a sum over whole batches, filler included, for each of these kinds of observation."""

    def declare(formula: Formula) -> Formula:
        for kind in kinds:
            metric(key, kind, "sum", per_example=False)(formula)
        return formula

    return declare


@_work(TOKENS, Sequences, RatedPairs, PolicyUpdate)
def tokens(seen: Sequences | RatedPairs | PolicyUpdate) -> Values:
    counts = [mask.count_nonzero() for mask in _masks(seen)]
    return sum(counts[1:], counts[0]) if counts else None


@_work(PLACES, Sequences, RatedPairs, PolicyUpdate)
def places(seen: Sequences | RatedPairs | PolicyUpdate) -> Values:
    return torch.tensor(sum(mask.numel() for mask in _masks(seen)))


@_work(NEW_TOKENS, Sequences, RatedPairs, Completions)
def new_tokens(seen: Sequences | RatedPairs | Completions) -> Values:
    """A rollout's tokens are new when they are generated, not each time that they go through the loss."""
    if isinstance(seen, Completions):
        return seen.lengths.sum() + sum(map(len, seen.prompt_ids or ()))
    return None if isinstance(seen, OnlinePairs) else tokens(seen)


@after_merge("throughput/padding_share", Observation, groups=("throughput",), chart="Throughput")
def padding_share(states: Mapping[str, State]) -> Merged:
    used, given = (states.get(name, State()).total for name in (TOKENS, PLACES))
    return (1 - used / given, given) if given else None
