"""The log of some imported or rescored groups, under the keys that training uses."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from metricsbus.common.entry import Entry, Example
from metricsbus.text.content import Content, cut

#: The size of a sample table and of its cells, as in a run with the default settings.
_MAX_SAMPLES, _MAX_CHARS = 32, 8000

Group = Sequence[Example]
#: A value, and how many completions or groups are behind it.
Measured = dict[str, tuple[float, int]]


def log_of(groups: Sequence[Group], weights: Mapping[str, float], time: float) -> Entry:
    step, split = groups[0][0].step, groups[0][0].split
    measured = measure_groups(groups, weights)
    prefix = "" if split == "train" else f"{split}_"
    return Entry(
        step=step,
        split=split,
        time=time,
        metrics={prefix + key: float(value) for key, (value, _) in measured.items()},
        counts={prefix + key: count for key, (_, count) in measured.items()},
        exactness={prefix + key: "exact" for key in measured},
        samples=sample_rows(sample_groups(groups)),
    )


def measure_groups(groups: Sequence[Group], weights: Mapping[str, float]) -> Measured:
    """By key, without the split's prefix."""
    measured = _rewards(groups, weights) | _outcomes(groups)
    return measured | (_shares(groups, weights) if groups[0][0].split == "train" else _pass_rates(groups))


def _finite(examples: Sequence[Example], name: str) -> list[float]:
    values = (example.cells.get(name) for example in examples)
    return [value for value in values if isinstance(value, int | float) and math.isfinite(value)]


def _mean(key: str, values: Sequence[float]) -> Measured:
    return {key: (sum(values) / len(values), len(values))} if values else {}


def _rewards(groups: Sequence[Group], weights: Mapping[str, float]) -> Measured:
    examples = [example for group in groups for example in group]
    keys = {f"rewards/{name}": (f"rewards/{name}/mean", f"rewards/{name}/std") for name in weights}
    measured: Measured = {}
    for column, (mean, deviation) in ({"reward": ("reward", "reward_std")} | keys).items():
        values = _finite(examples, column)
        measured |= _mean(mean, values)
        if len(values) > 1:
            measured[deviation] = float(np.std(values, ddof=1)), len(values)
        if broken := sum(example.cells[column] is not None for example in examples) - len(values):
            measured[f"nonfinite/{mean}"] = broken, len(examples)
    rewards = [_finite(group, "reward") for group in groups]
    return measured | _mean("frac_reward_zero_std", [len(set(group)) == 1 for group in rewards for _ in group])


def _judged(groups: Sequence[Group]) -> list[list[float]]:
    return [outcomes for group in groups if (outcomes := _finite(group, "correct"))]


def _outcomes(groups: Sequence[Group]) -> Measured:
    judged = _judged(groups)
    return (
        _mean("groups/all_right", [all(group) for group in judged])
        | _mean("groups/all_wrong", [not any(group) for group in judged])
        | _mean("groups/mixed", [any(group) and not all(group) for group in judged])
    )


def _pass_rates(groups: Sequence[Group]) -> Measured:
    counts = [(len(group), int(sum(group))) for group in _judged(groups)]
    sizes = [size for size, _ in counts]
    # A prompt that is in the data twice makes one group of twice the size, which should not add a key.
    usual = max(set(sizes), key=sizes.count, default=0)
    measured: Measured = {}
    for k in [k for k in range(1, usual + 1) if k.bit_count() == 1 or k == usual]:
        chances = [1 - math.comb(size - right, k) / math.comb(size, k) for size, right in counts if size >= k]
        measured |= _mean(f"pass_at_{k}", chances)
    return measured


def _shares(groups: Sequence[Group], weights: Mapping[str, float]) -> Measured:
    """Each function's part of the sum of weight x (reward - its group's mean) x advantage."""
    signal: dict[str, float] = defaultdict(float)
    for name, weight in weights.items():
        for group in groups:
            cells = [[example.cells[f"rewards/{name}"], example.cells["advantage"]] for example in group]
            pairs = np.array(cells, dtype=float)
            rewards, advantages = pairs[np.isfinite(pairs).all(axis=1)].T
            if len(set(rewards)) > 1:
                signal[name] += weight * (rewards - rewards.mean()) @ advantages
    whole, count = sum(signal.values()), sum(map(len, groups))
    return {f"rewards/{name}/share": (signal[name] / whole, count) for name in weights} if whole else {}


def sample_groups(groups: Sequence[Group]) -> list[Group]:
    """Whole groups: those with the best and the worst completion, then a draw that is the same at every step."""
    drawn = sorted(groups, key=lambda group: group[0].prompt_id or "")
    best = max(drawn, key=lambda group: max(_finite(group, "reward"), default=-math.inf))
    worst = min(drawn, key=lambda group: min(_finite(group, "reward"), default=math.inf))
    kept: list[Group] = []
    count = 0
    for group in {id(group): group for group in [best, worst, *drawn]}.values():
        if not kept or count + len(group) <= _MAX_SAMPLES:
            kept.append(group[:_MAX_SAMPLES])
            count += len(group)
    return kept


def sample_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The dataset's columns, which may hold the answers, go in no table."""
    return [
        {"prompt_id": example.prompt_id}
        | {name: _shown(cell) for name, cell in example.cells.items() if example.roles.get(name) != "dataset"}
        for group in groups
        for example in group
    ]


def _shown(cell: Any) -> Any:
    return cut(cell.text, _MAX_CHARS) if isinstance(cell, Content) else cell
