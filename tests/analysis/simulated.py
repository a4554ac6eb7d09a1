"""Two policies whose true difference is known, tried on prompts of uneven difficulty."""

import numpy as np

from metricsbus.analysis.compare import interval


def chances(random, shape):
    """Each prompt's chance of a right answer under A and under B. B is better on most prompts, and worse on some."""
    ease = random.normal(-0.3, 1.5, shape)
    return 1 / (1 + np.exp(-ease)), 1 / (1 + np.exp(-ease - random.normal(0.4, 1.0, shape)))


def true_difference():
    """The same mean by quadrature: both logits are normal."""
    points, weights = np.polynomial.hermite_e.hermegauss(80)
    a, b = (1 / (1 + np.exp(-mean - spread * points)) for mean, spread in ((-0.3, 1.5), (0.1, np.hypot(1.5, 1.0))))
    return float((b - a) @ weights / weights.sum())


def coverage(prompts, completions, trials, seed=0):
    """The share of trials whose interval holds the true difference."""
    random, truth = np.random.default_rng(seed), true_difference()
    a, b = (random.binomial(completions, chance) / completions for chance in chances(random, (trials, prompts)))
    return np.mean([found.low <= truth <= found.high for found in map(interval, b - a)])
