"""Says what a run is learning. docs/explain.md has the method and the fields."""

import os
from contextlib import closing
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

from threadpoolctl import threadpool_limits

from metricsbus.analysis.explain.evidence import FEWEST_PROMPTS
from metricsbus.analysis.explain.examples import Examples, Sample
from metricsbus.analysis.explain.findings import paid_patterns, separating_patterns
from metricsbus.analysis.explain.headline import alerts, method_of, numbers
from metricsbus.analysis.explain.pairs import describe_pairs
from metricsbus.analysis.explain.rewards import right_only_means_paid, shares, unjudged, wrong_over_right
from metricsbus.analysis.explain.timing import step_time
from metricsbus.analysis.text import counted
from metricsbus.store.run import open_run


def explain(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What ``metricsbus explain --json`` prints. ``path`` is a run's ``output_dir``; the run may still be training."""
    run = open_run(path)
    points = run.points()
    method = method_of(points, run.config)
    result: dict[str, Any] = {
        "run": run.name,
        "method": method,
        "step": int(points["step"].to_numpy().max()) if len(points) else None,
        "numbers": list(numbers(points, method)),
        "alerts": alerts(run),
        "rewards": [],
        "wrong_over_right": None,
        "patterns": [],
        "searched": None,
        "pairs": None,
        "time": step_time(points, run.config),
        "notes": run.gaps(),
    }
    del points
    if run.has_examples:
        # The search makes many small products. Threads only slow those, most of all on a machine that is training.
        with threadpool_limits(1, "blas"), TemporaryDirectory() as scratch, closing(Examples(run, scratch)) as examples:
            result["step"] = max(result["step"] or 0, examples.last_step or 0)
            if examples.paired:
                found, notes = _of_pairs(examples)
            elif method == "grpo" or "group" in examples.columns:
                found, notes = _of_groups(examples, run.config.get("correct"))
            else:
                found, notes = {}, ["Patterns need groups or pairs of answers to one prompt, and this run has neither."]
        result |= found | {"notes": result["notes"] + notes}
    return result


def _of_groups(examples: Examples, correct: str | None) -> tuple[dict[str, Any], list[str]]:
    sample = examples.sample()
    if sample is None:
        return {}, ["No completion has a finite reward, so there is nothing to compare."]
    rollouts = examples.rollouts()
    scored = len(rollouts.reward)
    searched, notes = _coverage(examples, sample, scored)
    if unscored := examples.count - scored:
        notes.append(f"Left out: {counted(unscored, 'completion')} whose reward is missing, NaN or infinite.")
    if correct in (None, "reward") and right_only_means_paid(rollouts):
        rollouts, sample = unjudged(rollouts), replace(sample, rollouts=unjudged(sample.rollouts))
        notes.append(
            "The run counts any reward above 0 as right, so pay cannot be compared with being right. "
            "Name the reward that decides with MetricsBus(correct=...), or with import --correct."
        )
    found = {"rewards": shares(rollouts, examples.weights), "wrong_over_right": wrong_over_right(rollouts)}
    return found | {"searched": searched, "patterns": paid_patterns(sample, examples.split)}, notes


def _of_pairs(examples: Examples) -> tuple[dict[str, Any], list[str]]:
    sample = examples.sample()
    if sample is None:
        return {}, []
    searched, notes = _coverage(examples, sample, examples.count)
    patterns = separating_patterns(sample, examples.split)
    pairs = describe_pairs(examples) | {"rejected_patterns": patterns["rejected"]}
    return {"searched": searched, "patterns": patterns["chosen"], "pairs": pairs}, notes


def _coverage(examples: Examples, sample: Sample, usable: int) -> tuple[dict[str, Any], list[str]]:
    """What the search covered, and sentences on what it did not."""
    groups, noun = sample.rollouts.groups, "pair" if examples.paired else "completion"
    count, telling = len(groups.of_row) // len(examples.sides), groups.varies(sample.rollouts.reward)
    prompts = groups.prompts_among(telling)
    searched = {
        "split": examples.split,
        "examples": count,
        "of": usable,
        "prompts": int(groups.prompt.max()) + 1,
        "enough": prompts >= FEWEST_PROMPTS,
    }
    notes = []
    if not searched["enough"]:
        differ = "" if examples.paired else " with a group whose rewards differ"
        notes.append(
            f"Too little data for patterns: it takes {FEWEST_PROMPTS} prompts{differ}, and there are {prompts}."
        )
    elif sample.candidates.texts is None:
        notes.append("The run kept no text, so phrases and repetition were not searched.")
    if count < usable:
        which = "a random sample of whole groups" if sample.is_random else "those whose text was kept"
        notes.append(f"Patterns come from {count:,} of {counted(usable, noun)}: {which}.")
    return searched, notes
