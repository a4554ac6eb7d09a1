"""Statistics for the live alerts. None of them is logged."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from metricsbus.measures.declared import Values, metric
from metricsbus.observations.base import Observation
from metricsbus.observations.offline import Pairs
from metricsbus.observations.online import Completions, GroupRewards, Rollouts
from metricsbus.recording.window import UNSLICED, Stat

#: Each is named as the series of ``checks/evidence.py`` that it feeds.
HEALTH = "~health/{}"
#: The first steps are also kept one by one. Otherwise a model that is wrecked at step 2 would leave nothing to compare
#: with in a log of ten steps.
EARLY_STEPS, AT_STEP = 10, "~step{}/{}"
BY_STEP = frozenset(
    [HEALTH.format(name) for name in ("groups", "reward", "varies")]
    + ["entropy", "kl", "completions/mean_length", "completions/clipped_ratio", "rewards/chosen", "rewards/accuracies"]
)


@metric(HEALTH, GroupRewards, only_in="train", sliced=False)
def of_groups(seen: GroupRewards) -> Values:
    """For each completion, a value of its group."""
    totals = seen.all_totals.view(-1, seen.group_size)
    high, low = totals.nan_to_num(-torch.inf).amax(1), totals.nan_to_num(torch.inf).amin(1)
    missing = seen.all_rewards.isnan().unflatten(0, (-1, seen.group_size))
    # A function that skips a whole group and leaves it to another may be meant for other prompts.
    lost = missing & (~missing.all(1, keepdim=True) | totals.isnan()[..., None])
    groups = torch.stack([totals.nanmean(1), high - low > 1e-6 * high.abs()], 1)
    means, varies = seen.local(groups.repeat_interleave(seen.group_size, 0)).unbind(1)
    if not seen.advantages_follow_totals and seen.flat is not None:
        varies = ~seen.flat
    values: dict[str, Tensor | tuple[Tensor, Tensor | None]] = {"groups": seen.leads, "varies": varies}
    values["reward"] = means, ~means.isnan()
    return values | dict(
        zip((f"lost/{name}" for name in seen.rewards), seen.local(lost.flatten(0, 1)).unbind(1), strict=True)
    )


# With a key of its own, since a subclass's formula replaces its parent's of the same key.
@metric(HEALTH.format("{}_text"), Completions, only_in="train", sliced=False)
def sameness(seen: Completions) -> Values:
    """Whether each completion is the one before it again, within a group and from one group to the next."""
    index = np.arange(len(seen))
    if isinstance(seen, Rollouts):
        is_first = (index + seen.start) % seen.group_size == 0
    elif seen.prompt_ids is not None:  # the core reports its completions before it knows their groups
        is_first = ~_repeats(seen.prompt_ids)
    else:
        return None
    is_same = torch.from_numpy(_repeats(seen.completion_ids))
    return {
        "same": (is_same, torch.from_numpy((index > 0) & ~is_first)),
        "one": (is_same, torch.from_numpy((index > 0) & is_first)),
    }


def _repeats(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    hashes = np.array(list(map(hash, map(tuple, sequences))))
    return np.append(False, hashes[1:] == hashes[:-1])[: len(hashes)]


def early_stats(seen: Observation, stats: Iterable[Stat], step: int) -> list[Stat]:
    """What a training step up to ``EARLY_STEPS`` records besides ``stats``."""
    early = [
        stat._replace(name=AT_STEP.format(step, stat.name), slice_by=UNSLICED) for stat in stats if stat.name in BY_STEP
    ]
    if not isinstance(seen, Pairs) or seen.tokens is None or seen.lengths is None:
        return early
    values = {}
    if step == 1 and seen.ref_logps is not None:
        gaps = (seen.logps - seen.ref_logps).abs() / seen.lengths.clamp(min=1).sqrt()
        values["reference_gap"] = gaps.view(2, -1).mean(0)
    if seen.max_length is not None:
        is_full = (seen.tokens.layout.lengths >= seen.max_length).view(2, -1).all(0)
        chosen, rejected = seen.logps.chunk(2)
        values["sides_cut"] = is_full & torch.isclose(chosen, rejected, rtol=1e-6, atol=0)
    return early + [Stat(HEALTH.format(name), "mean", one, None, seen.batch, UNSLICED) for name, one in values.items()]
