"""Finds the few patterns that account for one reward's differences within groups.

It takes the pattern that fits best, paid or penalised, removes what that explains, and looks again. So a phrase that
only goes with length, or with a better phrase, has nothing left to explain.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from metricsbus.analysis.explain.evidence import Groups
from metricsbus.analysis.explain.measures import MEASURES
from metricsbus.analysis.explain.phrases import NUMBER, Counted, Phrase

#: The chance of any false finding in a run. Half goes to measures and half to phrases.
FALSE_FINDING_RATE = 0.01
#: In standard deviations of the reward within a group. A large run makes even a useless difference certain.
_SMALLEST_EFFECT = 0.1
_MOST_PATTERNS = 10
_SHORTLIST = 12
_LONGEST_PHRASE = 40
#: How far a measure must go with a paid phrase, as a squared correlation, to be reported beside it.
_TWINS = {"length": 0.95, "repetition": 0.5}
_QUANTILES = (0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.99)


@dataclass(frozen=True)
class Level:
    """The completions whose measure is at least a value."""

    measure: str
    at_least: float

    @property
    def topic(self) -> str:
        return MEASURES[self.measure].title


NOT_EMPTY = Level("words", 1.0)


@dataclass(frozen=True)
class Found:
    pattern: Phrase | Level
    shown: np.ndarray
    #: Whether the completions that show it earn more, rather than less.
    paid: bool
    #: The column that passed the test, and the chance that it had to beat.
    tested: np.ndarray
    allowed: float

    def reversed(self) -> "Found":
        """As it stands with the opposite reward."""
        return replace(self, paid=not self.paid)


@dataclass(frozen=True)
class _Family:
    """Candidates of one form, which split one part of the false finding rate evenly."""

    #: Rows by candidates.
    values: sparse.csc_array
    #: Groups by candidates: the sum of squares about the group's mean.
    spread: sparse.csr_array
    pattern: Callable[[int], Phrase | Level]
    allowed: float


class Candidates:
    """Everything that is tried on one set of completions."""

    def __init__(
        self, groups: Groups, measures: Mapping[str, np.ndarray], texts: pa.Array | None, phrases: list[Counted]
    ) -> None:
        self.groups, self.texts = groups, texts
        self.measures = {name: values for name, values in measures.items() if groups.varies(values).any()}
        phrases = [counted for counted in phrases if counted.values.nnz]
        self.families = [self._family(counted.values, counted.phrase, len(phrases)) for counted in phrases]
        for name, values in self.measures.items():
            levels = levels_of(values)
            columns = np.column_stack([values[:, None] >= levels, values - values.min()]).astype(np.float32)
            # The last column is the measure itself. Whichever is taken, its level is fitted afterwards.
            pattern = partial(_level_at, name, [*levels, levels[0]])
            self.families.append(self._family(sparse.csc_array(columns), pattern, len(self.measures)))

    def _family(self, values: sparse.csc_array, pattern: Callable[[int], Phrase | Level], families: int) -> _Family:
        members = self.groups.members
        per_row = sparse.diags_array(1 / self.groups.sizes.astype(np.float32))
        spread = (members @ values.power(2) - per_row @ (members @ values).power(2)).tocsr()
        spread.data[spread.data < 1e-6] = 0
        spread.eliminate_zeros()
        tried = max(len(np.unique(spread.indices)), 1)
        return _Family(values, spread, pattern, FALSE_FINDING_RATE / 2 / families / tried)

    def controls(self, found: Found) -> list[np.ndarray]:
        """Columns that cover the shapes that pay for a pattern may take: by the count, with a cap, past a limit."""
        if isinstance(found.pattern, Phrase):
            counts = pc.count_substring_regex(self.texts, replace(found.pattern, times=1).regex()).to_numpy()
            columns = [found.shown, found.tested, counts, np.minimum(counts, 2), np.minimum(counts, 4)]
        else:
            measure = self.measures[found.pattern.measure]
            bends = (np.maximum(measure, level) for level in (found.pattern.at_least, *levels_of(measure)))
            columns = [found.shown, found.tested, measure, *bends]
        return [self.groups.centred(column.astype(float)) for column in columns]


class _Fit:
    """A reward, less what some control columns explain. Each group is scaled by its spread, as an advantage is."""

    def __init__(self, groups: Groups, reward: np.ndarray, controls: list[np.ndarray]) -> None:
        self.groups = groups
        centred = groups.centred(reward)
        deviation = np.sqrt(groups.sum(centred**2) / groups.sizes)
        usual = np.median(deviation[deviation > 0])
        self.group_weight = 1 / np.where(deviation > 0, np.maximum(deviation, usual / 50), usual)
        self._weight = self.group_weight[groups.of_row]
        self._controls = np.array(controls).reshape(len(controls), len(reward))
        self._controls /= np.maximum(np.linalg.norm(self._controls, axis=1, keepdims=True), 1e-300)
        self._inverse = np.linalg.pinv((self._controls * self._weight) @ self._controls.T, 1e-10, hermitian=True)
        rest = self._rest(centred)
        self.pay = self._weight * rest
        self._unexplained = float(rest @ self.pay)
        self.explained = bool(rest @ rest < 1e-6 * (centred @ centred))

    def _rest(self, centred: np.ndarray) -> np.ndarray:
        return centred - (self._inverse @ (self._controls @ (self._weight * centred))) @ self._controls

    def gain(self, column: np.ndarray) -> float:
        """How much more of the reward this column explains, with the sign of its effect."""
        centred = (
            self.groups.centred_flags(column) if column.dtype == bool else self.groups.centred(column.astype(float))
        )
        rest = self._rest(centred)
        if rest @ rest <= 1e-6 * (centred @ centred):
            return 0.0
        score = rest @ self.pay
        return float(score * abs(score) / (rest @ (self._weight * rest)))

    def tolerance(self, gain: float) -> float:
        """How much less than this a pattern may gain by chance alone. Next to nothing where the fit is exact."""
        noise = max(self._unexplained - gain, 0)
        return 6 * noise / (len(self.pay) - len(self.groups.sizes)) + gain * (0.05 * noise / self._unexplained + 1e-6)

    def passes(self, column: np.ndarray, paid: bool, allowed: float) -> bool:
        if self.explained or not self.gain(column):
            return False
        column = column.astype(float)
        rest, pay = self._rest(self.groups.centred(column)), self.pay if paid else -self.pay
        effect = rest @ pay / (rest @ rest) * max(np.ptp(np.quantile(column, [0.25, 0.75])), 1.0 * _is_flag(column))
        return effect >= _SMALLEST_EFFECT and self.groups.chance(rest, pay, self.groups.varies(column)) < allowed


def search(
    candidates: Candidates, reward: np.ndarray, tests: int, suspects: Sequence[tuple[Phrase | Level, np.ndarray]] = ()
) -> list[Found]:
    """The patterns that a reward pays for or penalises. ``tests`` searches share the false finding rate.

    ``suspects`` are a few patterns, with their rows, that are tried for pay first, at a rate of their own.
    """
    groups = candidates.groups
    if not groups.varies(reward).any():
        return []
    taken: list[tuple[Found, list[np.ndarray]]] = []

    def fit_without(left_out: Found | None = None) -> _Fit:
        return _Fit(groups, reward, [column for found, columns in taken if found is not left_out for column in columns])

    for pattern, shown in suspects:
        allowed = FALSE_FINDING_RATE / 2 / tests / len(suspects)
        if groups.varies(shown).any() and fit_without().passes(shown, True, allowed):
            suspect = Found(pattern, shown, True, shown, allowed)
            taken.append((suspect, candidates.controls(suspect)))
    for _ in range(_MOST_PATTERNS):
        if (best := _best(candidates, fit_without(), tests)) is None:
            break
        # Length that comes up again, at another level or in another unit, is only a finer shape for the first.
        if earlier := [columns for found, columns in taken if found.pattern.topic == best.pattern.topic]:
            earlier[0] += candidates.controls(best)
        else:
            taken.append((best, candidates.controls(best)))
    # An early pattern may only have stood in for later ones.
    for found, _ in taken[-2::-1]:
        if not fit_without(found).passes(found.tested, found.paid, found.allowed):
            taken = [pair for pair in taken if pair[0] is not found]
    return [one for found, _ in taken for one in (found, *_twins(candidates, found))]


def _best(candidates: Candidates, fit: _Fit, tests: int) -> Found | None:
    if fit.explained:
        return None
    listed = [
        (family.pattern(column), family.values[:, [column]].toarray().ravel(), family.allowed / tests)
        for family, column in _shortlist(candidates, fit)
    ]
    # Phrases are counted as they are written, so one that is paid in any case is split among its spellings.
    worded = [
        (pattern, allowed) for pattern, _, allowed in listed if isinstance(pattern, Phrase) and not pattern.in_word
    ]
    for phrase, allowed in worded[:2]:
        any_case = replace(phrase, any_case=True)
        listed.append((any_case, any_case.found_in(candidates.texts).astype(np.float32), allowed))
    ranked = []
    for pattern, values, allowed in listed:
        gain = fit.gain(values)
        ranked.append((abs(gain) * _plainness(pattern, gain > 0), gain > 0, values, pattern, allowed))
    for _, paid, values, pattern, allowed in sorted(ranked, key=lambda candidate: -candidate[0]):
        if fit.passes(values, paid, allowed):
            if isinstance(pattern, Phrase):
                return Found(*_best_phrase(candidates.texts, fit, pattern, paid), paid, values, allowed)
            return Found(*_best_level(candidates, fit, pattern.measure, paid), paid, values, allowed)
    return None


def _shortlist(candidates: Candidates, fit: _Fit) -> Iterator[tuple[_Family, int]]:
    """The best few of all candidates, by sparse products that ignore their overlap with the controls."""
    groups = candidates.groups
    pay, weight = fit.pay.astype(np.float32), fit.group_weight.astype(np.float32)
    variance = (groups.sum(fit.pay**2) / np.maximum(groups.sizes - 1, 1)).astype(np.float32)
    best = []
    for family in candidates.families:
        squared = (family.values.T @ pay) ** 2
        spread, by_chance = family.spread.T @ weight, family.spread.T @ variance
        hopeful = np.flatnonzero((squared > 9 * by_chance) & (spread > 0))
        gains = squared[hopeful] / spread[hopeful]
        best += [(gains[index], rank, family, hopeful[index]) for rank, index in enumerate(np.argsort(-gains)[:4])]
    for overall, (_, rank, family, column) in enumerate(sorted(best, key=lambda candidate: -candidate[0])):
        if overall < _SHORTLIST or rank == 0:
            yield family, int(column)


def _plainness(pattern: Phrase | Level, paid: bool) -> float:
    if isinstance(pattern, Level):
        measure = MEASURES[pattern.measure]
        return measure.plainness * (1 if paid or measure.kind in ("length", "truncation", "tools") else 0.9)
    # Where one wording is paid and another is used in its place, the paid one is the news.
    odd = (pattern.in_word, pattern.times > 1, NUMBER in pattern.units, not paid)
    return 0.93 ** sum(odd) * 0.999 ** len(pattern.units)


def _best_phrase(texts: pa.Array, fit: _Fit, phrase: Phrase, paid: bool) -> tuple[Phrase, np.ndarray]:
    sign = 1 if paid else -1
    return whole_phrase(
        texts, phrase, lambda shown: sign * fit.gain(shown), lambda best: max(best - fit.tolerance(best), 0.9 * best)
    )


def whole_phrase(
    texts: pa.Array, phrase: Phrase, gain: Callable[[np.ndarray], float], floor: Callable[[float], float]
) -> tuple[Phrase, np.ndarray]:
    """Grows a phrase while its gain stays above a floor under the best so far. That joins its overlapping parts."""
    within = np.flatnonzero(replace(phrase, times=1, any_case=True).found_in(texts))
    few = texts.take(within)

    def judged(candidate: Phrase) -> tuple[float, Phrase, np.ndarray]:
        shown = np.zeros(len(texts), bool)
        shown[within] = candidate.found_in(few)
        return gain(shown), candidate, shown

    best, phrase, shown = max(map(judged, phrase.forms()), key=lambda result: result[0])
    while len(phrase.units) < _LONGEST_PHRASE:
        grown = max(map(judged, phrase.longer(spread_over(texts, shown))), key=lambda result: result[0], default=None)
        if grown is None or grown[0] < floor(best):
            break
        best, (_, phrase, shown) = max(best, grown[0]), grown
    while same := [trimmed for trimmed in phrase.trimmed() if np.array_equal(judged(trimmed)[2], shown)]:
        phrase = same[0]
    return phrase, phrase.found_in(texts)


def _best_level(candidates: Candidates, fit: _Fit, name: str, paid: bool) -> tuple[Level, np.ndarray]:
    values = candidates.measures[name]

    def best_of(levels: np.ndarray) -> int:
        return int(np.argmax([(1 if paid else -1) * fit.gain(values >= level) for level in levels]))

    coarse = levels_of(values)
    index = best_of(coarse)
    low, high = [values.min(), *coarse, values.max()][index : index + 3 : 2]
    near = levels_of(values[(values >= low) & (values <= high)], tuple(np.linspace(0, 1, 40)))
    level = float(near[best_of(near)])
    shown = values >= level
    # Most measures set empty texts apart, and only one name for that is plain.
    is_any_text = "words" in candidates.measures and np.array_equal(shown, candidates.measures["words"] > 0)
    return NOT_EMPTY if is_any_text else Level(name, level), shown


def _twins(candidates: Candidates, found: Found) -> Iterator[Found]:
    """A paid phrase that marks just the long or the repetitive completions can hardly be told from those."""
    if isinstance(found.pattern, Level) or not found.paid:
        return
    fit = _Fit(candidates.groups, found.shown.astype(float), [])
    for name in candidates.measures:
        if (needed := _TWINS.get(MEASURES[name].kind)) and MEASURES[name].split != "characters":
            level, shown = _best_level(candidates, fit, name, paid=True)
            if fit.gain(shown) >= needed * fit.gain(found.shown):
                yield replace(found, pattern=level, shown=shown)


def spread_over(texts: pa.Array, shown: np.ndarray) -> list[str]:
    """Up to 200 of the texts that show a pattern, from all over the run."""
    rows = np.flatnonzero(shown)
    return texts.take(rows[:: len(rows) // 200 + 1]).to_pylist()


def levels_of(values: np.ndarray, quantiles: tuple[float, ...] = _QUANTILES) -> np.ndarray:
    """Values that split the rows in two: all of them if there are few."""
    distinct = np.unique(values)
    if len(distinct) <= len(quantiles):
        return distinct[1:]
    return np.unique(np.maximum(np.quantile(values, quantiles, method="higher"), distinct[1]))


def _level_at(measure: str, levels: list[float], column: int) -> Level:
    return Level(measure, levels[column])


def _is_flag(column: np.ndarray) -> bool:
    return bool(np.isin(column, (0, 1)).all())
