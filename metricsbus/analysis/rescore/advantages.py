"""Totals and advantages as a run's trainer works them out, for all of its groups at once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from metricsbus.analysis.rescore.rollouts import StoredRollouts, starts_of
from metricsbus.reader import Run

#: Rewards are float32, so totals that are closer than this, relative to their size, are equal.
_ROUNDING = 1e-6
#: A stored advantage is reproduced if it is this close. Scaling magnifies float32's rounding.
_REPRODUCED = 0.01


@dataclass(frozen=True)
class Scores:
    """Each reward's values, unweighted and with NaN for None, and its weight."""

    values: Mapping[str, np.ndarray]
    weights: Mapping[str, float]

    def totals(self) -> np.ndarray:
        """NaN where every function gave None."""
        totals, is_scored = np.zeros(1), np.zeros(1, dtype=bool)
        with np.errstate(invalid="ignore"):  # a function may give inf
            for name, values in self.values.items():
                totals = totals + np.where(np.isnan(values), 0, values * self.weights[name])
                is_scored = is_scored | ~np.isnan(values)
        return np.where(is_scored, totals, np.nan)


@dataclass(frozen=True)
class AdvantageRule:
    """The defaults are GRPO's."""

    #: A completion's baseline leaves out its own reward, as in RLOO.
    leave_one_out: bool = False
    #: Whose standard deviation divides the centred rewards.
    scale: Literal["group", "batch", "none"] = "group"
    #: Each function is standardised within its group, before they are added up.
    standardise_functions: bool = False
    #: The advantages are standardised over their batch at the end.
    standardise_batch: bool = False
    clip: tuple[float, float] | None = None
    #: The weight of a completion's KL, summed over its tokens, that comes off its reward.
    kl_penalty: float = 0.0
    epsilon: float = 1e-4

    @property
    def needs_batches(self) -> bool:
        return self.scale == "batch" or self.standardise_batch

    def ranked_by(self, scores: Scores, rollouts: StoredRollouts) -> np.ndarray:
        """What the rewards say of each completion, before any penalty, baseline or scale."""
        if self.standardise_functions:
            values = {name: self._standardised(one, rollouts.group) for name, one in scores.values.items()}
            # A function that scored one completion of a group has no deviation there, and adds nothing.
            summed = np.nan_to_num(Scores(values, scores.weights).totals())
            return np.where(np.isnan(scores.totals()), np.nan, summed)
        return scores.totals() if self.clip is None else np.clip(scores.totals(), *self.clip)

    def advantages(self, scores: Scores, rollouts: StoredRollouts) -> np.ndarray:
        """A completion without a reward gets 0."""
        rewards, group = self.ranked_by(scores, rollouts), rollouts.group
        if self.kl_penalty:
            rewards = rewards - self.kl_penalty * np.nan_to_num(rollouts["kl"] * rollouts["length"])
        with np.errstate(all="ignore"):
            count, mean, deviation = _moments(rewards, group)
            advantages = rewards if self.standardise_functions else rewards - mean
            if self.leave_one_out:
                advantages = advantages * count / (count - 1)
            if self.scale != "none":
                deviation = deviation if self.scale == "group" else _moments(rewards, rollouts.batch)[2]
                advantages = advantages / (deviation + self.epsilon)
        if self.standardise_batch:
            advantages = self._standardised(advantages, rollouts.batch)
        return np.where(np.isfinite(advantages), advantages, 0.0)

    def unreproduced(self, scores: Scores, rollouts: StoredRollouts) -> int:
        """The number of groups whose stored advantages do not follow from these scores by this rule."""
        is_off = np.abs(self.advantages(scores, rollouts) - rollouts["advantage"]) > _REPRODUCED
        has_signal = rollouts.any_in_group(ranks_in_groups(self.ranked_by(scores, rollouts), rollouts.group) > 0)
        # Where all rewards are alike, the trainer's advantage is its rounding error over epsilon.
        is_off &= has_signal | (np.abs(rollouts["advantage"]) > 10 * _REPRODUCED)
        return len(np.unique(rollouts.group[is_off]))

    def _standardised(self, values: np.ndarray, sets: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            _, mean, deviation = _moments(values, sets)
            return (values - mean) / (deviation + self.epsilon)


def _moments(values: np.ndarray, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each value, the count, mean and sample deviation of its set, without NaNs."""
    known = ~np.isnan(values)
    count = np.bincount(sets, known)[sets]
    mean = np.bincount(sets, np.where(known, values, 0))[sets] / count
    squares = np.bincount(sets, np.where(known, (values - mean) ** 2, 0))[sets]
    return count, mean, np.sqrt(squares / (count - 1))


def ranks_in_groups(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """0 for a group's lowest value, 1 for the next, and -1 for NaN. Equal values share a rank."""
    order = np.lexsort((values, group))
    rising = values[order]
    with np.errstate(invalid="ignore"):
        rises = np.cumsum(np.diff(rising, prepend=rising[:1]) > _ROUNDING * np.clip(np.abs(rising), 1, 1e30))
    ranks = np.empty(len(values), dtype=np.int64)
    ranks[order] = rises - rises[starts_of(group)][group]
    return np.where(np.isnan(values), -1, ranks)


def rule_of(run: Run, stored: Scores, rollouts: StoredRollouts) -> AdvantageRule:
    """The run's own. One that has no such settings, as an import, gets the usual rule that best fits its advantages."""
    args = run.config.get("args") or {}
    if run.method == "rloo":
        clip = args.get("reward_clip_range")
        return AdvantageRule(
            leave_one_out=True,
            scale="none",
            standardise_batch=bool(args.get("normalize_advantages")),
            clip=(clip[0], clip[1]) if clip else None,
            kl_penalty=args.get("beta") or 0.0,
        )
    if args.get("multi_objective_aggregation") == "normalize_then_sum":
        return AdvantageRule(scale="none", standardise_functions=True, standardise_batch=True)
    if (scale := args.get("scale_rewards")) is not None:
        return AdvantageRule(scale={True: "group", False: "none"}.get(scale, scale))  # type: ignore[arg-type]
    usual = [AdvantageRule(epsilon=1e-6), AdvantageRule(), AdvantageRule(scale="batch"), AdvantageRule(scale="none")]
    usual.append(replace(usual[-1], leave_one_out=True))
    return min(usual, key=lambda rule: np.nansum(np.abs(rule.advantages(stored, rollouts) - rollouts["advantage"])))


def groups_per_batch(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """How many groups the trainer generated at once, in training and in an evaluation. None if that is unknown."""
    args = config.get("args") or {}
    size = args.get("num_generations")
    if not size or not args.get("generation_batch_size"):
        return None, None
    evaluated = (args.get("per_device_eval_batch_size") or 0) * (config.get("ranks") or 1)
    return args["generation_batch_size"] // size or None, evaluated // (
        args.get("num_generations_eval") or size
    ) or None
