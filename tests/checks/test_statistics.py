"""How often the tests raise a false alarm, and how often they find what is there, on seeded noise."""

import numpy as np
import pytest

from metricsbus.checks import answers
from metricsbus.checks.falls import Scale, find_fall
from metricsbus.checks.history import Bin, History
from metricsbus.checks.problems.reward_constant import chance_all_alike
from metricsbus.checks.series import Series, best_run, high_stretch


def group_means(rng, skills, prompts, size):
    """Prompts differ widely in how hard they are."""
    chances = 1 / (1 + np.exp(-np.repeat(skills, prompts) - rng.normal(0, 2, len(skills) * prompts)))
    return Series.of_units(np.repeat(np.arange(len(skills)) + 1, prompts), rng.binomial(size, chances) / size)


@pytest.mark.parametrize("steps", [8, 100, 1000])
def test_noise_is_no_fall_however_long_the_run_and_however_few_the_prompts(steps):
    rng, alarms = np.random.default_rng(steps), 0
    for _ in range(100):
        skills = np.linspace(start := rng.uniform(-3, 5), start + rng.choice([0, 3]), steps)
        rewards = group_means(rng, skills, rng.choice([1, 2, 8]), rng.choice([2, 4, 8]))
        alarms += find_fall(rewards, Scale(0, 1, np.sqrt(rewards.mean * (1 - rewards.mean)))) is not None
    assert alarms <= 1


def test_a_dip_of_ten_steps_is_found_with_its_steps():
    rng, skills = np.random.default_rng(0), np.repeat([1.0, -4.0, 1.0], [200, 10, 90])
    falls = [find_fall(group_means(rng, skills, 4, 4), Scale(0, 1, 0.5)) for _ in range(50)]
    assert sum(fall is not None and abs(fall.step - 201) <= 3 and abs(fall.until - 210) <= 3 for fall in falls) >= 45


def test_a_few_prompts_that_are_always_cut_make_no_stretch():
    rng, steps = np.random.default_rng(0), np.arange(1, 1001)
    shares = (Series.of_units(steps, (rng.random(1000) < 0.05).astype(float)) for _ in range(100))
    assert sum(high_stretch(one, 0.1, 0.2, 8) is not None for one in shares) <= 1


def test_the_best_run_is_the_best_of_all_runs():
    rng = np.random.default_rng(0)
    for gains in rng.normal(size=(200, 9)):
        start, stop = best_run(gains)
        assert gains[start:stop].sum() == pytest.approx(max(gains[a:b].sum() for a in range(10) for b in range(a, 10)))


def test_the_chance_that_a_group_is_all_alike():
    chances = np.random.default_rng(0).beta(0.5, 0.5, 200_000)
    for size in (2, 4, 16):
        assert chance_all_alike(size) == pytest.approx((chances**size + (1 - chances) ** size).mean(), abs=0.005)


def test_a_long_history_stays_small_and_loses_nothing():
    history = History()
    for step in range(1, 3001):
        history.add(step, {"reward": [Bin(step, step, 2, step, 1)]}, {})
    series = Series.of_bins(history.bins["reward"])
    assert len(series) == 64 and (series.units, series.total.sum()) == (6000, 3000 * 3001 / 2)
    assert (series.first[1:] == series.last[:-1] + 1).all() and (series.first == series.last)[-20:].all()


@pytest.mark.parametrize(
    ("cell", "ending", "gives"),
    [
        ("So 6 * 3 = 18.\n#### 18", "She makes $18.00 a day.", True),
        ("1200", "<answer>1,200</answer>", True),
        (-3, "the answer is - 3", True),
        (3, "the answer is -3", False),
        (-3, "5-3", False),
        (18, "18 minus 2 is 16", False),
        (5, "it is 2.5", False),
        (r"Thus \boxed{3/4}.", "0.75", True),
        ("Paris", "I think **paris**.</answer>", True),
        ("A", "that is a", False),
        ("no", "the piano", False),
    ],
)
def test_what_counts_as_giving_the_answer(cell, ending, gives):
    assert (answers.given(answers.answer_in(cell), ending) is not None) == gives
