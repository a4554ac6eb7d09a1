"""Which reward teaches, and whether it ranks right answers above wrong ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from metricsbus.analysis.explain.evidence import FEWEST_PROMPTS, Groups
from metricsbus.store.facts import CorrectRule


@dataclass(frozen=True)
class RewardTable:
    """Numbers for each completion, in order of their groups. A missing or broken one is NaN."""

    groups: Groups
    step: np.ndarray
    reward: np.ndarray
    advantage: np.ndarray
    correct: np.ndarray
    #: Each function's reward times its weight.
    functions: dict[str, np.ndarray]

    def subset(self, rows: np.ndarray) -> "RewardTable":
        columns = (values[rows] for values in (self.step, self.reward, self.advantage, self.correct))
        step, reward, advantage, correct = columns
        functions = {name: values[rows] for name, values in self.functions.items()}
        return RewardTable(self.groups.subset(rows), step, reward, advantage, correct, functions)


def reward_table(table: pa.Table, weights: Mapping[str, float]) -> RewardTable:
    """``table`` is in order of ``key``, and has ``function0`` onwards in the order of ``weights``."""

    def floats(name: str) -> np.ndarray:
        return table[name].to_numpy().astype(float, copy=False)

    _, starts, of_row = np.unique(table["key"].to_numpy(), return_index=True, return_inverse=True)
    # A group whose completions have different prompts goes by one of them.
    prompt = np.unique(np.minimum.reduceat(table["prompt_key"].to_numpy(), starts), return_inverse=True)[1]
    numbers = {name: floats(name) for name in ("step", "reward", "advantage", "correct")}
    given = {name: floats(f"function{number}") for number, name in enumerate(weights)}
    functions = _weighted(given, weights, numbers["reward"], numbers["step"])
    return RewardTable(Groups(of_row, prompt, np.ones(len(starts), bool)), **numbers, functions=functions)


def _weighted(
    functions: dict[str, np.ndarray], weights: Mapping[str, float], totals: np.ndarray, steps: np.ndarray
) -> dict[str, np.ndarray]:
    """What each function adds to the total. A callback may change the weights, and then a step's totals tell them."""
    weighted = {name: weights[name] * values for name, values in functions.items()}
    missing = totals - sum(np.nan_to_num(values, posinf=0, neginf=0) for values in weighted.values())
    slack = 1e-4 * np.maximum(np.abs(totals), 1)
    wrong = np.flatnonzero(np.isin(steps, steps[np.abs(missing) > slack]) & np.isfinite(missing))
    wrong = wrong[np.argsort(steps[wrong], kind="stable")]
    for rows in np.split(wrong, np.flatnonzero(np.diff(steps[wrong])) + 1) if functions and len(wrong) else ():
        values = np.nan_to_num(np.stack([given[rows] for given in functions.values()], 1), posinf=0, neginf=0)
        changes = np.linalg.lstsq(values, missing[rows], rcond=None)[0]
        if (np.abs(values @ changes - missing[rows]) <= slack[rows]).all():  # an imported total may be no such sum
            for name, change in zip(functions, changes, strict=True):
                weighted[name][rows] = round(weights[name] + change, 5) * functions[name][rows]
    return weighted


def shares(rewards: RewardTable, weights: Mapping[str, float]) -> list[dict[str, Any]]:
    """Each function's share of the learning signal, the largest first."""
    groups = rewards.groups
    advantage = np.where(np.isnan(rewards.advantage), groups.centred(rewards.reward), rewards.advantage)
    functions = rewards.functions or {"reward": rewards.reward}
    signal = {name: float(groups.centred(values) @ advantage) for name, values in functions.items()}
    total = sum(signal.values())
    found: list[dict[str, Any]] = [
        {
            "name": name,
            "share": signal[name] / total if total else 0.0,
            "weight": weights.get(name, 1.0),
            "varies": float(groups.varies(values).mean()),
        }
        for name, values in functions.items()
    ]
    return sorted(found, key=lambda reward: -reward["share"])


def right_is_the_reward(rewards: RewardTable, rule: CorrectRule) -> bool:
    """Whether the total itself says what is right, so that no wrong answer could outrank a right one."""
    if sum(rewards.groups.varies(values).any() for values in rewards.functions.values()) <= 1:
        return True
    judged = ~np.isnan(rewards.correct)
    return rule.function is None and np.array_equal(rewards.correct[judged] == 1, rewards.reward[judged] > 0)


def waste_recurs(rewards: RewardTable) -> bool | None:
    """Whether prompts that taught nothing at first went on teaching nothing, while others still taught.

    Only then would it help to drop them. None if too few of those prompts came up again.
    """
    groups = rewards.groups
    is_flat, order = ~groups.varies(rewards.reward), np.argsort(groups.lowest(rewards.step), kind="stable")
    first = is_flat[order[np.unique(groups.prompt[order], return_index=True)[1]]]
    visits, flat_visits = np.bincount(groups.prompt) - 1, np.bincount(groups.prompt, is_flat) - first
    flat_again, flat_later = (
        flat_visits[rows] / visits[rows] for rows in (first & (visits > 0), ~first & (visits > 0))
    )
    if len(flat_again) < FEWEST_PROMPTS:
        return None
    lowest = flat_again.mean() - 2 * flat_again.std(ddof=1) / np.sqrt(len(flat_again))
    return bool(lowest > 0.75 and len(flat_later) >= FEWEST_PROMPTS and flat_later.mean() < lowest - 0.25)


def wrong_over_right(rewards: RewardTable) -> dict[str, Any] | None:
    """Of the pairs of a right and a wrong completion in one group, the share in which the wrong one earns more."""
    groups = rewards.groups
    right, wrong = rewards.correct == 1, rewards.correct == 0
    rights, pairs = groups.sum(right), groups.sum(right) * groups.sum(wrong)
    if not pairs.any():
        return None
    # By rising reward within each group, a wrong one first in a tie: it then outranks the right ones before it.
    order = np.lexsort((right, rewards.reward.astype(np.float32), groups.of_row))
    outranked = np.cumsum(right[order]) - (np.cumsum(rights) - rights)[groups.of_row]
    return {"share": float(outranked[wrong[order]].sum() / pairs.sum()), "pairs": int(pairs.sum())}
