"""Decides which columns are the rewards, how they make the total, and which of them says what is right."""

import math
import re
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from metricsbus.analysis.importing.files import Row
from metricsbus.analysis.importing.forms import FileRow, Form
from metricsbus.analysis.text import excerpt

#: Rewards pass through float32 on their way to a file.
_TOLERANCE = 1e-5
_SAYS_RIGHT = re.compile("correct|accuracy|(?<![a-z])acc(?![a-z])", re.IGNORECASE)
_SAYS_WRONG = re.compile("incorrect|inaccura|(?<![a-z])(not?|non)[_ -]?correct|penalt", re.IGNORECASE)


@dataclass(frozen=True)
class RewardColumns:
    #: For each reward function. One that is recorded but is no part of the total has 0.
    weights: dict[str, float]
    #: The column that holds the total, or None if that is the weighted sum.
    total: str | None
    #: The function whose value is above 0 for a right answer, or None for the total.
    correct: str | None

    def total_of(self, row: Row) -> float | None:
        if self.total is not None:
            return number_in(row, self.total)
        given = [weight * row[name] for name, weight in self.weights.items() if row.get(name) is not None]
        return sum(given) if given else None

    def is_right(self, row: Row) -> bool | None:
        value = self.total_of(row) if self.correct is None else number_in(row, self.correct)
        return value > 0 if is_finite(value) else None


def is_finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def number_in(row: Row, name: str) -> float | None:
    return None if row.get(name) is None else float(row[name])


@dataclass(frozen=True)
class Survey:
    """What the files hold besides prompts, completions and steps."""

    #: A value for each row, and NaN where it has none.
    numbers: dict[str, np.ndarray]
    #: The columns of ``numbers`` that hold only true and false.
    flags: set[str]
    #: For each other column, a sentence that names its first value that is no number.
    others: dict[str, str]
    #: The columns of ``others`` that have numbers too.
    mixed: list[str]


def survey(rollouts: Iterable[FileRow]) -> Survey:
    found: dict[str, tuple[array, array]] = {}
    others: dict[str, str] = {}
    not_flags, count = set(), 0
    for count, rollout in enumerate(rollouts, 1):
        for name, value in rollout.cells.items():
            if value is None:
                continue
            if not (isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)):
                if name not in others:
                    others[name] = f"{rollout.where}: {name!r} must be a number, not {excerpt(repr(value), 40)}."
                continue
            if name not in found:
                found[name] = array("q"), array("d")
            found[name][0].append(count - 1)
            found[name][1].append(value)
            if not isinstance(value, bool):
                not_flags.add(name)
    if not count:
        raise ValueError("the files hold no rows.")
    numbers = {name: np.full(count, np.nan) for name in found if name not in others}
    for name, column in numbers.items():
        column[np.asarray(found[name][0])] = found[name][1]
    return Survey(numbers, numbers.keys() - not_flags, others, [name for name in found if name in others])


def choose_rewards(
    form: Form, columns: Survey, named: Mapping[str, float | None] | None, correct: str | None
) -> RewardColumns:
    """``named`` holds the user's columns, each with its weight if one was given."""
    for name in [*(named or form.totals), form.advantage or ""]:
        if name in columns.others:
            raise ValueError(columns.others[name])
    names = list(named or _default_names(form, columns))
    unpaid = [correct] if correct in columns.numbers and correct not in names and not named else []
    known = excerpt(", ".join(columns.numbers), 200) or "none"
    for name in names:
        if name not in columns.numbers:
            raise ValueError(f"no column of numbers is called {name!r}. Those that there are: {known}.")
    if not names:
        why = next(iter(columns.others.values()), "")
        raise ValueError(f"the files have no column of numbers to take as the reward. {why}".rstrip())

    given = {name: weight for name, weight in (named or {}).items() if weight is not None}
    total = None if given else next((name for name in form.totals if name in names), None)
    weights = {name: given.get(name, 1.0) for name in names}
    if total is not None:
        weights = _weights_within(total, names, form, columns.numbers)
    weights |= dict.fromkeys(unpaid, 0.0)
    if correct is None:
        saying = [name for name in weights if _SAYS_RIGHT.search(name) and not _SAYS_WRONG.search(name)]
        return RewardColumns(weights, total, saying[0] if len(saying) == 1 and len(names) > 1 else None)
    if correct not in names and not unpaid:
        raise ValueError(f"--correct must name one of the rewards: {excerpt(', '.join(names), 200)}.")
    return RewardColumns(weights, total, None if correct == total else correct)


def _default_names(form: Form, columns: Survey) -> list[str]:
    # Beside a total, a flag such as verl's "acc" is one of its parts. Without one, it would be added to the reward.
    totals = [name for name in form.totals if name in columns.numbers]
    skipped = {form.advantage, *form.labels, *(() if totals else columns.flags)}
    candidates = [name for name in columns.numbers if name not in skipped]
    if form.parts is None:
        return candidates
    if totals:
        return [totals[0], *(name for name in form.parts if name in candidates)]
    if len(candidates) == 1 and not re.search("(^|_)(id|idx|index)$", candidates[0], re.IGNORECASE):
        return candidates
    if listed := excerpt(", ".join(name for name in columns.numbers if name != form.advantage), 400):
        raise ValueError(f"no column is called reward or score. Name the reward with --rewards; it could be: {listed}.")
    return []


def _weights_within(total: str, names: list[str], form: Form, numbers: dict[str, np.ndarray]) -> dict[str, float]:
    """The parts' weights, if they make up the total. If not, the total is the one function with a weight."""
    copies = [
        name for name in form.totals if name in names and np.allclose(numbers[name], numbers[total], equal_nan=True)
    ]
    parts = sorted((name for name in names if name not in [total, *copies]), key=lambda name: name in form.totals)
    scored = np.isfinite(numbers[total])
    if parts and scored.any():
        values = np.column_stack([np.nan_to_num(numbers[name][scored], posinf=0, neginf=0) for name in parts])
        if (weights := _fit(values, numbers[total][scored])) is not None:
            return dict(zip(parts, weights, strict=True))
    return {total: 1.0} | dict.fromkeys(parts, 0.0)


def _fit(values: np.ndarray, totals: np.ndarray) -> list[float] | None:
    """Weights that give every total, up to a constant, from as few of the first columns as can; or None."""
    slack = _TOLERANCE * max(1.0, np.abs(totals).max())
    if np.abs(values.sum(axis=1) - totals).max() <= slack:
        return [1.0] * values.shape[1]
    values, totals = values - values.mean(axis=0), totals - totals.mean()
    if np.abs(totals).max() <= slack:
        return None
    for used in range(1, values.shape[1] + 1):
        weights = np.linalg.lstsq(values[:, :used], totals)[0]
        if np.abs(values[:, :used] @ weights - totals).max() <= slack:
            idle = np.abs(values[:, :used] * weights).max(axis=0) <= slack
            found = [0.0 if unused else float(f"{weight:.5g}") for weight, unused in zip(weights, idle, strict=True)]
            return found + [0.0] * (values.shape[1] - used)
    return None
