"""Tests whether the share of completions that show something differs between steps, and says when it moved."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from metricsbus.analysis.explain.evidence import FEWEST_PROMPTS

#: The scan cuts a run into at most this many periods. The steps of a move are then fitted more finely.
_PERIODS, _FINE_PERIODS = 50, 500
#: A share that moves by less is not worth testing.
SMALLEST_SHIFT = 0.1
#: For the second test of a move, in which each prompt counts once however often it came up.
_CHANCE_OVER_PROMPTS = 0.001


class Stretch(NamedTuple):
    """The periods from ``start`` up to ``stop``, which stand out from the others."""

    start: int
    stop: int


class Scan(NamedTuple):
    """The columns that passed, each with its best stretch and that stretch's likelihood ratio statistic."""

    columns: np.ndarray
    stretches: list[Stretch]
    strengths: np.ndarray


@dataclass(frozen=True)
class Move:
    """A rise or a fall between two levels."""

    #: The first step that had left the old level, and the first that was at the new one.
    step: int
    last_step: int
    #: The rows at each level.
    before: np.ndarray
    after: np.ndarray
    #: Whether enough prompts came up on both sides to rule out a change in the data.
    same_prompts: bool


class Timeline:
    """Completions in order of time. The unit is one prompt in one period, however many completions it has there."""

    def __init__(self, step: np.ndarray, prompt: np.ndarray) -> None:
        self.step, self.prompt = step, prompt
        self.period = _periods(step, _PERIODS)
        self.count = int(self.period.max()) + 1
        _, first, unit, sizes = np.unique(
            prompt * self.count + self.period, return_index=True, return_inverse=True, return_counts=True
        )
        self.weight = 1 / sizes[unit]
        self._by_unit = sparse.csr_array((self.weight, (unit, np.arange(len(step)))))
        self._by_period = sparse.csr_array((np.ones(len(first)), (self.period[first], np.arange(len(first)))))
        self.units = np.bincount(self.period[first]).astype(float)
        before = np.append(0, np.cumsum(self.units))
        # A stretch at the very start is the same test as its complement, so there is none.
        self.stretches = [
            Stretch(start, stop)
            for start in range(1, self.count)
            for stop in range(start + 1, self.count + 1)
            if min(before[start], before[stop] - before[start], before[-1] - before[stop] or np.inf) >= FEWEST_PROMPTS
        ]
        visits = sparse.csr_array((np.ones(len(first)), (self.period[first], prompt[first])))
        self._design_effects = self._design_effects_of(visits)

    def _design_effects_of(self, visits: sparse.csr_array) -> np.ndarray:
        """For each stretch, how many times less evidence it holds because its prompts come up again only within it.

        ``visits`` is periods by prompts. With each prompt in two periods in a row, this is about 2.
        """
        shared, periods, effects = (visits @ visits.T).toarray(), np.arange(self.count), []
        for stretch in self.stretches:
            inside = (periods >= stretch.start) & (periods < stretch.stop)
            contrast = inside / self.units[inside].sum() - ~inside / self.units[~inside].sum()
            effects.append(contrast @ shared @ contrast / (contrast**2 @ self.units))
        return np.maximum(effects, 1)

    def inside(self, stretch: Stretch) -> np.ndarray:
        return (self.period >= stretch.start) & (self.period < stretch.stop)

    def scan(self, flags: sparse.csc_array, allowed: float) -> Scan:
        """Compares each stretch with the rest of the run. ``allowed`` is the chance that any column passes falsely."""
        fewest = max(SMALLEST_SHIFT * np.bincount(self.period).min(), FEWEST_PROMPTS / 2)
        columns = np.flatnonzero(np.diff(flags.indptr) >= fewest)
        needed = special.chdtri(1, allowed / max(len(columns) * len(self.stretches), 1))
        by_unit = self._by_unit @ flags[:, columns]
        totals, units = (self._by_period @ by_unit).toarray(), self.units[:, None]
        whole, count = totals.sum(0), self.units.sum()
        # A unit is the mean of several completions, so it may vary less than a coin does.
        variance = by_unit.power(2).sum(0) - whole**2 / count
        dispersion = np.clip(variance / np.maximum(whole * (1 - whole / count), 1e-9), 0.05, 1)
        # No stretch fits better than a share of its own for each period.
        bound = 2 * (_log_likelihood(totals, units).sum(0) - _log_likelihood(whole, count))
        hopeful = (bound > needed * dispersion) & (np.ptp(totals / units, axis=0) >= SMALLEST_SHIFT)
        columns, totals, dispersion = columns[hopeful], totals[:, hopeful], dispersion[hopeful]
        best, strengths = np.zeros(len(columns), int), np.zeros(len(columns))
        for number, stretch in enumerate(self.stretches if len(columns) else ()):
            strength = np.abs(self._statistic(totals, stretch)) / self._design_effects[number]
            best[strength > strengths] = number
            strengths = np.maximum(strength, strengths)
        passed = strengths > needed * dispersion
        return Scan(columns[passed], [self.stretches[number] for number in best[passed]], strengths[passed])

    def strength(self, shown: np.ndarray, stretch: Stretch) -> float:
        """The scan's statistic for one column. It is negative if the stretch's share is the lower one."""
        return float(self._statistic(np.bincount(self.period, self.weight * shown), stretch))

    def _statistic(self, totals: np.ndarray, stretch: Stretch) -> np.ndarray:
        whole, count = totals.sum(0), self.units.sum()
        part, size = totals[stretch.start : stretch.stop].sum(0), self.units[stretch.start : stretch.stop].sum()
        apart = _log_likelihood(part, size) + _log_likelihood(whole - part, count - size)
        return 2 * (apart - _log_likelihood(whole, count)) * np.sign(part / size - whole / count)

    def left_unexplained(
        self, flags: sparse.csc_array, stretches: list[Stretch], controls: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the part of its stretch's difference that the ``controls`` leave, and its standard error.

        How a column goes with the controls is learned within periods. Only where a control does not vary within them,
        as when it switches all at once, does its course over the run count.
        """
        means = (self._by_period @ self._by_unit / self.units[:, None]).tocsr()
        course = means @ controls.T
        between = course[self.period] - self.weight @ controls.T / self.weight.sum()
        instruments = (controls.T - course[self.period] + 0.02 * between) * self.weight[:, None]
        estimator = np.linalg.pinv(instruments.T @ controls.T, 1e-8) @ instruments.T
        slopes = (flags.T @ estimator.T).T
        shares = (means @ flags).toarray()
        periods = np.arange(self.count)[:, None]
        starts, stops = np.array(stretches).T
        inside = ((periods >= starts) & (periods < stops)) * self.units[:, None]
        outside = self.units[:, None] - inside
        contrast = inside / inside.sum(0) - outside / outside.sum(0)
        difference, of_controls = (contrast * shares).sum(0), course.T @ contrast
        noise = np.maximum(self.units @ (shares * (1 - shares)) / self.units.sum(), 0)
        variance = noise * (of_controls * (estimator @ estimator.T @ of_controls)).sum(0)
        return 1 - (of_controls * slopes).sum(0) / difference, np.sqrt(np.maximum(variance, 0)) / np.abs(difference)

    def moves(self, shown: np.ndarray, values: np.ndarray, stretch: Stretch) -> list[Move]:
        """The move into a stretch and the one out of it, if each holds over prompts. ``values`` give their steps."""
        early, inside, late = self.period < stretch.start, self.inside(stretch), self.period >= stretch.stop
        sides, edges = [(early, inside | late)], [self.step.min(), self.step.max()]
        if late.any():
            into, out = shown[inside].mean() - shown[early].mean(), shown[late].mean() - shown[inside].mean()
            if into * out < 0:
                sides = [(early, inside), (inside, late)]
                edges.insert(1, np.quantile(self.step[inside], 0.5, method="lower"))
            elif abs(out) > abs(into):
                sides = [(~late, late)]
        ramps = []
        for number, (first, second) in enumerate(sides):
            rows = (self.step >= edges[number]) & (self.step <= edges[number + 1])
            rises = shown[second].mean() > shown[first].mean()
            ramps.append(_ramp(self.step[rows], values[rows] if rises else -values[rows], self.weight[rows]))
        bounds = [-np.inf, *(step for ramp in ramps for step in ramp), np.inf]
        levels = [(self.step >= low) & (self.step < high) for low, high in zip(bounds[::2], bounds[1::2], strict=True)]
        moves = []
        for number, (first, second) in enumerate(sides):
            holds, same_prompts = self._holds_over_prompts(shown, first, second)
            if holds:
                moves.append(Move(*ramps[number], levels[number], levels[number + 1], same_prompts))
        return moves

    def _holds_over_prompts(self, shown: np.ndarray, first: np.ndarray, second: np.ndarray) -> tuple[bool, bool]:
        """Whether the difference is clear with each prompt as one unit, and whether the sides share their prompts."""
        counts = np.array([np.bincount(self.prompt, side) for side in (first, second)])
        seen = counts > 0
        shares = np.array([np.bincount(self.prompt, side & shown) for side in (first, second)]) / np.maximum(counts, 1)
        prompts = seen.sum(1, keepdims=True)
        if prompts.min() < FEWEST_PROMPTS:
            return False, False
        means = shares.sum(1, keepdims=True) / prompts
        errors = (shares - means) * seen / np.sqrt(prompts * (prompts - 1))
        difference, error = (means[1] - means[0]).item(), np.linalg.norm(errors[1] - errors[0])
        holds = abs(difference) > -special.stdtrit(prompts.min() - 1, _CHANCE_OVER_PROMPTS) * error
        paired = np.sign(difference) * (shares[1] - shares[0])[seen.all(0)]
        if len(paired) < FEWEST_PROMPTS:
            return bool(holds), False
        # If the prompts that both sides have did not move, then the data changed and the model did not.
        highest = paired.mean() + 2 * paired.std(ddof=1) / np.sqrt(len(paired))
        return bool(holds and highest >= abs(difference) / 2), True


def _log_likelihood(hits: np.ndarray, count: np.ndarray | float) -> np.ndarray:
    share = np.clip(hits / count, 0, 1)
    return -count * (special.entr(share) + special.entr(1 - share))


def _periods(step: np.ndarray, most: int) -> np.ndarray:
    """For each row its period: one for each step, or if there are too many, whole steps with about as many rows."""
    _, of_row, counts = np.unique(step, return_inverse=True, return_counts=True)
    if len(counts) <= most:
        return of_row
    return np.unique((np.cumsum(counts) - counts) * most // len(step), return_inverse=True)[1][of_row]


def _ramp(step: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[int, int]:
    """Fits a level, a straight rise and a second level by least squares. Gives the rise's first and last step."""
    period = _periods(step, _FINE_PERIODS)
    units = np.bincount(period, weight)
    totals = np.bincount(period, weight * (values - np.average(values, weights=weight)))
    time = np.arange(len(units))
    # The last period at the first level, and the first at the second.
    low, high = np.triu_indices(len(units), 1)

    def ramp_sum(terms: np.ndarray, power: int) -> np.ndarray:
        """For each pair of periods, the sum of ``terms`` times a power of the ramp from 0 to 1 between them."""
        plain, linear, square = (np.cumsum(terms * time**n) for n in range(3))
        rest = plain[-1] - plain[high]
        plain, linear, square = (sums[high] - sums[low] for sums in (plain, linear, square))
        rising = linear - low * plain if power == 1 else square - 2 * low * linear + low**2 * plain
        return rest + rising / (high - low) ** power

    fit = ramp_sum(totals, 1) / np.sqrt(ramp_sum(units, 2) - ramp_sum(units, 1) ** 2 / units.sum())
    # A level that rests on a few prompts would be mostly noise.
    smaller_level = np.minimum(np.cumsum(units)[low], np.cumsum(units[::-1])[::-1][high])
    enough = min(max(FEWEST_PROMPTS, units.sum() / 20), smaller_level.max()) - 1e-6
    best = np.argmax(np.where(smaller_level >= enough, fit, -np.inf))
    return int(step[period == low[best] + 1].min()), int(step[period == high[best]].min())
