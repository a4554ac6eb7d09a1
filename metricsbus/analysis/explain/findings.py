"""Turns what the search found into findings: the size of each, its history, and examples of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from metricsbus.analysis.explain.evidence import Groups
from metricsbus.analysis.explain.examples import Rollouts, Sample
from metricsbus.analysis.explain.measures import MEASURES
from metricsbus.analysis.explain.phrases import Phrase
from metricsbus.analysis.explain.search import NOT_EMPTY, Found, Level, search, spread_over
from metricsbus.text.content import cut

_MOST_FINDINGS = 10
_EXAMPLES = 3
_EXCERPT = 160
#: The characters shown on each side of a phrase.
_AROUND = 24
#: Two phrases are one finding if this share of their completions are the same ones.
_SAME = 0.8


@dataclass(frozen=True)
class _Paid:
    reward: str
    found: Found
    #: The rows that earn more: those that show the pattern, or for a penalised length the shorter ones.
    shown: np.ndarray
    #: The function's part of the total.
    pay: np.ndarray
    strength: float


def paid_patterns(sample: Sample, split: str) -> list[dict[str, Any]]:
    """What earns more than the rest of its group, the strongest first."""
    rollouts = sample.rollouts
    # A function that gives None adds nothing to the total.
    pays = {name: np.nan_to_num(values) for name, values in rollouts.functions.items()}
    unaccounted, whole = (rollouts.groups.centred(rollouts.reward - part) for part in (sum(pays.values()), 0))
    if np.linalg.norm(unaccounted) > np.linalg.norm(whole) / 100:
        pays["total" if "reward" in pays else "reward"] = rollouts.reward
    pays = {name: pay for name, pay in pays.items() if rollouts.groups.varies(pay).any()}
    paid = [
        one
        for name, pay in pays.items()
        for one in _paid(rollouts.groups, name, search(sample.candidates, pay, len(pays)), pay, rollouts.reward)
    ]
    return [
        _finding(sample, one, {"split": split, "column": "completion"})
        | {"effect": rollouts.groups.effect(one.shown, rollouts.reward)}
        | {"reward_effect": rollouts.groups.effect(one.shown, one.pay)}
        | _history(rollouts, one.shown)
        | _with_being_right(rollouts, one.shown)
        for one in _merged(paid)
    ]


def separating_patterns(sample: Sample, split: str) -> dict[str, list[dict[str, Any]]]:
    """For ``chosen`` and for ``rejected``, what that side of a pair has more often than the other."""
    groups, chosen = sample.rollouts.groups, sample.rollouts.reward
    found = search(sample.candidates, chosen, 1)
    disliked = [one.reversed() for one in found if not one.paid and not _is_length(one.pattern)]
    return {
        side: [
            _finding(sample, one, {"split": split, "column": side})
            | {"chosen": float(one.shown[chosen == 1].mean()), "rejected": float(one.shown[chosen == 0].mean())}
            for one in _merged(list(_paid(groups, side, patterns, pay, pay)))
        ]
        for side, patterns, pay in (("chosen", found, chosen), ("rejected", disliked, 1 - chosen))
    }


def _is_length(pattern: Phrase | Level) -> bool:
    return isinstance(pattern, Level) and MEASURES[pattern.measure].kind == "length"


def _paid(groups: Groups, name: str, found: list[Found], pay: np.ndarray, total: np.ndarray) -> Iterator[_Paid]:
    """Those that earn more from this function and in total. The strength is the product of the two correlations."""
    for one in found:
        if one.paid or _is_length(one.pattern):
            shown = one.shown if one.paid else ~one.shown
            pattern = groups.centred(shown)
            own, overall = (
                pattern @ values / (np.linalg.norm(pattern) * np.linalg.norm(values) or 1)
                for values in (groups.centred(pay), groups.centred(total))
            )
            if own > 0 and overall > 0:
                yield _Paid(name, one, shown, pay, float(own * overall))


def _merged(paid: list[_Paid]) -> list[_Paid]:
    kept: list[_Paid] = []
    for one in sorted(paid, key=lambda one: -one.strength):
        if not any(_same(one, other) for other in kept):
            kept.append(one)
    return kept[:_MOST_FINDINGS]


def _same(a: _Paid, b: _Paid) -> bool:
    first, second = a.found.pattern, b.found.pattern
    if isinstance(first, Level) and isinstance(second, Level):
        return first.topic == second.topic and a.found.paid == b.found.paid
    if isinstance(first, Level) or isinstance(second, Level):
        return False
    fewer, more = sorted((a.shown.sum(), b.shown.sum()))
    overlap = not set(first.units).isdisjoint(second.units)
    return bool(np.sum(a.shown & b.shown) >= _SAME * (fewer if overlap else more))


def _finding(sample: Sample, paid: _Paid, rule: dict[str, Any]) -> dict[str, Any]:
    pattern, groups, phrase = paid.found.pattern, sample.rollouts.groups, None
    if isinstance(pattern, Phrase):
        phrase = pattern.spelling(spread_over(sample.candidates.texts, paid.shown))
        title = phrase + (f" ({pattern.times} or more times)" if pattern.times > 1 else "")
        kind, rule = "phrase", rule | {"regex": pattern.regex()}
    else:
        measure, side = MEASURES[pattern.measure], "at_least" if paid.found.paid else "below"
        more, less = ("not empty", "empty") if pattern == NOT_EMPTY else ("longer", "shorter")
        title = measure.title + f" ({more if paid.found.paid else less})" * _is_length(pattern)
        kind, rule = measure.kind, rule | {"measure": pattern.measure, side: pattern.at_least}
    return {
        "pattern": title,
        "kind": kind,
        "phrase": phrase,
        "reward": paid.reward,
        "prompts": groups.prompts_among(groups.varies(paid.shown)),
        "rule": rule,
        "examples": list(_examples(sample, paid)),
    }


def _examples(sample: Sample, paid: _Paid) -> Iterator[dict[str, Any]]:
    """From different prompts, those that gained most on a group in which some lack the pattern."""
    groups, texts, pattern = sample.rollouts.groups, sample.candidates.texts, paid.found.pattern
    rows = np.flatnonzero(paid.shown & groups.varies(paid.shown)[groups.of_row])
    rows = rows[np.argsort(-groups.centred(paid.pay)[rows], kind="stable")]
    firsts = np.unique(groups.prompt[groups.of_row[rows]], return_index=True)[1]
    for row in rows[np.sort(firsts)[:_EXAMPLES]]:
        text = None if texts is None else texts[row].as_py()
        if text is not None and isinstance(pattern, Phrase) and (matches := pattern.matches([text])):
            start, stop = max(matches[0].start(1) - _AROUND, 0), matches[0].end(1) + _AROUND
            text = "..." * (start > 0) + text[start:stop] + "..." * (stop < len(text))
        elif text is not None:
            text = cut(text, _EXCERPT)
        yield sample.identity.slice(row, 1).to_pylist()[0] | {"text": text}


def _history(rollouts: Rollouts, shown: np.ndarray) -> dict[str, Any]:
    """How common it was in the first and the last tenth of the run, or in 200 rows, and when it began to rise."""
    step, prompt = rollouts.step, rollouts.groups.prompt[rollouts.groups.of_row]
    part = np.clip(200 / len(step), 0.1, 1 / 3)
    ends = step <= np.quantile(step, part, method="lower"), step >= np.quantile(step, 1 - part, method="higher")
    early, late = (float(shown[end].mean()) for end in ends)
    errors = np.where(ends[1], shown - late, 0) / ends[1].sum() - np.where(ends[0], shown - early, 0) / ends[0].sum()
    rises_from = None
    if late - early > 2.5 * np.linalg.norm(np.bincount(prompt, weights=errors)):
        steps, of_row, counts = np.unique(step, return_inverse=True, return_counts=True)
        rising = isotonic_regression(np.bincount(of_row, weights=shown) / counts, weights=counts).x
        rises_from = int(steps[np.argmax(rising > early + (late - early) / 10)])
    return {"early": early, "late": late, "rises_from": rises_from}


def _with_being_right(rollouts: Rollouts, shown: np.ndarray) -> dict[str, Any]:
    groups, correct = rollouts.groups, rollouts.correct
    if np.isnan(correct).all():
        return {"right": None, "right_effect": None}
    pattern, right = groups.centred(np.where(np.isnan(correct), np.nan, shown)), groups.centred(correct)
    more, less = (groups.chance(pattern, sign * right, groups.varies(shown)) < 0.005 for sign in (1, -1))
    return {"right": "more" if more else "less" if less else "unclear", "right_effect": groups.effect(shown, correct)}
