"""One side of a comparison: which examples it takes, and each prompt's mean."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from metricsbus.analysis.rounds import Examples
from metricsbus.analysis.text import excerpt, safe


class Score(NamedTuple):
    """One prompt in one round."""

    value: float
    step: int
    #: Its slice.
    label: str | None
    #: The ids of its examples with the lowest and the highest value.
    lowest: str
    highest: str


class Answer(NamedTuple):
    prompt: str | None
    text: str | None


def choose_split(both: Sequence[Examples], wanted: str | None) -> tuple[str, list[str]]:
    """The split, and what the reader should know about that choice."""
    a, b = (examples.splits() for examples in both)
    common = [split for split in a if split in b]
    if not common or (wanted is not None and wanted not in common):
        cause = (
            "A and B have no split in common" if wanted is None else f"A and B do not both have the split {wanted!r}"
        )
        raise ValueError(f"{cause}: A has {safe(', '.join(a))}, and B has {safe(', '.join(b))}.")
    evaluated = [split for split in common if split != "train"]
    split = wanted or min(evaluated, key=lambda name: not name.startswith("eval"), default="train")
    if split == "train":
        why = "" if wanted else "The runs have no evaluation in common. "
        return split, [f"{why}Each training prompt counts at the last step that had it, which may differ in A and B."]
    if wanted is None and len(evaluated) > 1:
        return split, [f"To compare {', '.join(name for name in evaluated if name != split)}, use --split."]
    return split, []


def choose_metric(both: Sequence[Examples], wanted: str | None) -> str:
    a, b = map(_metrics, both)
    common = [name for name in a if name in b]
    if wanted is not None:
        spellings = [wanted, f"rewards/{wanted}"]
    elif any(examples.are_pairs or _is_kto(examples) for examples in both):
        spellings = ["accuracy"]
    else:
        spellings = ["reward", "loss"]
    for name in spellings:
        if name in common:
            return name
    cause = "no default metric in common" if wanted is None else f"no metric {wanted!r} in common"
    raise ValueError(f"A and B have {cause}. --metric can be: {excerpt(', '.join(common), 400) or 'none'}.")


def _metrics(examples: Examples) -> dict[str, str]:
    """SQL for each metric that a run has."""
    cells = [cell for cell, column in examples.columns.items() if column.kind != "text" and cell != "group"]
    metrics = {cell: examples.number(cell) for cell in cells}
    if examples.are_pairs:
        return metrics | {"accuracy": examples.is_right}
    if _is_kto(examples):  # a high reward is bad for an undesirable example
        return metrics | {"accuracy": f"({metrics['reward']} * ({metrics['label']} - 0.5) > 0)::DOUBLE"}
    return metrics


def _is_kto(examples: Examples) -> bool:
    return examples.run.config.get("method") == "kto"


class Side:
    """One evaluation of a run; in training, each prompt's last round up to a step."""

    def __init__(
        self, name: str, examples: Examples, split: str, step: int | None, metric: str, slice_by: str | None
    ) -> None:
        self.name, self.examples, self.split = name, examples, split
        self.step = self._checked(step)
        values: dict[str, Any] = {"split": split, "step": self.step}
        if split == "train":
            where, latest = "split = $split", "max(round) OVER (PARTITION BY prompt_id)"
        else:
            where, latest = "split = $split AND step = $step", "max(round) OVER ()"
        rows = examples.in_rounds(f"{_metrics(examples)[metric]} AS value, {self._label(slice_by)} AS label", where)
        query = f"""
            WITH rounds AS (
                SELECT prompt_id, round, favg(value) AS mean, round_step, min(label) AS label,
                    arg_min(example_id, (value, example_id)) FILTER (value IS NOT NULL) AS lowest,
                    arg_max(example_id, (value, example_id)) FILTER (value IS NOT NULL) AS highest
                FROM ({rows}) GROUP BY prompt_id, round, round_step
            )
            SELECT * EXCLUDE (round) FROM rounds WHERE round_step <= $step QUALIFY round = {latest} ORDER BY prompt_id
        """
        found = list(zip(*examples.table(query, **values).to_pydict().values(), strict=True))
        #: The number of prompts, with those that have no value.
        self.prompts = len(found)
        self.scores = {row[0]: Score(*row[1:]) for row in found if row[1] is not None}
        if not self.scores:
            raise ValueError(
                f"{name} has no prompt with a value of {safe(metric)} in {safe(split)} at step {self.step}."
            )

    def _checked(self, step: int | None) -> int:
        query = "SELECT DISTINCT step FROM examples WHERE split = $split ORDER BY step"
        steps = self.examples.table(query, split=self.split)["step"].to_pylist()
        if step is None:
            return steps[-1]
        if self.split == "train" and not steps[0] <= step <= steps[-1]:
            raise ValueError(f"{self.name} has training examples from step {steps[0]} to {steps[-1]}, not at {step}.")
        if self.split != "train" and step not in steps:
            listed = excerpt(", ".join(map(str, steps)), 200)
            raise ValueError(
                f"{self.name} has no evaluation of {safe(self.split)} at step {step}, only at: {listed}. "
                "To compare training steps, pass --split train."
            )
        return step

    def _label(self, slice_by: str | None) -> str:
        if slice_by is None or slice_by == self.examples.run.config.get("slice_by"):
            return self.examples.text("slice")
        if slice_by not in self.examples.columns:
            known = excerpt(", ".join(self.examples.columns), 400)
            raise ValueError(f"{self.name} has no column {slice_by!r} to slice by. It has: {known}.")
        return f"coalesce({self.examples.text(slice_by)}, 'missing')"

    def summary(self, matched: Collection[str]) -> dict[str, Any]:
        mean = sum(self.scores[prompt].value for prompt in matched) / len(matched)
        return {
            "run": self.examples.run.name,
            "step": self.step,
            "mean": mean,
            "unmatched": self.prompts - len(matched),
        }

    def gaps(self) -> list[str]:
        return [f"{self.name}: {sentence}" for sentence in self.examples.run.gaps()]

    def answers(self, highest: Mapping[str, bool]) -> dict[str, Answer]:
        """For some prompts, the answer with the highest or else the lowest value. A pair gives its preferred side."""
        ids = {
            self.scores[prompt].highest if high else self.scores[prompt].lowest: prompt
            for prompt, high in highest.items()
        }
        texts = self.examples.texts(["prompt", "completion", "chosen", "rejected", "margin"], ids)

        def answer(cells: Mapping[str, str | None]) -> Answer:
            if not self.examples.are_pairs:
                return Answer(cells["prompt"], cells["completion"])
            return Answer(cells["prompt"], cells["chosen" if float(cells["margin"] or 0) > 0 else "rejected"])

        return {ids[example_id]: answer(cells) for example_id, cells in texts.items()}
