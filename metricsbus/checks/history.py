"""The evidence of a run that is training: its windows so far, in bounded memory, and small enough for a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from metricsbus.checks.evidence import EvalScore, Evidence, Setting
from metricsbus.checks.falls import Scale
from metricsbus.checks.series import FIRST_STEPS, Series
from metricsbus.common.weight_change import WeightChange

#: A series has at most this many bins. The first steps and the newest are never joined.
_MOST_BINS, _NEWEST = 64, 24
_MOST_EVAL_SCORES = 200


class Bin(NamedTuple):
    """See :class:`Series`."""

    first: float
    last: float
    units: float
    total: float
    squares: float

    def joined(self, later: "Bin") -> "Bin":
        return Bin(
            self.first, later.last, self.units + later.units, self.total + later.total, self.squares + later.squares
        )


class Moments(NamedTuple):
    """Of the rewards of single completions."""

    completions: float
    total: float
    squares: float
    low: float
    high: float

    def joined(self, other: "Moments") -> "Moments":
        sums = (self.completions + other.completions, self.total + other.total, self.squares + other.squares)
        return Moments(*sums, min(self.low, other.low), max(self.high, other.high))

    def scale(self) -> Scale:
        variance = self.squares / self.completions - (self.total / self.completions) ** 2
        return Scale(self.low, self.high, math.sqrt(max(variance, 0.0)))


@dataclass
class History:
    #: That of the last training log; None before the first.
    step: int | None = None
    has_start: bool = False
    bins: dict[str, list[Bin]] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    eval_scores: list[EvalScore] = field(default_factory=list)

    def add(self, step: int, bins: Mapping[str, Sequence[Bin]], moments: Mapping[str, Moments]) -> None:
        self.step = step
        for name, new in bins.items():
            kept = self.bins.setdefault(name, [])
            kept += new
            while len(kept) > _MOST_BINS:
                _join_shortest(kept)
        for name, one in moments.items():
            self.moments[name] = self.moments[name].joined(one) if name in self.moments else one

    def add_eval_score(self, score: EvalScore) -> None:
        self.eval_scores.append(score)
        if len(self.eval_scores) > _MOST_EVAL_SCORES:
            # A fall is measured from the best, so the worst of the older ones is the least missed.
            older = [one for one in self.eval_scores[:-1] if one.split == score.split] or self.eval_scores[:1]
            self.eval_scores.remove(min(older, key=lambda one: one.mean))

    def evidence(self, setting: Setting, step: int, weights: WeightChange | None) -> Evidence:
        return Evidence(
            setting=setting,
            step=step,
            series={name: Series.of_bins(bins) for name, bins in self.bins.items() if bins},
            scales={name: moments.scale() for name, moments in self.moments.items() if self.bins.get(name)},
            has_start=self.has_start,
            weights={} if weights is None else {step: weights},
            eval_scores=self.eval_scores,
        )

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "History":
        return History(
            None if data["step"] is None else int(data["step"]),
            bool(data["has_start"]),
            {name: [Bin(*map(float, one)) for one in bins] for name, bins in data["bins"].items()},
            {name: Moments(*map(float, one)) for name, one in data["moments"].items()},
            [EvalScore(str(split), int(step), *map(float, rest)) for split, step, *rest in data["eval_scores"]],
        )


def _join_shortest(bins: list[Bin]) -> None:
    """Joins the two neighbours that cover the fewest steps for their age."""
    now, middle = bins[-1].last, range(FIRST_STEPS, len(bins) - _NEWEST - 1)
    costs = [(bins[index + 1].last - bins[index].first + 1) / (now - bins[index].first + 1) for index in middle]
    index = middle[costs.index(min(costs))]
    bins[index : index + 2] = [bins[index].joined(bins[index + 1])]
