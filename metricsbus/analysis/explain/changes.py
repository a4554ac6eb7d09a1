"""Habits that rose or fell sharply, paid or not: a phrase, a language, length, repetition, truncation or tool use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from metricsbus.analysis.explain.findings import examples_of, name_and_rule
from metricsbus.analysis.explain.measures import MEASURES
from metricsbus.analysis.explain.phrases import NUMBER, Phrase
from metricsbus.analysis.explain.sample import Sample
from metricsbus.analysis.explain.search import FALSE_FINDING_RATE, Level, levels_of, whole_phrase
from metricsbus.analysis.explain.shifts import SMALLEST_SHIFT, Move, Stretch, Timeline

#: Cohen's h for a large difference between two shares: from 0% to 15%, from 5% to 35%, or from 30% to 69%.
_SHARP = 0.8
#: The factor by which a mean length or number of calls must change: by itself, and with a sharp share.
_FACTOR, _FACTOR_IF_SHARP = 1.5, 1.3
#: The measures that are watched, with the levels that are tried. None stands for the measure's own quantiles.
_WATCHED: dict[str, tuple[float, ...] | None] = {
    **{name: (0.001, 0.25) for name, measure in MEASURES.items() if measure.kind == "language"},
    **dict.fromkeys(("tool_calls", "length", "characters")),
    "tool_errors": (1,),
    "truncated": (1,),
    "repeated_runs": (0.3, 0.6),
    "doubled_words": (1, 3),
}
_MOST_PHRASES = 5
#: A phrase follows from something else unless this share of its change is left when that is held fixed.
_LEFT = 0.4
#: Of the phrases that pass the scan, this many of each form are kept, and this many in all are looked at closely.
_KEPT_PER_FORM, _MOST_TRIES = 300, 100


@dataclass(frozen=True)
class Change:
    pattern: Phrase | Level
    shown: np.ndarray
    stretch: Stretch
    moves: list[Move]

    @property
    def rose(self) -> bool:
        return bool(self.shown[self.moves[0].after].mean() > self.shown[self.moves[0].before].mean())

    @property
    def kind(self) -> str:
        return "phrase" if isinstance(self.pattern, Phrase) else MEASURES[self.pattern.measure].kind

    @property
    def size(self) -> float:
        return max(abs(self.shown[move.after].mean() - self.shown[move.before].mean()) for move in self.moves)


class ChangeSearch:
    """The changes in one split, the largest first. ``splits`` searches share the false finding rate."""

    def __init__(self, sample: Sample, splits: int) -> None:
        self._sample, groups = sample, sample.groups
        # A group is generated at once, though accumulation may train on it over several steps.
        self._timeline = Timeline(groups.lowest(sample.rewards.step)[groups.of_row], groups.prompt_of_row)
        self._allowed = FALSE_FINDING_RATE / 2 / splits
        self.changes: list[Change] = []
        if self._timeline.stretches:
            of_measures = self._of_measures()
            self.changes = sorted([*self._of_phrases(of_measures), *of_measures], key=lambda change: -change.size)

    def _of_measures(self) -> list[Change]:
        """At most one for each topic, such as length."""
        measures = {name: values for name, values in self._sample.measures.items() if np.ptp(values)}
        tried = [
            Level(name, float(level))
            for name, levels in _WATCHED.items()
            if name in measures
            for level in levels or levels_of(measures[name])
        ]
        if not tried:
            return []
        flags = np.column_stack([self._sample.shows(level) for level in tried])
        scan = self._timeline.scan(sparse.csc_array(flags, dtype=np.float32), self._allowed)
        found: dict[str, Change] = {}
        # Tokens go before characters, which also change with the language.
        ranks = scan.strengths * [0.5 if tried[column].measure == "characters" else 1 for column in scan.columns]
        for number in np.argsort(-ranks, kind="stable"):
            level, shown = tried[scan.columns[number]], flags[:, scan.columns[number]]
            if level.topic not in found and (change := self._if_sharp(level, shown, scan.stretches[number])):
                found[level.topic] = change
        return list(found.values())

    def _of_phrases(self, of_measures: list[Change]) -> list[Change]:
        """Takes the strongest, drops those that only follow from the changes found so far, and looks again."""
        sample = self._sample
        forms = [
            one for one in sample.phrases if one.is_flag and one.values.nnz and (sample.unspaced or not one.in_word)
        ]
        phrases, stretches, strengths, columns = [], [], [], []
        for counted in forms:
            scan = self._timeline.scan(counted.values, self._allowed / len(forms))
            best = np.argsort(-scan.strengths, kind="stable")[:_KEPT_PER_FORM]
            phrases += [counted.phrase(column) for column in scan.columns[best]]
            stretches += [scan.stretches[number] for number in best]
            strengths += list(scan.strengths[best])
            columns.append(counted.values[:, scan.columns[best]])
        if not phrases:
            return []
        flags = sparse.hstack(columns, format="csc")

        def shown_by(number: int) -> np.ndarray:
            return flags[:, [number]].toarray().ravel() > 0

        rose = np.array([self._timeline.strength(shown_by(n), stretch) > 0 for n, stretch in enumerate(stretches)])
        # Where one wording takes the place of others, the new one is the news.
        ranks = np.array(strengths) * [_plainness(phrase) for phrase in phrases] * np.where(rose, 1, 0.5)
        found: list[Change] = []
        is_open = self._unexplained(flags, stretches, rose, of_measures)
        for _ in range(_MOST_TRIES):
            if len(found) == _MOST_PHRASES or not is_open.any():
                break
            number = int(np.argmax(ranks * is_open))
            is_open[number] = False
            if change := self._if_sharp(phrases[number], shown_by(number), stretches[number]):
                change = self._whole(change, phrases[number])
                if not any(_is_same(change.shown, other.shown) for other in found):
                    found.append(change)
                is_open &= self._unexplained(flags, stretches, rose, [*of_measures, *found])
        return found

    def _unexplained(
        self, flags: sparse.csc_array, stretches: list[Stretch], rose: np.ndarray, changes: list[Change]
    ) -> np.ndarray:
        """Which phrases clearly keep much of their change when the changes that could cause it are held fixed."""
        kept = np.ones(len(stretches), bool)
        for rising in (True, False):
            if controls := [change.shown for change in changes if _could_cause(change, rising)]:
                left, error = self._timeline.left_unexplained(flags, stretches, np.array(controls, float))
                kept &= (rose != rising) | (left - 2 * error > _LEFT)
        return kept

    def _whole(self, change: Change, phrase: Phrase) -> Change:
        sign = np.sign(self._timeline.strength(change.shown, change.stretch))
        whole, shown = whole_phrase(
            self._sample.texts,
            phrase,
            lambda shown: sign * self._timeline.strength(shown, change.stretch),
            lambda best: 0.9 * best,
        )
        return self._if_sharp(whole, shown, change.stretch) or change

    def _if_sharp(self, pattern: Phrase | Level, shown: np.ndarray, stretch: Stretch) -> Change | None:
        amounts = self._amounts(pattern)
        values = shown.astype(float) if amounts is None else np.minimum(amounts, np.quantile(amounts, 0.999))
        moves = [move for move in self._timeline.moves(shown, values, stretch) if self._is_sharp(pattern, shown, move)]
        return Change(pattern, shown, stretch, moves) if moves else None

    def _amounts(self, pattern: Phrase | Level) -> np.ndarray | None:
        """The measure itself, if its mean says more than a share does."""
        is_amount = isinstance(pattern, Level) and _WATCHED[pattern.measure] is None
        return self._sample.measures[pattern.measure] if isinstance(pattern, Level) and is_amount else None

    def _is_sharp(self, pattern: Phrase | Level, shown: np.ndarray, move: Move) -> bool:
        rare, common = sorted((move.before, move.after), key=lambda rows: shown[rows].mean())
        low, high = shown[rare].mean(), shown[common].mean()
        is_sharp = high - low >= SMALLEST_SHIFT and _cohens_h(low, high) >= _SHARP
        if (amounts := self._amounts(pattern)) is not None:
            less, more = amounts[rare].mean(), amounts[common].mean()
            return more >= _FACTOR_IF_SHARP * less if is_sharp else more >= max(_FACTOR * less, less + 1)
        if is_sharp and (isinstance(pattern, Phrase) or pattern.measure == "doubled_words"):
            # Longer texts have more of every word, at the same rate per word.
            words = self._sample.measures[
                "words" if isinstance(pattern, Level) or not pattern.in_word else "characters"
            ]
            longer = max(words[common].mean() / max(words[rare].mean(), 0.01), 1)
            times = pattern.times if isinstance(pattern, Phrase) else pattern.at_least
            expected = 1 - (1 - min(low + 1 / rare.sum(), 1)) ** (longer**times)
            return _cohens_h(expected, high) >= _SHARP / 2
        return is_sharp

    def described(self, split: str, paired: bool) -> Iterator[dict[str, Any]]:
        sample, step = self._sample, self._timeline.step
        rule = {"split": split} | ({"column": "chosen", "either_side": True} if paired else {"column": "completion"})
        for change in self.changes:
            shown, moves = change.shown, [self._described_move(change, move) for move in change.moves]
            common = change.moves[0].after if change.rose else change.moves[0].before
            yield name_and_rule(sample, change.pattern, shown, rule) | {
                "split": split,
                "step": moves[0]["step"],
                "direction": moves[0]["direction"],
                "moves": moves,
                "steps": [int(step[common].min()), int(step[common].max())],
                "same_prompts": all(move.same_prompts for move in change.moves),
                "prompts": len(np.unique(sample.groups.prompt_of_row[shown])),
                **self._pay(shown, paired),
                "restates_right": self._restates_right(change),
                "curve": list(self._curve(change)),
                "examples": list(examples_of(sample, change.pattern, np.flatnonzero(shown & common))),
            }

    def _described_move(self, change: Change, move: Move) -> dict[str, Any]:
        before, after = (float(change.shown[rows].mean()) for rows in (move.before, move.after))
        amounts = self._amounts(change.pattern)
        return {
            "direction": "rose" if after > before else "fell",
            "step": move.step,
            "last_step": move.last_step,
            "before": before,
            "after": after,
            "mean_before": None if amounts is None else float(amounts[move.before].mean()),
            "mean_after": None if amounts is None else float(amounts[move.after].mean()),
        }

    def _curve(self, change: Change) -> Iterator[dict[str, Any]]:
        timeline, amounts = self._timeline, self._amounts(change.pattern)
        for period in range(timeline.count):
            rows = timeline.period == period
            yield {
                "step": int(timeline.step[rows].min()),
                "last_step": int(timeline.step[rows].max()),
                "share": float(change.shown[rows].mean()),
                "mean": None if amounts is None else float(amounts[rows].mean()),
                "count": int(rows.sum()),
            }

    def _pay(self, shown: np.ndarray, paired: bool) -> dict[str, Any]:
        groups, reward = self._sample.groups, self._sample.rewards.reward
        if not groups.varies(shown).any():
            return {"pay": None, "effect": None}
        pay = {"more": "paid", "less": "penalised", "unclear": "unclear"}[groups.link(shown, reward)]
        return {"pay": pay, "effect": None if paired else groups.effect(shown, reward)}

    def _restates_right(self, change: Change) -> bool:
        """Whether a phrase changed mostly because more answers became right. A fall in those is always news."""
        correct, [move, *later] = self._sample.rewards.correct, change.moves
        if change.kind != "phrase" or later or np.isnan(correct).all():
            return False
        correct = np.nan_to_num(correct)
        if correct[move.after].mean() <= correct[move.before].mean():
            return False
        flags = sparse.csc_array(change.shown[:, None], dtype=np.float32)
        [left], _ = self._timeline.left_unexplained(flags, [change.stretch], correct[None])
        return bool(left < _LEFT)


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(np.sum(a & b) >= 0.8 * np.sum(a | b))


def _cohens_h(low: float, high: float) -> float:
    return float(2 * (np.arcsin(np.sqrt(high)) - np.arcsin(np.sqrt(low))))


def _plainness(phrase: Phrase) -> float:
    return 0.8**phrase.in_word * 0.85 ** (phrase.times > 1) * 0.93 ** (NUMBER in phrase.units)


def _could_cause(change: Change, rising: bool) -> bool:
    """Whether a phrase that rose, or else fell, may be a mere part or trace of this change."""
    if change.kind == "tools":  # the words of a call
        return change.rose == rising
    if change.kind == "repetition":  # a loop crowds out other words, but the word that loops is news
        return change.rose != rising
    return change.kind in ("phrase", "language")
