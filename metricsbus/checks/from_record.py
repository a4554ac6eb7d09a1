"""The evidence in a record: from its examples where it has them, and else from its logs."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from metricsbus.checks.evidence import EVAL_KEYS, LOGGED, BrokenValues, EvalScore, Evidence, Setting
from metricsbus.checks.falls import Scale
from metricsbus.checks.series import Series
from metricsbus.checks.stored import StoredExamples

if TYPE_CHECKING:
    from metricsbus.reader import Examples, Run

#: Without examples: the logged means that stand in for a series.
_MEANS = {
    "rollouts": {
        "reward": "reward",
        "frac_reward_zero_std": "flat",
        "completions/clipped_ratio": "cut",
        "completions/mean_length": "length",
        "entropy": "entropy",
        "kl": "kl",
    },
    "pairs": {
        "rewards/accuracies": "reward",
        "rewards/chosen": "chosen_reward",
        "rewards/rejected": "rejected_reward",
        "pairs/chosen_below_reference": "chosen_below",
    },
}
#: The logged key whose count is that of the completions or pairs in a log.
_COUNTED = {"rollouts": "reward", "pairs": "rewards/accuracies"}
_NONFINITE = "nonfinite/"


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    #: NaN where metricsbus did not compute the value.
    counts: np.ndarray


Curves = Mapping[tuple[str, str], Curve]


def evidence_of(run: "Run", examples: "Examples | None") -> Evidence:
    # A reward model's pairs have scores, and no policy.
    kind = run.kind if run.kind in EVAL_KEYS and run.method != "reward" else "other"
    args, curves = run.config.get("args") or {}, _curves(run)
    stored = None if examples is None else StoredExamples(examples, kind)
    logs = np.unique(np.concatenate([[0], *(curve.steps for (split, _), curve in curves.items() if split == "train")]))
    series = {name: _per_log(curves["train", key], logs) for key, name in LOGGED.items() if ("train", key) in curves}
    group_size = args.get("num_generations") or 1
    if stored is not None and len(steps := stored.units["step"]):
        series, scales = series | stored.series(), stored.scales
        group_size = float(np.median(stored.units.get("size", 1)))
        first, last = int(steps.min()), int(steps.max())
    else:
        group_size = group_size if kind == "rollouts" else 1
        logged, scales = _from_logs(kind, curves, logs, group_size)
        series, first, last = series | logged, 1, 0
    setting = Setting(
        kind=kind,
        args=args,
        dtype=run.dtype,
        group_size=group_size,
        rows=run.training_set.rows,
        dropped=run.training_set.dropped,
        end_tokens=run.config.get("end_tokens") or {},
        has_reference=run.has_reference,
        correct=run.correct.function,
    )
    return Evidence(
        setting=setting,
        step=max(last, int(logs[-1]), run.ending.step or 0),
        series={name: one for name, one in series.items() if len(one)},
        scales=scales,
        has_start=first <= 1,
        weights=run.weights,
        broken=list(_broken(curves, logs)),
        eval_scores=list(_eval_scores(curves, EVAL_KEYS[kind])) if kind in EVAL_KEYS else [],
        run=run,
        stored=stored,
    )


def _curves(run: "Run") -> Curves:
    """The values that the checks read, by split and key, without their slices."""
    import pyarrow as pa
    import pyarrow.compute as arrow

    points = run.points()
    wanted = {
        *LOGGED,
        *_MEANS["rollouts"],
        *_MEANS["pairs"],
        "reward_std",
        *(f"{key}/stderr" for key in EVAL_KEYS.values()),
    }
    keys = [key for key in points["key"].unique().to_pylist() if key in wanted or key.startswith(_NONFINITE)]
    points = points.filter(arrow.is_in(points["key"], pa.array(keys, pa.string())))
    columns = ("step", "value", "count")
    grouped = points.group_by(["split", "key"], use_threads=False).aggregate([(name, "list") for name in columns])
    curves = {}
    for row in grouped.to_pylist():
        steps, values, counts = (np.array(row[f"{name}_list"], dtype=float) for name in columns)
        curves[row["split"], row["key"]] = Curve(steps.astype(int), values, counts)
    return curves


def _first_steps(steps: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """For the logs at ``steps``, the first step that each covers."""
    return np.minimum(logs[np.maximum(np.searchsorted(logs, steps) - 1, 0)] + 1, steps)


def _per_log(
    curve: Curve, logs: np.ndarray, units: np.ndarray | float = 1.0, variance: np.ndarray | float = 0.0
) -> Series:
    count = np.broadcast_to(units, curve.steps.shape)
    squares = count * (curve.values**2 + variance)
    series = Series(_first_steps(curve.steps, logs), curve.steps, count, count * curve.values, squares)
    return series[np.isfinite(squares) & (count > 0)]


def _from_logs(
    kind: str, curves: Curves, logs: np.ndarray, group_size: int
) -> tuple[dict[str, Series], dict[str, Scale]]:
    """The deviation of single rewards stands in for that of groups, which errs on the side of silence."""
    if (counted := curves.get(("train", _COUNTED.get(kind, "")))) is None:
        return {}, {}

    def at(steps: np.ndarray, curve: Curve, values: np.ndarray) -> np.ndarray:
        by_step = dict(zip(curve.steps.tolist(), values.tolist(), strict=True))
        return np.array([by_step.get(step, np.nan) for step in steps.tolist()])

    series = {}
    for key, name in _MEANS[kind].items():
        if (curve := curves.get(("train", key))) is not None:
            variance: np.ndarray | float = curve.values * (1 - curve.values) if name == "reward" else 0.0
            if key == "reward":
                deviations = curves.get(("train", "reward_std"))
                variance = np.nan if deviations is None else at(curve.steps, deviations, deviations.values) ** 2
            units = at(curve.steps, counted, counted.counts) / group_size
            series[name] = _per_log(curve, logs, units, variance)
    if "flat" in series:
        series["varies"] = series.pop("flat").scaled(1, 0)
    if not len(reward := series.get("reward", Series.of_bins([]))):
        return series, {}
    if kind == "pairs":
        return series, {"reward": Scale(0.0, 1.0, reward.variance**0.5)}
    # Values with this mean and deviation span at least this range, and exactly it if they are only right or wrong.
    deviation, means = reward.variance**0.5, reward.means
    low, high = min(means.min(), reward.mean - deviation), max(means.max(), reward.mean + deviation)
    return series, {"reward": Scale(float(low), float(high), deviation)}


def _broken(curves: Curves, logs: np.ndarray) -> Iterator[BrokenValues]:
    for (split, key), curve in curves.items():
        is_counted = key.startswith(_NONFINITE) and key != _NONFINITE
        if is_counted:
            is_broken = (curve.values > 0) & (curve.counts >= curve.values)
        else:
            is_broken = np.isnan(curve.values) & (key in ("loss", "grad_norm"))
        if is_broken.any():
            index = int(is_broken.argmax())
            last = int(curve.steps[index])
            first = int(_first_steps(curve.steps, logs)[index]) if split == "train" else last
            yield BrokenValues(
                key.removeprefix(_NONFINITE), split, first, last, curve.values[index] if is_counted else 1
            )


def _eval_scores(curves: Curves, key: str) -> Iterator[EvalScore]:
    for (split, name), errors in curves.items():
        means = curves.get((split, key))
        if name == f"{key}/stderr" and means is not None and np.array_equal(means.steps, errors.steps):
            for step, mean, error, count in zip(means.steps, means.values, errors.values, errors.counts, strict=True):
                yield EvalScore(split, int(step), float(mean), float(error), float(count))
