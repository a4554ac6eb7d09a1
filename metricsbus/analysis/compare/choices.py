"""Which split and which metrics the runs are compared on."""

from collections.abc import Mapping, Sequence

from metricsbus.analysis.text import excerpt, safe
from metricsbus.reader import Examples

#: Each run's examples, by the name that messages give it: ``A`` and ``B``, or ``A1``, ``A2`` and so on.
Named = Mapping[str, Examples]


def choose_split(runs: Named, wanted: str | None) -> tuple[str, list[str]]:
    """The split, and what the reader should know about that choice."""
    splits = {name: examples.splits() for name, examples in runs.items()}
    common = in_all(list(splits.values()))
    if not common or (wanted is not None and wanted not in common):
        cause = (
            "A and B have no split in common" if wanted is None else f"A and B do not both have the split {wanted!r}"
        )
        had = ", and ".join(f"{name} has {safe(', '.join(found))}" for name, found in splits.items())
        raise ValueError(f"{cause}: {had}.")
    evaluated = [split for split in common if split != "train"]
    split = wanted or min(evaluated, key=lambda name: not name.startswith("eval"), default="train")
    if split == "train":
        why = "" if wanted else "The runs have no evaluation in common. "
        return split, [f"{why}Each training prompt counts at the last step that had it, which may differ in A and B."]
    if wanted is None and len(evaluated) > 1:
        return split, [f"To compare {', '.join(name for name in evaluated if name != split)}, use --split."]
    return split, []


def choose_metric(runs: Named, wanted: str | None) -> str:
    common = in_all([list(metrics_of(examples)) for examples in runs.values()])
    if wanted is None:
        defaults = {default_metric(examples) for examples in runs.values()}
        spellings = list(defaults) if len(defaults) == 1 else []
    else:
        spellings = [wanted, f"rewards/{wanted}"]
    for name in spellings:
        if name in common:
            return name
    cause = "no default metric in common" if wanted is None else f"no metric {wanted!r} in common"
    raise ValueError(f"A and B have {cause}. Set --metric to one of: {excerpt(', '.join(common), 400) or 'none'}.")


def reward_metrics(runs: Named) -> list[str]:
    """The total, correctness where every run defines it, and each reward function that any run has."""
    if any(examples.run.kind != "rollouts" for examples in runs.values()):
        return []
    functions = dict.fromkeys(f"rewards/{name}" for examples in runs.values() for name in examples.run.rewards)
    if all(examples.right_is_defined for examples in runs.values()):
        return ["reward", "correct", *functions]
    return ["reward", *functions]


def metrics_of(examples: Examples) -> dict[str, str]:
    """SQL for each metric that a run has."""
    cells = [cell for cell, column in examples.columns.items() if column.kind != "text"]
    metrics = {cell: examples.number(cell) for cell in cells if not (cell == "group" and examples.ours(cell))}
    if (margin := margin_of(examples)) is not None:
        # Before any update every margin is 0. Were that wrong, a model that learned to guess would seem to gain 0.5.
        metrics["accuracy"] = f"(sign({margin}) + 1) / 2"
    return metrics


def margin_of(examples: Examples) -> str | None:
    """SQL that is above 0 where the model agrees with a preference, or None if the run has no preferences."""
    if examples.run.kind == "pairs":
        return examples.number("margin")
    if examples.run.kind == "unpaired":  # a high reward is bad for an undesirable example
        return f"{examples.number('reward')} * ({examples.number('label')} - 0.5)"
    return None


def default_metric(examples: Examples) -> str:
    if margin_of(examples) is not None:
        return "accuracy"
    if examples.run.kind == "supervised" or "reward" not in examples.columns:
        return "loss"
    return "reward"


def in_all(lists: Sequence[list[str]]) -> list[str]:
    return [name for name in lists[0] if all(name in names for names in lists)]
