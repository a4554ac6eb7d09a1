"""Says what a run is learning. docs/reference/explain.md has the method and the fields."""

import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits

from metricsbus.analysis.explain import screen
from metricsbus.analysis.explain.changes import ChangeSearch
from metricsbus.analysis.explain.evidence import FEWEST_PROMPTS
from metricsbus.analysis.explain.findings import described, paid_and_penalised, separating_patterns
from metricsbus.analysis.explain.headline import numbers
from metricsbus.analysis.explain.pairs import describe_pairs
from metricsbus.analysis.explain.rewards import right_is_the_reward, shares, waste_recurs, wrong_over_right
from metricsbus.analysis.explain.sample import Sample
from metricsbus.analysis.explain.slices import slice_patterns
from metricsbus.analysis.explain.splits import SplitReader
from metricsbus.analysis.explain.timing import step_time
from metricsbus.analysis.text import counted
from metricsbus.checks import check_run
from metricsbus.common.results import Readable
from metricsbus.reader import Examples, open_run

#: The other splits, which are searched for changes alone, share this part of the main split's limits.
_BUDGET_OF_OTHERS = 0.15


def explain(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What ``metricsbus explain --json`` prints. ``path`` is a run's ``output_dir``; the run may still be training."""
    run = open_run(path)
    result: dict[str, Any] = {
        "run": run.name,
        "method": run.method,
        "step": None,
        "check": None,
        "numbers": [],
        "alerts": run.alerts(),
        "right": None,
        "rewards": [],
        "wrong_over_right": None,
        "waste_recurs": None,
        "changes": [],
        "patterns": [],
        "penalised": [],
        "slice_patterns": [],
        "searched": None,
        "pairs": None,
        "time": None,
        "notes": [],
    }
    # The search makes many small products. Threads only slow those, most of all on a machine that is training.
    with threadpool_limits(1, "blas"), run.examples() as examples:
        result["check"] = check_run(run, examples)
        if run.has_examples:
            result |= _of_examples(examples)
    points = run.points()
    steps = [step for step in (result["step"], pc.max(points["step"]).as_py()) if step is not None]
    result |= {
        "step": max(steps, default=None),
        "numbers": list(numbers(points, run.kind, run.method)),
        "time": step_time(points, run.config, result["check"]["problems"], result["waste_recurs"]),
        "notes": run.gaps() + result["notes"],
    }
    return Readable(result, screen.screen)


def _of_examples(examples: Examples) -> dict[str, Any]:
    """The training examples are searched, or in a run without any, those of its largest split."""
    splits = examples.rows("""
        SELECT split, count(*) AS count, min(step) AS first, max(step) AS last
        FROM examples GROUP BY split ORDER BY split <> 'train', count DESC, split
    """)
    if not splits:
        return {}
    run, (main, *others) = examples.run, splits
    if run.kind not in ("rollouts", "pairs"):
        note = "Patterns need groups or pairs of answers to one prompt, and this run has neither."
        return {"step": main["last"], "notes": [note]}
    series = [one["split"] for one in others if one["first"] < one["last"]]
    if run.kind == "rollouts":
        found = _of_groups(SplitReader(examples, main["split"]), main["count"], 1 + len(series))
    else:
        found = _of_pairs(SplitReader(examples, main["split"]), 1 + len(series))
    for name in series if _is_generated(examples) else ():
        if len((split := SplitReader(examples, name)).index):
            changes = _change_search(split, split.sample(_BUDGET_OF_OTHERS / len(series)), 1 + len(series))
            found["changes"] += changes.described(name, split.paired)
    return found | {"step": main["last"]} | {"notes": found["notes"] + _order_notes(found["changes"], run.config)}


def _is_generated(examples: Examples) -> bool:
    return examples.run.kind == "rollouts" or examples.run.method == "online_dpo"


def _of_groups(split: SplitReader, count: int, splits: int) -> dict[str, Any]:
    if not (scored := len(split.index)):
        return {"changes": [], "notes": ["No completion has a finite reward, so there is nothing to compare."]}
    found, sample = _of_rewards(split), split.sample()
    searched, notes = _coverage(split, sample)
    if unscored := count - scored:
        notes.append(f"Left out: {counted(unscored, 'completion')} whose reward is missing, NaN or infinite.")
    if not found["right"]["defined"]:
        notes.append(
            "Nothing in this run defines a right answer, so pay is not compared with being right. "
            "Name the reward that decides with MetricsBus(correct=...), or with import --correct."
        )
    paid, penalised = paid_and_penalised(sample)
    changes = _change_search(split, sample, splits)
    suspects = [change.pattern for change in changes.changes if change.kind != "language"]
    suspects += [link.found.pattern for link in paid if link.found.paid]
    rule = {"split": split.name, "column": "completion"}
    return found | {
        "changes": list(changes.described(split.name, paired=False)),
        "patterns": [described(sample, link, rule) for link in paid],
        "penalised": [described(sample, link, rule) for link in penalised],
        "slice_patterns": slice_patterns(split, sample, suspects) if searched["enough"] else [],
        "searched": searched,
        "notes": notes,
    }


def _of_rewards(split: SplitReader) -> dict[str, Any]:
    """What comes from every completion, not from a sample."""
    rewards, examples = split.rewards(), split.examples
    defined = examples.right_is_defined
    return {
        "right": {"defined": defined, "is_the_reward": defined and right_is_the_reward(rewards, examples.run.correct)},
        "rewards": shares(rewards, split.weights),
        "wrong_over_right": wrong_over_right(rewards),
        "waste_recurs": waste_recurs(rewards) if defined else False,
    }


def _of_pairs(split: SplitReader, splits: int) -> dict[str, Any]:
    sample = split.sample()
    searched, notes = _coverage(split, sample)
    patterns = separating_patterns(sample, split.name)
    changes = _change_search(split, sample, splits).described(split.name, True) if _is_generated(split.examples) else ()
    return {
        "changes": list(changes),
        "patterns": patterns["chosen"],
        "searched": searched,
        "pairs": describe_pairs(split) | {"rejected_patterns": patterns["rejected"]},
        "notes": notes,
    }


def _change_search(split: SplitReader, sample: Sample, splits: int) -> ChangeSearch:
    """An evaluation of a reloaded checkpoint is left out, since it would look like a return to old habits."""
    reloaded = [label for label, one in split.examples.run.evaluations.items() if one.model_step != one.step]
    is_reloaded = pc.is_in(sample.identity["evaluation"], pa.array(reloaded, pa.string())).to_numpy()
    return ChangeSearch(sample.subset(~is_reloaded) if 0 < is_reloaded.sum() < len(is_reloaded) else sample, splits)


def _order_notes(changes: list[dict[str, Any]], config: dict[str, Any]) -> list[str]:
    if (config.get("args") or {}).get("shuffle_dataset") or all(change["same_prompts"] for change in changes):
        return []
    return ["The steps before and after a change had different prompts, so a change in the data would look the same."]


def _coverage(split: SplitReader, sample: Sample) -> tuple[dict[str, Any], list[str]]:
    """What the search covered, and sentences on what it did not."""
    groups, noun, usable = sample.groups, "pair" if split.paired else "completion", len(split.index)
    count, prompts = len(groups.of_row) // len(split.sides), groups.prompts_among(groups.varies(sample.rewards.reward))
    searched = {
        "split": split.name,
        "examples": count,
        "of": usable,
        "prompts": max(pc.count_distinct(sample.identity["prompt_id"]).as_py(), int(groups.prompt.max()) + 1),
        "enough": prompts >= FEWEST_PROMPTS,
        "largest_group": int(np.max(groups.sizes)),
    }
    notes = []
    if searched["largest_group"] == 1:
        notes.append(
            "Too little data for what is paid for: it takes several attempts at a prompt, and each group has one."
        )
    elif not searched["enough"]:
        differ = "" if split.paired else " with a group whose rewards differ"
        notes.append(
            f"Too little data for patterns: it takes {FEWEST_PROMPTS} prompts{differ}, and there are {prompts}."
        )
    if sample.texts is None and (searched["enough"] or not split.has_text):
        notes.append("The run kept no text, so phrases and repetition were not searched.")
    if count < usable:
        which = "a random sample of whole groups" if sample.is_random else "those whose text was kept"
        notes.append(f"Patterns come from {count:,} of {counted(usable, noun)}: {which}.")
    return searched, notes
