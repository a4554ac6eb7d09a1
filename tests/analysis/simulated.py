"""Two policies whose true difference is known, tried on prompts of uneven difficulty."""

import math

import numpy as np

from metricsbus.analysis.compare.intervals import interval


def chances(random, shape):
    """Each prompt's chance of a right answer under A and under B. B is better on most prompts, and worse on some."""
    ease = random.normal(-0.3, 1.5, shape)
    return 1 / (1 + np.exp(-ease)), 1 / (1 + np.exp(-ease - random.normal(0.4, 1.0, shape)))


def true_difference(luck=(0, 0)):
    """The same mean by quadrature: both logits are normal, also with a seed's `luck` added."""
    points, weights = np.polynomial.hermite_e.hermegauss(80)
    logits = (-0.3, math.hypot(1.5, luck[0])), (0.1, math.hypot(1.5, 1.0, luck[1]))
    a, b = (1 / (1 + np.exp(-mean - spread * points)) for mean, spread in logits)
    return float((b - a) @ weights / weights.sum())


def coverage(prompts, completions, trials, seed=0):
    """The share of trials whose interval holds the true difference."""
    random, truth = np.random.default_rng(seed), true_difference()
    a, b = (random.binomial(completions, chance) / completions for chance in chances(random, (trials, prompts)))
    return np.mean([found.low <= truth <= found.high for found in map(interval, a[:, None], b[:, None])])


def seeded(random, seeds, prompts, completions, luck):
    """Each side's `[runs, prompts]` shares of right answers. A seed moves all of its run's logits, by about `luck`."""
    sides = []
    for chance, runs, spread in zip(chances(random, prompts), seeds, luck, strict=True):
        logits = np.log(chance / (1 - chance)) + random.normal(0, spread, (runs, 1))
        sides.append(random.binomial(completions, 1 / (1 + np.exp(-logits))) / completions)
    return sides


def coverage_over_seeds(seeds, prompts, completions, luck, trials, seed=0):
    """Each trial draws new prompts and new seeds."""
    random, truth = np.random.default_rng(seed), true_difference(luck)
    intervals = (interval(*seeded(random, seeds, prompts, completions, luck)) for _ in range(trials))
    return np.mean([found.low <= truth <= found.high for found in intervals])
