"""Where a run stands: the few numbers that matter, with their trends."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from metricsbus.store.facts import Kind

Curve = dict[int, float]

#: The keys that are shown for training and for evaluations, by method, or else by kind.
_KEYS = {
    "rollouts": (
        ("reward", "frac_reward_zero_std", "completions/mean_length", "entropy", "kl"),
        ("reward", "pass_at_1"),
    ),
    "pairs": (("loss", "rewards/accuracies", "rewards/margins", "rewards/chosen"), ("loss", "rewards/accuracies")),
    "online_dpo": (("objective/scores", "objective/kl", "loss", "rewards/accuracies"), ("objective/scores", "loss")),
    "reward": (("loss", "accuracy", "margin"), ("loss", "accuracy")),
    "unpaired": (("loss", "rewards/margins", "rewards/chosen", "kl"), ("loss",)),
}
_OTHER_KEYS = (("loss", "mean_token_accuracy", "grad_norm"), ("loss",))
#: The chance that a curve which is only noise is said to rise or fall.
_FALSE_TREND_RATE = 0.005
#: When the loss is NaN, the Trainer logs 0 or an earlier loss, and a NaN margin counts as a miss.
_FALSE_WHEN_NAN = ("loss", "accuracy", "rewards/accuracies", "mean_token_accuracy")


def curves(points: pa.Table, names: str) -> dict[str, dict[str, Curve]]:
    """The values of the keys that match a regular expression, by split, key and step, less the gaps."""
    chosen = points.filter(pc.match_substring_regex(points["key"].cast(pa.string()), names))
    found: dict[str, dict[str, Curve]] = {}
    columns = (chosen[name].to_pylist() for name in ("split", "key", "step", "value", "count", "exactness"))
    for split, key, step, value, count, exactness in zip(*columns, strict=True):
        if value is not None and math.isfinite(value) and not (exactness == "trainer" and count == 0):
            found.setdefault(split, {}).setdefault(key, {})[step] = value
    return found


def numbers(points: pa.Table, kind: Kind, method: str | None) -> Iterator[dict[str, Any]]:
    training, evaluation = _KEYS.get(method or kind) or _KEYS.get(kind, _OTHER_KEYS)
    by_split = curves(_without_false_values(points), f"^({'|'.join((*training, *evaluation))}|rewards/[^/]+/mean)$")
    for split in sorted(by_split, key=lambda name: (name != "train", name)):
        logged = by_split[split]
        functions = [key for key in logged if key.endswith("/mean")]
        parts = functions if len(functions) > 1 else []
        keys = [training[0], *parts, *training[1:]] if split == "train" else evaluation
        yield from ({"split": split, "key": key, **trend(logged[key])} for key in keys if key in logged)


def _without_false_values(points: pa.Table) -> pa.Table:
    key, log = (points[name].cast(pa.string()) for name in ("key", "log"))
    is_broken = pc.or_(
        pc.and_(pc.equal(key, "nonfinite/loss"), pc.greater(points["value"], 0)),
        pc.and_(pc.equal(key, "grad_norm"), pc.is_nan(points["value"])),
    )
    is_false = pc.and_(pc.is_in(key, pa.array(_FALSE_WHEN_NAN)), pc.is_in(log, pc.unique(log.filter(is_broken))))
    return points.filter(pc.invert(is_false))


def trend(curve: Curve) -> dict[str, Any]:
    """The means of the first and the last tenth of the logs, and whether the change is more than their noise."""
    steps, values = np.array(sorted(curve.items())).T
    tenth = max(len(values) // 10, 1)
    early, late = float(values[:tenth].mean()), float(values[-tenth:].mean())
    direction = None
    if len(values) >= 5:
        # The noise of one log, from the differences between neighbours, which a slow drift hardly touches.
        noise = np.abs(np.diff(values, 2)).mean() * math.sqrt(math.pi / 12)
        # That estimate is as uncertain as a standard deviation from about half as many values.
        needed = -special.stdtrit(len(values) / 2, _FALSE_TREND_RATE / 2)
        change = abs(late - early)
        if change > max(needed * noise * math.sqrt(2 / tenth), abs(early) / 100):
            direction = "rising" if late > early else "falling"
        else:
            direction = "flat" if change <= abs(early) / 20 else "unclear"
    return {"early": early, "late": late, "trend": direction, "last_step": int(steps[-1]), "logs": len(values)}
