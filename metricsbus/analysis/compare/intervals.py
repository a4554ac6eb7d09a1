"""The interval around a difference of means, over prompts and training seeds."""

from dataclasses import dataclass
from math import hypot, sqrt

import numpy as np
from scipy.special import stdtrit

RISK = 0.05
#: The same numbers added in another order may differ by this share.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Interval:
    """B's mean minus A's. One prompt gives no error and no bounds."""

    prompts: int
    difference: float
    stderr: float | None
    low: float | None
    high: float | None

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is on that side of 0, and else 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)


def prompt_differences(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``[prompts]``: B minus A, each averaged over its runs. What is only rounding is 0."""
    means_a, means_b = a.mean(axis=0), b.mean(axis=0)
    size = np.maximum(np.maximum(np.abs(means_a), np.abs(means_b)), 1e-3)
    return np.where(np.abs(means_b - means_a) > ROUNDING * size, means_b - means_a, 0.0)


def interval(a: np.ndarray, b: np.ndarray, risk: float = RISK) -> Interval:
    """``a`` and ``b`` are ``[runs, prompts]``, over the same prompts.

    Other seeds would move the difference, as Welch's interval on the runs' means says. Other prompts would move it
    too, as Student's interval on the paired prompts says, less the noise that the runs' means show already. The two
    half-widths add in squares. Pooling their degrees of freedom instead is too sure with three seeds.

    A side with one run has no part in Welch's interval, so two single runs get the plain paired t interval.
    """
    differences = prompt_differences(a, b)
    count, mean = len(differences), float(differences.mean())
    if count < 2:
        return Interval(count, mean, None, None, None)
    seeded = [side for side in (a, b) if len(side) > 1]
    by_side = [(side.mean(axis=1).var(ddof=1) / len(side), len(side) - 1) for side in seeded]
    seed_variance = sum(variance for variance, _ in by_side)
    prompt_variance = max(differences.var(ddof=1) / count - sum(map(_noise_variance, seeded)), 0.0)
    half_width = stdtrit(count - 1, 1 - risk / 2) * sqrt(prompt_variance)
    if seed_variance > 0:
        freedom = 1 / sum((variance / seed_variance) ** 2 / freedom for variance, freedom in by_side)
        half_width = hypot(half_width, stdtrit(freedom, 1 - risk / 2) * sqrt(seed_variance))
    stderr = sqrt(seed_variance + prompt_variance)
    return Interval(count, mean, stderr, mean - float(half_width), mean + float(half_width))


def _noise_variance(side: np.ndarray) -> float:
    """The variance of a side's mean that comes from neither its runs nor its prompts: a two-way table's residual."""
    runs, prompts = side.shape
    residuals = side - side.mean(axis=0) - side.mean(axis=1, keepdims=True) + side.mean()
    return float((residuals**2).sum() / ((runs - 1) * (prompts - 1)) / side.size)


def has_moved(a: np.ndarray, b: np.ndarray, risk: float = RISK) -> bool:
    # A few prompts that change alike give a narrow interval, though as many coins would often fall alike too.
    if 2 * 0.5 ** np.count_nonzero(prompt_differences(a, b)) > risk:
        return False
    return interval(a, b, risk).sign != 0
