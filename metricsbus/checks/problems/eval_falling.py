"""The last evaluation is worse than an earlier one.

With examples, each prompt is compared with itself. Without them, as during training, the two means are compared, which
finds only larger falls.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem
from metricsbus.checks.stored import EVALUATION, StoredExamples

#: The chance of a false alarm in a run whose model does not change, shared among all its comparisons.
_CHANCE = 0.005
#: The least fall that matters, as a share of ``Scale.unit``.
_LEAST = 0.1


class Comparison(NamedTuple):
    """The evaluations of one set, in order. The errors say how far each is below each other, in standard errors."""

    split: str
    what: str
    steps: Sequence[int]
    means: np.ndarray
    #: How far the last is below each; how far each is below the best.
    last_below: np.ndarray
    below_best: np.ndarray
    least: float
    examples: Sequence[dict[str, Any]] = ()


def find(evidence: Evidence) -> Problem | None:
    comparisons = list(_paired(evidence.stored) if evidence.stored else ()) or list(_unpaired(evidence))
    if not comparisons:
        raise CannotCheck("It takes two evaluations of one set.")
    needed = NormalDist().inv_cdf(1 - _CHANCE / sum(len(one.steps) - 1 for one in comparisons))
    fallen = [
        one for one in comparisons if ((one.last_below > needed) & (one.means - one.means[-1] >= one.least)).any()
    ]
    if not fallen:
        return None
    one = max(fallen, key=lambda one: one.last_below.max())
    best = int(one.means.argmax())
    is_lower = (one.below_best > 2) & (one.means[best] - one.means >= one.least)
    first = len(one.steps) - 1
    while first - 1 > best and is_lower[first - 1]:
        first -= 1
    rewards = evidence.get("reward")
    has_risen = rewards.between(one.steps[first]).mean > rewards.between(0, max(one.steps[best], 1)).tail(32).mean
    finding = (
        f"{one.what} on {one.split} fell from {one.means[best]:.3g} at step {one.steps[best]} to {one.means[-1]:.3g} "
        f"at step {one.steps[-1]}" + (", while it rose in training" if has_risen else "")
    )
    ranked = [one.steps[index] for index in np.argsort(-one.means, kind="stable") if index < first]
    return Problem(
        "eval_falling",
        one.steps[first],
        finding,
        f"the weights of step {one.steps[best]}, and see with metricsbus compare which prompts got worse; "
        "if the training set lacks their kind, add it",
        {
            "split": one.split,
            "best_step": one.steps[best],
            "best": float(one.means[best]),
            "last": float(one.means[-1]),
        },
        evidence.stored.with_notes(list(one.examples)) if evidence.stored else (),
        good_steps=ranked,
    )


def _paired(stored: StoredExamples) -> Iterator[Comparison]:
    by_split: dict[str, dict[int, str]] = {}
    for label, one in stored.evaluations.items():
        # After load_best_model_at_end an evaluation is of an earlier step, which has been compared already.
        if one.model_step == one.step:
            by_split.setdefault(one.split, {})[one.step] = label
    for split, labels in by_split.items():
        for name, score in stored.scores.items() if len(labels) > 1 else ():
            what = "the share of right answers" if name == "right" else "the reward"
            if stored.kind == "pairs" and not stored.examples.ours("chosen_score"):
                what = "the share of pairs whose chosen side wins"
            if comparison := _compared(stored, split, dict(sorted(labels.items())), score, what):
                yield comparison


def _compared(stored: StoredExamples, split: str, labels: dict[int, str], score: str, what: str) -> Comparison | None:
    rows = stored.arrays(
        f"""
        SELECT list_position($labels, {EVALUATION}) - 1 AS position, hash(prompt_id) AS prompt, avg({score}) AS score,
            min({score}) AS low, max({score}) AS high
        FROM examples WHERE split = $split AND position IS NOT NULL AND {score} IS NOT NULL GROUP BY ALL
        """,
        labels=list(labels.values()),
        split=split,
    )
    prompts, index = np.unique(rows["prompt"], return_inverse=True)
    scores = np.full((len(labels), len(prompts)), np.nan)
    scores[rows["position"], index] = rows["score"]
    # An evaluation that was cut short, or is still being written, is left out. So is one of other prompts.
    counts = np.isfinite(scores).sum(1)
    kept = np.flatnonzero(counts >= max(counts.max() / 2, 1))
    if len(kept) < 2:
        return None
    kept = kept[np.isfinite(scores[kept] + scores[kept[-1]]).sum(1) >= counts[kept[-1]] / 2]
    shared = np.isfinite(scores[kept]).all(0)
    scores, steps = scores[kept][:, shared], [list(labels)[position] for position in kept]
    if len(kept) < 2 or not scores.size:
        return None
    means = scores.mean(1)
    losses = scores[means.argmax()] - scores[-1]
    worst = prompts[shared][np.argsort(-losses, kind="stable")[: min(3, (losses > 0).sum())]]
    examples = stored.examples.rows(
        f"""
        SELECT arg_min(example_id, ({score}, example_id)) AS example_id, min(step) AS step, prompt_id FROM examples
        WHERE {EVALUATION} = $label AND list_contains($worst::UBIGINT[], hash(prompt_id)) GROUP BY prompt_id ORDER BY 1
        """,
        label=labels[steps[-1]],
        worst=worst.tolist(),
    )
    low, high = np.quantile(rows["low"], 0.005), np.quantile(rows["high"], 0.995)
    least = _LEAST * max(float(scores.std()), (high - low) / 3)
    last_below, below_best = _errors(scores - scores[-1]), _errors(scores[means.argmax()] - scores)
    return Comparison(split, what, steps, means, last_below, below_best, least, examples)


def _errors(differences: np.ndarray) -> np.ndarray:
    """The sign-flip statistic of each row, whose tails are never heavier than a normal's."""
    return differences.sum(1) / np.sqrt(np.maximum((differences**2).sum(1), 1e-300))


def _unpaired(evidence: Evidence) -> Iterator[Comparison]:
    for split in dict.fromkeys(score.split for score in evidence.eval_scores):
        scores = [
            score for score in evidence.eval_scores if score.split == split and math.isfinite(score.mean + score.stderr)
        ]
        scores = [score for score in scores if score.count == scores[-1].count >= 16]
        if len(scores) < 2:
            continue
        means, variances = np.array([(score.mean, score.stderr**2) for score in scores]).T
        best, variances = means.argmax(), np.maximum(variances, 1e-300)
        last_below = (means - means[-1]) / np.sqrt(variances + variances[-1])
        below_best = (means[best] - means) / np.sqrt(variances + variances[best])
        unit = (
            evidence.scales["reward"].unit
            if "reward" in evidence.scales
            else math.sqrt(variances.max() * scores[-1].count)
        )
        what = "the share of pairs whose chosen side wins" if evidence.setting.kind == "pairs" else "the reward"
        yield Comparison(split, what, [score.step for score in scores], means, last_below, below_best, _LEAST * unit)


CHECK = Check("eval_falling", find, ("rollouts", "pairs"))
