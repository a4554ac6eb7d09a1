"""Where a run stands: the few numbers that matter, with their trends."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from metricsbus.store.folder import METRICS
from metricsbus.store.lines import AlertsLine
from metricsbus.store.run import Run

Curve = dict[int, float]

_TRAINING = {
    "grpo": ("reward", "frac_reward_zero_std", "completions/mean_length", "entropy", "kl"),
    "dpo": ("loss", "rewards/accuracies", "rewards/margins", "rewards/chosen"),
    "kto": ("loss", "rewards/margins", "rewards/chosen", "kl"),
    "reward": ("loss", "accuracy", "margin"),
    None: ("loss", "mean_token_accuracy", "grad_norm"),
}
_EVALUATION = {"grpo": ("reward", "pass_at_1"), "dpo": ("loss", "rewards/accuracies"), "reward": ("loss", "accuracy")}
#: A run from the first release has no config, so its method is told by a key that only it logs.
_TELLING_KEYS = {"reward": "grpo", "rewards/accuracies": "dpo", "rewards/margins": "kto", "mean_reward": "reward"}
_MOST_SPLITS = 3


def curves(points: pa.Table, names: str) -> dict[str, dict[str, Curve]]:
    """The values of the keys that match a regular expression, by split, key and step, less the gaps."""
    chosen = points.filter(pc.match_substring_regex(points["key"].cast(pa.string()), names))
    found: dict[str, dict[str, Curve]] = {}
    columns = (chosen[name].to_pylist() for name in ("split", "key", "step", "value", "count", "exactness"))
    for split, key, step, value, count, exactness in zip(*columns, strict=True):
        if value is not None and math.isfinite(value) and not (exactness == "trainer" and count == 0):
            found.setdefault(split, {}).setdefault(key, {})[step] = value
    return found


def method_of(points: pa.Table, config: Mapping[str, Any]) -> str | None:
    keys = set(pc.unique(points["key"]).to_pylist())
    return config.get("method") or next((method for key, method in _TELLING_KEYS.items() if key in keys), None)


def numbers(points: pa.Table, method: str | None) -> Iterator[dict[str, Any]]:
    training, evaluation = _TRAINING.get(method, _TRAINING[None]), _EVALUATION.get(method or "", ("loss",))
    by_split = curves(points, f"^({'|'.join((*training, *evaluation))}|rewards/[^/]+/mean)$")
    for split in sorted(by_split, key=lambda name: (name != "train", name))[:_MOST_SPLITS]:
        logged = by_split[split]
        functions = [key for key in logged if key.endswith("/mean")]
        keys = [training[0], *functions * (len(functions) > 1), *training[1:]] if split == "train" else evaluation
        yield from ({"split": split, "key": key, **trend(logged[key])} for key in keys if key in logged)


def trend(curve: Curve) -> dict[str, Any]:
    """The means of the first and the last tenth of the logs, and whether the change is more than their noise."""
    steps, values = np.array(sorted(curve.items())).T
    tenth = max(len(values) // 10, 1)
    early, late = float(values[:tenth].mean()), float(values[-tenth:].mean())
    direction = None
    if len(values) >= 5:
        # The noise of one log, from the differences between neighbours, which a slow drift hardly touches.
        noise = np.median(np.abs(np.diff(values, 2))) / special.ndtri(0.75) / math.sqrt(6)
        change = abs(late - early)
        if change > max(3 * noise * math.sqrt(2 / tenth), abs(early) / 100):
            direction = "rising" if late > early else "falling"
        else:
            direction = "flat" if change <= abs(early) / 20 else "unclear"
    return {"early": early, "late": late, "trend": direction, "last_step": int(steps[-1]), "logs": len(values)}


def alerts(run: Run) -> list[dict[str, Any]]:
    return [{"step": line.step} | alert for line in run.read(METRICS, AlertsLine) for alert in line.alerts]
