"""Compares two runs, two steps of one, or two settings with several seeds each, prompt by prompt."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from metricsbus.analysis.compare import cautions, settings
from metricsbus.analysis.compare.choices import Named, choose_metric, choose_split, reward_metrics
from metricsbus.analysis.compare.intervals import RISK, has_moved, interval, prompt_differences
from metricsbus.analysis.compare.scores import Answer, RunScores, Side, means_of
from metricsbus.analysis.compare.screen import screen_of
from metricsbus.analysis.text import counted, distinct_excerpts
from metricsbus.common.results import Readable
from metricsbus.reader import Run, open_run

#: A run's folder, with or without ``@STEP``; an open run; or one of the two with a step.
Given = str | os.PathLike[str] | Run | tuple[str | os.PathLike[str] | Run, int | None]

#: The columns of a prompt's excerpt, and how many more prompts are read to find the template that it leaves out.
_EXCERPT, _OTHER_PROMPTS = 100, 8


def compare(
    a: Given | Sequence[Given],
    b: Given | Sequence[Given],
    *,
    split: str | None = None,
    metric: str | None = None,
    slice_by: str | None = None,
    limit: int = 3,
) -> dict[str, Any]:
    """B minus A, as ``metricsbus compare --json`` prints it. ``flipped`` has ``limit`` prompts each way.

    Each side is a run, as ``RUN`` or ``RUN@STEP``, or a list of runs that differ in their seed. Raises ValueError if
    they have no split, metric or prompt in common.
    """
    if limit < 0:
        raise ValueError(f"the limit must be 0 or more, got {limit}.")
    given = _open_side("A", a) | _open_side("B", b)
    with ExitStack() as stack:
        examples = {name: stack.enter_context(run.require_examples()) for name, (run, _) in given.items()}
        result = _compared(examples, {name: step for name, (_, step) in given.items()}, split, metric, slice_by, limit)
    return Readable(result, screen_of)


def _compared(
    examples: Named,
    steps: Mapping[str, int | None],
    split: str | None,
    metric: str | None,
    slice_by: str | None,
    limit: int,
) -> dict[str, Any]:
    split, notes = choose_split(examples, split)
    metric, beside = choose_metric(examples, metric), reward_metrics(examples)
    metrics = list(dict.fromkeys([metric, *beside]))
    runs = [RunScores(name, examples[name], split, step, metrics, slice_by) for name, step in steps.items()]
    side_a, side_b = ([scores for scores in runs if scores.name.startswith(name)] for name in "AB")
    prompts = _common_prompts(side_a, side_b)
    means_a, means_b = means_of(side_a, metric, prompts), means_of(side_b, metric, prompts)
    gains = prompt_differences(means_a, means_b) * (-1 if metric == "loss" else 1)
    overall = interval(means_a, means_b)
    rewards = [_reward_row(side_a, side_b, name, prompts) for name in beside]
    warnings = [
        *cautions.comparability_warnings(runs, metric, rewards),
        *(cautions.gaming_warnings(rewards) if metric == "reward" else []),
        *cautions.rescoring_warnings(runs),
        *cautions.seed_warnings(side_a, side_b),
    ]
    notes += cautions.interval_notes(side_a, side_b, overall) + cautions.record_notes(runs, metric)
    return {
        "metric": metric,
        "split": split,
        **asdict(overall),
        "comparable": not settings.why_incomparable(runs, metric),
        "enough_seeds": min(len(side_a), len(side_b)) >= cautions.FEWEST_SEEDS,
        "better": int((gains > 0).sum()),
        "worse": int((gains < 0).sum()),
        "a": _summary(side_a, means_a),
        "b": _summary(side_b, means_b),
        "rewards": rewards,
        "slices": _slices(runs, prompts, means_a, means_b),
        "flipped": _flipped(side_a, side_b, metric, dict(zip(prompts, gains.tolist(), strict=True)), limit),
        "config": settings.between_sides(side_a, side_b),
        "warnings": warnings,
        "notes": [*warnings, *notes],
    }


def _open_side(side: str, given: Any) -> dict[str, tuple[Run, int | None]]:
    has_step = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], int | None)
    listed = [given] if has_step or isinstance(given, str | os.PathLike | Run) else list(given)
    if not listed:
        raise ValueError(f"{side} has no runs.")
    opened = [_open(one) for one in listed]
    folders = [run.folder.resolve() for run, _ in opened]
    for (run, _), folder in zip(opened, folders, strict=True):
        if folders.count(folder) > 1:
            raise ValueError(f"{side} has the run {run.name} more than once. Each of a side's runs stands for a seed.")
    return {side if len(opened) == 1 else f"{side}{number}": one for number, one in enumerate(opened, 1)}


def _open(given: Given) -> tuple[Run, int | None]:
    run, step = given if isinstance(given, tuple) else (given, None)
    if isinstance(run, Run):
        return run, step
    path, at, ending = os.fspath(run).rpartition("@")
    if step is None and at and ending.isdecimal() and not Path(run).expanduser().exists():
        run, step = path, int(ending)
    return open_run(run), step


def _common_prompts(a: Side, b: Side) -> list[str]:
    runs = [*a, *b]
    prompts = [prompt for prompt in a[0].prompts if all(prompt in scores.prompts for scores in runs)]
    for one in a:
        for other in b:
            if one.run.folder.samefile(other.run.folder) and one.step != other.step:
                # A training prompt that did not come up between the two steps would be compared with itself.
                prompts = [prompt for prompt in prompts if one.prompts[prompt].step != other.prompts[prompt].step]
    if not prompts and a[0].split == "train" and all(one.run.folder.samefile(a[0].run.folder) for one in runs):
        raise ValueError(
            f"A and B have no prompts in common in train: none came up again between steps {a[0].step} and "
            f"{b[0].step}. To compare the steps of a run that sees each prompt once, give it an eval set."
        )
    if not prompts:
        had = " and ".join(f"{one.name} has {counted(len(one.prompts), 'prompt')} at step {one.step}" for one in runs)
        raise ValueError(
            f"A and B have no prompts in common in {a[0].split}: {had}. Prompts match only if their content is the "
            "same, system prompt included, and in training only if they came up in every run."
        )
    return prompts


def _summary(side: Side, means: np.ndarray) -> dict[str, Any]:
    runs = [
        {"run": scores.run.name, "step": scores.step, "seed": scores.seed, "mean": float(row.mean())}
        for scores, row in zip(side, means, strict=True)
    ]
    return {
        "run": ", ".join(scores.run.name for scores in side),
        "step": max(scores.step for scores in side),
        "mean": float(means.mean()),
        "unmatched": max(scores.count for scores in side) - means.shape[1],
        "runs": runs,
        "differ_in": settings.within_side(side),
    }


def _reward_row(a: Side, b: Side, metric: str, prompts: Sequence[str]) -> dict[str, Any]:
    """Over the prompts that have a value in every run. A function that only one side has gets that side's mean."""
    means_a, means_b = means_of(a, metric, prompts), means_of(b, metric, prompts)
    in_a, in_b = np.isfinite(means_a).all(axis=0), np.isfinite(means_b).all(axis=0)
    row: dict[str, Any] = {"prompts": 0} | dict.fromkeys(("difference", "stderr", "low", "high"))
    if (in_both := in_a & in_b).any():
        in_a = in_b = in_both
        row = asdict(interval(means_a[:, in_both], means_b[:, in_both]))
    return {
        "metric": metric,
        "a": float(means_a[:, in_a].mean()) if in_a.any() else None,
        "b": float(means_b[:, in_b].mean()) if in_b.any() else None,
        **row,
        "comparable": bool(in_both.any()) and not settings.why_incomparable([*a, *b], metric),
    }


