"""What counts as right in the new run."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from metricsbus.analysis.rescore.advantages import Scores
from metricsbus.analysis.rescore.rollouts import StoredRollouts
from metricsbus.reader import Examples
from metricsbus.store.facts import CorrectRule


class Correctness(NamedTuple):
    rule: CorrectRule
    #: The old marks stand, since what made them cannot be run again.
    keeps_marks: bool = False
    note: str | None = None

    def marks(self, scores: Scores, rollouts: StoredRollouts) -> np.ndarray:
        """1, 0 or NaN for each completion."""
        if self.keeps_marks:
            return rollouts["correct"]
        deciding = scores.totals() if self.rule.function is None else scores.values[self.rule.function]
        return np.where(np.isnan(deciding), np.nan, deciding > 0)


def choose_correctness(
    wanted: str | None, names: Collection[str], examples: Examples, every: StoredRollouts
) -> Correctness:
    """The old run's rule, where the new rewards can follow it."""
    old, hint = examples.run.correct, "To choose a reward that decides, pass --correct."
    if wanted is not None:
        if wanted not in (*names, "reward"):
            raise ValueError(f"--correct must be reward, for the total, or one of: {', '.join(names)}.")
        return Correctness(CorrectRule(wanted if wanted in names else None, chosen=True))
    if old.function in names:
        return Correctness(old)
    marks, totals = every["correct"], every["reward"]
    if old.function is None and ((marks == (totals > 0)) | np.isnan(marks) | np.isnan(totals)).all():
        return Correctness(old)
    added = [name for name in names if name not in examples.run.rewards]
    if old.function is not None and len(added) == 1:
        note = f"{added[0]} now decides what is right, in place of {old.function}. {hint}"
        return Correctness(CorrectRule(added[0]), note=note)
    note = f"Completions stay right or wrong as {old.function or 'the function given to MetricsBus'} found them. {hint}"
    return Correctness(CorrectRule(chosen=examples.right_is_defined), keeps_marks=True, note=note)
