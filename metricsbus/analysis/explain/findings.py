"""Turns what the search found into findings: the size of each, its history, and examples of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from metricsbus.analysis.explain.evidence import Groups
from metricsbus.analysis.explain.measures import MEASURES
from metricsbus.analysis.explain.phrases import Phrase
from metricsbus.analysis.explain.rewards import RewardTable
from metricsbus.analysis.explain.sample import Sample
from metricsbus.analysis.explain.search import NOT_EMPTY, Found, Level, search, spread_over
from metricsbus.text.content import cut

_MOST_FINDINGS = 10
_EXAMPLES = 3
_EXCERPT = 160
#: The characters shown on each side of a phrase.
_AROUND = 24
#: Two phrases are one finding if this share of their completions are the same ones.
_SAME = 0.8
#: A pattern only restates being right if less than this share of its pay is left among equally right completions.
_LEFT_AMONG_EQUALS = 0.25


@dataclass(frozen=True)
class PayLink:
    """A pattern, and the reward function that pays for it or penalises it."""

    reward: str
    found: Found
    #: The rows that show the pattern, or for a penalised length the shorter ones.
    shown: np.ndarray
    #: The function's part of the total.
    pay: np.ndarray
    strength: float


def pay_by_function(rewards: RewardTable) -> dict[str, np.ndarray]:
    """Each function that varies within groups, and the total too if they do not add up to it."""
    # A function that gives None adds nothing to the total.
    pays = {name: np.nan_to_num(values) for name, values in rewards.functions.items()}
    unaccounted, whole = (rewards.groups.centred(rewards.reward - part) for part in (sum(pays.values()), 0))
    if np.linalg.norm(unaccounted) > np.linalg.norm(whole) / 100:
        pays["total" if "reward" in pays else "reward"] = rewards.reward
    return {name: pay for name, pay in pays.items() if rewards.groups.varies(pay).any()}


def paid_and_penalised(sample: Sample) -> tuple[list[PayLink], list[PayLink]]:
    """What earns more than the rest of its group, and what earns less. The strongest comes first."""
    pays, total, candidates = pay_by_function(sample.rewards), sample.rewards.reward, sample.candidates()
    paid: list[PayLink] = []
    penalised: list[PayLink] = []
    for name, pay in pays.items():
        found = search(candidates, pay, len(pays))
        paid += linked(sample.groups, name, found, pay, total)
        penalised += linked(sample.groups, name, _penalised(found), pay, total, sign=-1)
    return merged(paid), merged(penalised)


def separating_patterns(sample: Sample, split: str) -> dict[str, list[dict[str, Any]]]:
    """For ``chosen`` and for ``rejected``, what that side of a pair has more often than the other."""
    groups, chosen = sample.groups, sample.rewards.reward
    found = search(sample.candidates(), chosen, 1)
    return {
        side: [
            _finding(sample, one, {"split": split, "column": side})
            | {"chosen": float(one.shown[chosen == 1].mean()), "rejected": float(one.shown[chosen == 0].mean())}
            for one in merged(list(linked(groups, side, patterns, pay, pay)))
        ]
        for side, patterns, pay in (("chosen", found, chosen), ("rejected", _penalised(found), 1 - chosen))
    }


def _penalised(found: list[Found]) -> list[Found]:
    """As they stand with the opposite reward. A penalised length is left out, since it is reported as paid brevity."""
    return [one.reversed() for one in found if not one.paid and not _is_length(one.pattern)]


def _is_length(pattern: Phrase | Level) -> bool:
    return isinstance(pattern, Level) and MEASURES[pattern.measure].kind == "length"


def linked(
    groups: Groups, name: str, found: list[Found], pay: np.ndarray, total: np.ndarray, sign: int = 1
) -> Iterator[PayLink]:
    """Those that earn more, or with a ``sign`` of -1 less, both from this function and in total.

    The strength is the product of the two correlations.
    """
    for one in found:
        if one.paid or _is_length(one.pattern):
            shown = one.shown if one.paid else ~one.shown
            pattern = sign * groups.centred(shown)
            with_function, with_total = (
                pattern @ values / (np.linalg.norm(pattern) * np.linalg.norm(values) or 1)
                for values in (groups.centred(pay), groups.centred(total))
            )
            if with_function > 0 and with_total > 0:
                yield PayLink(name, one, shown, pay, float(with_function * with_total))


def merged(links: list[PayLink]) -> list[PayLink]:
    kept: list[PayLink] = []
    for one in sorted(links, key=lambda one: -one.strength):
        if not any(_same(one, other) for other in kept):
            kept.append(one)
    return kept[:_MOST_FINDINGS]


def _same(a: PayLink, b: PayLink) -> bool:
    first, second = a.found.pattern, b.found.pattern
    if isinstance(first, Level) and isinstance(second, Level):
        return first.topic == second.topic and a.found.paid == b.found.paid
    if isinstance(first, Level) or isinstance(second, Level):
        return False
    fewer, more = sorted((a.shown.sum(), b.shown.sum()))
    overlap = not set(first.units).isdisjoint(second.units)
    return bool(np.sum(a.shown & b.shown) >= _SAME * (fewer if overlap else more))


def described(sample: Sample, link: PayLink, rule: dict[str, Any]) -> dict[str, Any]:
    rewards, groups = sample.rewards, sample.groups
    return (
        _finding(sample, link, rule)
        | {"effect": groups.effect(link.shown, rewards.reward), "reward_effect": groups.effect(link.shown, link.pay)}
        | history(rewards, link.shown)
        | _with_being_right(rewards, link)
    )


def name_and_rule(
    sample: Sample, pattern: Phrase | Level, shown: np.ndarray, rule: dict[str, Any], side: str = "at_least"
) -> dict[str, Any]:
    if isinstance(pattern, Phrase):
        phrase = pattern.spelling(spread_over(sample.texts, shown))
        title = phrase + (f" ({pattern.times} or more times)" if pattern.times > 1 else "")
        return {"pattern": title, "kind": "phrase", "phrase": phrase, "rule": rule | {"regex": pattern.regex()}}
    measure, rule = MEASURES[pattern.measure], rule | {"measure": pattern.measure, side: pattern.at_least}
    return {"pattern": measure.title, "kind": measure.kind, "phrase": None, "rule": rule}


def _finding(sample: Sample, link: PayLink, rule: dict[str, Any]) -> dict[str, Any]:
    pattern, groups, is_more = link.found.pattern, sample.groups, link.found.paid
    finding = name_and_rule(sample, pattern, link.shown, rule, "at_least" if is_more else "below")
    if _is_length(pattern):
        more, less = ("not empty", "empty") if pattern == NOT_EMPTY else ("longer", "shorter")
        finding["pattern"] += f" ({more if is_more else less})"
    # The examples are those that gained or lost most on a group in which some lack the pattern.
    differs = groups.varies(link.shown)
    rows = np.flatnonzero(link.shown & differs[groups.of_row])
    gains = groups.centred(link.pay)[rows] * np.sign(groups.effect(link.shown, link.pay))
    examples = examples_of(sample, pattern, rows[np.argsort(-gains, kind="stable")])
    return finding | {"reward": link.reward, "prompts": groups.prompts_among(differs), "examples": list(examples)}


def examples_of(sample: Sample, pattern: Phrase | Level, rows: np.ndarray) -> Iterator[dict[str, Any]]:
    """The first of these rows that have different prompts."""
    firsts = np.unique(sample.groups.prompt_of_row[rows], return_index=True)[1]
    for row in rows[np.sort(firsts)[:_EXAMPLES]]:
        text = None if sample.texts is None else sample.texts[row].as_py()
        if text is not None and isinstance(pattern, Phrase) and (matches := pattern.matches([text])):
            start, stop = max(matches[0].start(1) - _AROUND, 0), matches[0].end(1) + _AROUND
            text = f"{'...' if start else ''}{text[start:stop]}{'...' if stop < len(text) else ''}"
        elif text is not None:
            text = cut(text, _EXCERPT)
        [identity] = sample.identity.select(["example_id", "step", "prompt_id"]).slice(row, 1).to_pylist()
        yield identity | {"text": text}


def history(rewards: RewardTable, shown: np.ndarray) -> dict[str, Any]:
    """How common it was in the first and the last tenth of the run, or in 200 rows, and when it began to rise."""
    step, prompt = rewards.step, rewards.groups.prompt_of_row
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


def _with_being_right(rewards: RewardTable, link: PayLink) -> dict[str, Any]:
    groups, correct = rewards.groups, rewards.correct
    if np.isnan(correct).all():
        return {"right": None, "right_effect": None, "restates_right": False}
    judged = ~np.isnan(correct)
    pattern, pay, right = (groups.centred(np.where(judged, one, np.nan)) for one in (link.shown, link.pay, correct))
    # The pattern, less the part of it that being right predicts.
    rest = pattern - right * (right @ pattern) / (right @ right or 1)
    left = rest @ pay / (rest @ rest) if rest @ rest > 1e-6 * (pattern @ pattern) else 0.0
    whole = groups.effect(link.shown, np.where(judged, link.pay, np.nan))
    return {
        "right": groups.link(link.shown, correct),
        "right_effect": groups.effect(link.shown, correct),
        "restates_right": bool(whole and left / whole < _LEFT_AMONG_EQUALS),
    }