def _slices(runs: Sequence[RunScores], prompts: Sequence[str], a: np.ndarray, b: np.ndarray) -> list[dict[str, Any]]:
    """Largest change first. The risk is shared among the slices, or one in twenty would seem to move by chance."""
    by_label = defaultdict(list)
    for position, prompt in enumerate(prompts):
        labels = (scores.prompts[prompt].slice for scores in runs)
        if (label := next((label for label in labels if label is not None), None)) is not None:
            by_label[label].append(position)
    slices = []
    for label, positions in by_label.items():
        means = a[:, positions], b[:, positions]
        slices.append({"slice": label, **asdict(interval(*means)), "moved": has_moved(*means, RISK / len(by_label))})
    return sorted(slices, key=lambda row: (not row["moved"], -abs(row["difference"]), row["slice"]))


def _flipped(a: Side, b: Side, metric: str, gains: dict[str, float], limit: int) -> list[dict[str, Any]]:
    """The largest gains, then the largest losses, each with the two answers that show it best."""
    ranked = sorted(gains, key=lambda prompt: (-abs(gains[prompt]), prompt))
    prompts = [p for p in ranked if gains[p] > 0][:limit] + [p for p in ranked if gains[p] < 0][:limit]
    if not prompts:
        return []
    means_a, means_b = means_of(a, metric, prompts), means_of(b, metric, prompts)
    rose = means_b.mean(axis=0) > means_a.mean(axis=0)
    answers_a, answers_b = _answers(a, prompts, means_a, ~rose), _answers(b, prompts, means_b, rose)
    texts = [answers_a[prompt].prompt or answers_b[prompt].prompt for prompt in prompts]
    others = a[0].answers(dict.fromkeys(ranked[-_OTHER_PROMPTS:], True)).values()
    excerpts = distinct_excerpts([text or "" for text in texts], _EXCERPT, [other.prompt or "" for other in others])
    return [
        {
            "prompt_id": prompt,
            "prompt": texts[n],
            "excerpt": excerpts[n] or None,
            "better": gains[prompt] > 0,
            "a": _flipped_side(means_a[:, n], answers_a[prompt]),
            "b": _flipped_side(means_b[:, n], answers_b[prompt]),
        }
        for n, prompt in enumerate(prompts)
    ]


def _flipped_side(means: np.ndarray, answer: Answer) -> dict[str, Any]:
    return {"value": float(means.mean()), "answer": answer.text, "example_id": answer.example_id, "step": answer.step}


def _answers(side: Side, prompts: Sequence[str], means: np.ndarray, highest: np.ndarray) -> dict[str, Answer]:
    """For each prompt, the highest or the lowest answer, of the run whose mean is the highest or the lowest."""
    chosen = np.where(highest, means.argmax(axis=0), means.argmin(axis=0))
    answers: dict[str, Answer] = {}
    for number, scores in enumerate(side):
        answers |= scores.answers({prompts[n]: bool(highest[n]) for n in np.flatnonzero(chosen == number).tolist()})
    return answers
