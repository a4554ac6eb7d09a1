"""What a log says of some imported or rescored groups, under the keys that training uses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from metricsbus.common.entry import Example
from metricsbus.text.content import Content, cut

#: The size of a sample table and of its cells, as in a run with the default settings.
_MAX_SAMPLES, _MAX_CHARS = 32, 8000

Group = Sequence[Example]
#: A value, and how many completions or groups are behind it.
Measured = dict[str, tuple[float, int]]


def measure_groups(groups: Sequence[Group], weights: Mapping[str, float]) -> Measured:
    examples = [example for group in groups for example in group]
    given = {
        cell: [one.cells.get(cell) for one in examples] for cell in ("advantage", "correct", *_reward_keys(weights))
    }
    cells = {cell: np.array(values, dtype=float) for cell, values in given.items()}
    for cell in _reward_keys(weights):  # unlike None, a NaN in a file counts as broken
        cells[cell][np.isnan(cells[cell]) & [value is not None for value in given[cell]]] = np.inf
    numbers = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    return measure_columns(numbers, cells, weights, examples[0].split)


def measure_columns(
    group: np.ndarray, cells: Mapping[str, np.ndarray], weights: Mapping[str, float], split: str
) -> Measured:
    """By key, without the split's prefix. ``group`` numbers each completion's group; a missing cell is NaN."""
    group = np.unique(group, return_inverse=True)[1]
    judged = np.isfinite(cells["correct"])
    tries, right = np.bincount(group, judged), np.bincount(group, judged & (cells["correct"] > 0))
    tries, right = tries[tries > 0].astype(int), right[tries > 0].astype(int)
    measured = _rewards(group, cells, weights) | _outcomes(tries, right)
    return measured | (_shares(group, cells, weights) if split == "train" else _pass_rates(tries, right))


def _mean(key: str, values: np.ndarray) -> Measured:
    return {key: (float(values.mean()), len(values))} if len(values) else {}


def _varies(group: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, whether its group has another one."""
    some = np.empty(group.max(initial=0) + 1)
    some[group] = values
    return np.bincount(group, values != some[group])[group] > 0


def _rewards(group: np.ndarray, cells: Mapping[str, np.ndarray], weights: Mapping[str, float]) -> Measured:
    measured: Measured = {}
    for cell, (mean, deviation) in _reward_keys(weights).items():
        values = cells[cell][np.isfinite(cells[cell])]
        measured |= _mean(mean, values)
        if len(values) > 1:
            measured[deviation] = float(values.std(ddof=1)), len(values)
        if broken := int(np.isinf(cells[cell]).sum()):
            measured[f"nonfinite/{mean}"] = broken, len(group)
    scored = np.isfinite(cells["reward"])
    return measured | _mean("frac_reward_zero_std", ~_varies(group[scored], cells["reward"][scored]))


def _reward_keys(weights: Mapping[str, float]) -> dict[str, tuple[str, str]]:
    """For each cell, the keys of its mean and its deviation."""
    by_function = {f"rewards/{name}": (f"rewards/{name}/mean", f"rewards/{name}/std") for name in weights}
    return {"reward": ("reward", "reward_std")} | by_function


def _outcomes(tries: np.ndarray, right: np.ndarray) -> Measured:
    return (
        _mean("groups/all_right", right == tries)
        | _mean("groups/all_wrong", right == 0)
        | _mean("groups/mixed", (right > 0) & (right < tries))
    )


def _pass_rates(tries: np.ndarray, right: np.ndarray) -> Measured:
    counts = list(zip(tries.tolist(), right.tolist(), strict=True))
    # A prompt that is in the data twice makes one group of twice the size, which should not add a key.
    usual = int(np.bincount(tries, minlength=1).argmax())
    measured: Measured = {}
    for k in [k for k in range(1, usual + 1) if k.bit_count() == 1 or k == usual]:
        chances = [1 - math.comb(size - right, k) / math.comb(size, k) for size, right in counts if size >= k]
        measured |= _mean(f"pass_at_{k}", np.array(chances))
    return measured


def _shares(group: np.ndarray, cells: Mapping[str, np.ndarray], weights: Mapping[str, float]) -> Measured:
    """Each function's part of the sum of weight x (reward - its group's mean) x advantage."""
    signal = {}
    for name, weight in weights.items():
        known = np.isfinite(cells[f"rewards/{name}"]) & np.isfinite(cells["advantage"])
        groups, rewards = group[known], cells[f"rewards/{name}"][known]
        gaps = rewards - np.bincount(groups, rewards)[groups] / np.bincount(groups)[groups]
        signal[name] = weight * float((gaps * _varies(groups, rewards)) @ cells["advantage"][known])
    whole = sum(signal.values())
    return {f"rewards/{name}/share": (signal[name] / whole, len(group)) for name in weights} if whole else {}


def _finite(examples: Sequence[Example], name: str) -> list[float]:
    values = (example.cells.get(name) for example in examples)
    return [value for value in values if isinstance(value, int | float) and math.isfinite(value)]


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
