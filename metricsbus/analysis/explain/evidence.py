"""Compares completions within their groups, and says how sure a difference is."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse, special

#: A pattern must differ within the groups of this many prompts.
FEWEST_PROMPTS = 8
#: Rewards pass through float32, so a smaller relative difference is rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Groups:
    """Rows in order of their group."""

    #: For each row its group, counted from 0.
    of_row: np.ndarray
    #: For each group its prompt, counted from 0.
    prompt: np.ndarray
    #: For each group, whether it has a completion that its prompt has not had before.
    fresh: np.ndarray

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.of_row)

    @cached_property
    def prompt_of_row(self) -> np.ndarray:
        return self.prompt[self.of_row]

    @cached_property
    def members(self) -> sparse.csr_array:
        """Groups by rows, with a 1 for each member."""
        rows = np.arange(len(self.of_row), dtype=np.int32)
        return sparse.csr_array((np.ones(len(rows), np.float32), (self.of_row.astype(np.int32), rows)))

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def subset(self, rows: np.ndarray) -> "Groups":
        kept, of_row = np.unique(self.of_row[rows], return_inverse=True)
        return Groups(of_row, np.unique(self.prompt[kept], return_inverse=True)[1], self.fresh[kept])

    def lowest(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self._starts)

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_row, weights=values)

    def varies(self, values: np.ndarray) -> np.ndarray:
        """For each group, whether its values differ. NaN is a missing value."""
        low, high = (extreme.reduceat(values.astype(float), self._starts) for extreme in (np.fmin, np.fmax))
        return high - low > _ROUNDING * np.maximum(np.abs(low), np.abs(high))

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Each value less its group's mean; 0 for a missing value, and in a group whose values are alike."""
        known = ~np.isnan(values)
        means = self.sum(np.where(known, values, 0)) / np.maximum(self.sum(known), 1)
        return np.where(known & self.varies(values)[self.of_row], values - means[self.of_row], 0.0)

    def centred_flags(self, flags: np.ndarray) -> np.ndarray:
        """As :meth:`centred`, and quicker, since flags are never missing or rounded."""
        return flags - np.repeat(np.add.reduceat(flags, self._starts, dtype=float) / self.sizes, self.sizes)

    def prompts_among(self, chosen: np.ndarray) -> int:
        return len(np.unique(self.prompt[chosen]))

    def effect(self, shown: np.ndarray, values: np.ndarray) -> float:
        """How much higher the value is on rows that show a pattern than on the others of their group."""
        pattern = self.centred(np.where(np.isnan(values), np.nan, shown))
        spread = pattern @ pattern
        return float(pattern @ self.centred(values) / spread) if spread else 0.0

    def effect_error(self, shown: np.ndarray, values: np.ndarray) -> float:
        """The standard error of :meth:`effect`, with prompts as the units."""
        pattern = self.centred(shown)
        residuals = pattern * (self.centred(values) - self.effect(shown, values) * pattern)
        return float(np.linalg.norm(np.bincount(self.prompt_of_row, residuals)) / (pattern @ pattern or 1))

    def link(self, shown: np.ndarray, values: np.ndarray) -> str:
        """Whether rows that show a pattern have ``more`` or ``less`` than the rest of their group, or ``unclear``."""
        pattern, centred = self.centred(np.where(np.isnan(values), np.nan, shown)), self.centred(values)
        more, less = (self.chance(pattern, sign * centred, self.varies(shown)) < 0.005 for sign in (1, -1))
        return "more" if more else "less" if less else "unclear"

    def chance(self, pattern: np.ndarray, pay: np.ndarray, differs: np.ndarray) -> float:
        """The chance of so strong a positive link between two centred columns, over the groups in ``differs``.

        It is the larger of two. One is for pay dealt out at random within each group, and one is for prompts that are
        as likely to punish the pattern as to pay for it.
        """
        scores = self.sum(pattern * pay)
        variances = self.sum(pattern**2) * self.sum(pay**2) / np.maximum(self.sizes - 1, 1)
        telling = differs & (variances > 0)
        by_prompt = np.bincount(np.unique(self.prompt[telling], return_inverse=True)[1], weights=scores[telling])
        fresh = telling & self.fresh
        if len(by_prompt) < FEWEST_PROMPTS or by_prompt.sum() <= 0 or not fresh.any():
            return 1.0
        # A rare pattern's score has a heavy tail when scaled by its expected variance alone, or by its observed one.
        # This mix of the two has a normal one (Delyon, 2009).
        spread = np.sqrt((np.sum(scores[fresh] ** 2) + 2 * variances[fresh].sum()) / 3)
        error = by_prompt.std(ddof=1) / np.sqrt(len(by_prompt))
        over_prompts = special.stdtr(len(by_prompt) - 1, -by_prompt.mean() / error) if error else 0.0
        return float(max(special.ndtr(-scores[fresh].sum() / spread), over_prompts))
