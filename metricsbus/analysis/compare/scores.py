"""One run's part in a comparison: which examples it takes, and each prompt's means."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metricsbus.analysis.compare.choices import margin_of, metrics_of
from metricsbus.analysis.text import excerpt, safe
from metricsbus.reader import Examples
from metricsbus.store.facts import DatasetFacts, Evaluation


class Prompt(NamedTuple):
    """One prompt in one round."""

    #: Its position in the arrays of means.
    position: int
    step: int
    slice: str | None
    #: The ids of its examples with the lowest and the highest value of the main metric.
    lowest: str
    highest: str


class Answer(NamedTuple):
    prompt: str | None
    text: str | None
    example_id: str
    step: int


class RunScores:
    """One evaluation of a run; in training, each prompt's last round up to a step. The main metric comes first."""

    def __init__(
        self, name: str, examples: Examples, split: str, step: int | None, metrics: Sequence[str], slice_by: str | None
    ) -> None:
        self.name, self.examples, self.run, self.split = name, examples, examples.run, split
        self.evaluation: Evaluation | None = None
        if split == "train":
            #: The step of the model that is compared.
            self.step = self._training_step(step)
            values: dict[str, Any] = {"step": self.step}
            where, latest = "split = 'train'", "WHERE round_step <= $step"
        else:
            label, self.evaluation = self._choose_evaluation(step)
            self.step = _model_step(self.evaluation)
            values = {"split": split, "step": self.evaluation.step, "label": label}
            where, latest = "split = $split AND step = $step AND evaluation IS NOT DISTINCT FROM $label", ""
        sql = metrics_of(examples)
        columns = {metric: f"value_{number}" for number, metric in enumerate(metrics) if metric in sql}
        selected = [f"{sql[metric]} AS {column}" for metric, column in columns.items()]
        selected += [f"{self._slice(slice_by)} AS label", f"{margin_of(examples) or 'NULL'} = 0 AS is_tie"]
        query = f"""
            WITH rounds AS (
                SELECT prompt_id, round, round_step, min(label) AS label, count(*) FILTER (is_tie) AS ties,
                    arg_min(example_id, (value_0, example_id)) FILTER (value_0 IS NOT NULL) AS lowest,
                    arg_max(example_id, (value_0, example_id)) FILTER (value_0 IS NOT NULL) AS highest,
                    {", ".join(f"favg({column}) AS {column}" for column in columns.values())}
                FROM ({examples.in_rounds(", ".join(selected), where)}) GROUP BY prompt_id, round, round_step
            )
            SELECT * EXCLUDE (round) FROM rounds {latest}
            QUALIFY round = max(round) OVER (PARTITION BY prompt_id) ORDER BY prompt_id
        """
        found = examples.table(query, **values)
        #: The number of prompts, with those that have no value.
        self.count = len(found)
        #: The number of examples whose margin is 0.
        self.ties = int(found["ties"].to_numpy().sum())
        self._means = {metric: found[column].to_numpy() for metric, column in columns.items()}
        rows = zip(*(found[name].to_pylist() for name in ("round_step", "label", "lowest", "highest")), strict=True)
        listed = zip(found["prompt_id"].to_pylist(), rows, strict=True)
        self.prompts = {prompt: Prompt(n, *row) for n, (prompt, row) in enumerate(listed) if row[-1] is not None}
        if not self.prompts:
            raise ValueError(
                f"{name} has no prompt with a value of {safe(metrics[0])} in {safe(split)} at step {self.step}."
            )

    @property
    def dataset(self) -> DatasetFacts:
        """The one that the compared prompts came from."""
        return self.run.training_set if self.evaluation is None else self.evaluation.dataset

    @property
    def seed(self) -> int | None:
        return (self.run.config.get("args") or {}).get("seed")

    def means(self, metric: str, prompts: Sequence[str]) -> np.ndarray:
        """``[prompts]``, with NaN where there is no value."""
        if metric not in self._means:
            return np.full(len(prompts), np.nan)
        return self._means[metric][[self.prompts[prompt].position for prompt in prompts]]

    def answers(self, highest: Mapping[str, bool]) -> dict[str, Answer]:
        """For some prompts, the answer with the highest or else the lowest value. A pair gives its preferred side."""
        ids = {
            self.prompts[prompt].highest if high else self.prompts[prompt].lowest: prompt
            for prompt, high in highest.items()
        }
        are_pairs = self.run.kind == "pairs"
        cells = ["chosen", "rejected", "margin"] if are_pairs else ["completion"]

        def answer(texts: Mapping[str, str | None]) -> str | None:
            if not are_pairs:
                return texts["completion"]
            margin = float(texts["margin"] or 0)
            return texts["chosen" if margin > 0 else "rejected"] if margin else "(a tie)"

        found = self.examples.texts(["prompt", *cells], ids)
        return {
            ids[example]: Answer(texts["prompt"], answer(texts), example, self.prompts[ids[example]].step)
            for example, texts in found.items()
        }

    def _training_step(self, step: int | None) -> int:
        (steps,) = self.examples.rows(
            "SELECT min(step) AS first, max(step) AS last FROM examples WHERE split = 'train'"
        )
        if step is not None and not steps["first"] <= step <= steps["last"]:
            raise ValueError(
                f"{self.name} has training examples from step {steps['first']} to {steps['last']}, not at {step}."
            )
        return steps["last"] if step is None else step

    def _choose_evaluation(self, step: int | None) -> tuple[str | None, Evaluation]:
        """The last one, or the last of the model of ``step``: one made at that step, if there is any."""
        query = """
            SELECT evaluation, step FROM examples WHERE split = $split
            GROUP BY evaluation, step ORDER BY step, min(example_id)
        """
        stored = [(row["evaluation"], row["step"]) for row in self.examples.rows(query, split=self.split)]
        # A run that is live or was killed can hold examples of an evaluation that it has not yet described.
        known = [(label, self.run.evaluations.get(label) or Evaluation(self.split, at, at)) for label, at in stored]
        if step is None:
            return known[-1]
        of_model = [(label, evaluation) for label, evaluation in known if _model_step(evaluation) == step]
        if not of_model:
            steps = sorted({_model_step(evaluation) for _, evaluation in known})
            reloaded = [_model_step(evaluation) for _, evaluation in known if evaluation.step == step]
            why = f" The one logged at step {step} was of the checkpoint of step {reloaded[-1]}." if reloaded else ""
            raise ValueError(
                f"{self.name} has no evaluation of {safe(self.split)} at step {step}, only at: "
                f"{excerpt(', '.join(map(str, steps)), 200)}.{why} To compare training steps, set --split to train."
            )
        return ([found for found in of_model if found[1].step == step] or of_model)[-1]

    def _slice(self, slice_by: str | None) -> str:
        if slice_by is None or slice_by == self.run.config.get("slice_by"):
            return self.examples.text("slice")
        if slice_by not in self.examples.columns:
            known = excerpt(", ".join(self.examples.columns), 400)
            raise ValueError(f"{self.name} has no column {slice_by!r} to slice by. It has: {known}.")
        return f"coalesce({self.examples.text(slice_by)}, 'missing')"


def _model_step(evaluation: Evaluation) -> int:
    return evaluation.step if evaluation.model_step is None else evaluation.model_step


#: The runs of one setting.
Side = Sequence[RunScores]


def means_of(side: Side, metric: str, prompts: Sequence[str]) -> np.ndarray:
    """``[runs, prompts]``."""
    return np.stack([scores.means(metric, prompts) for scores in side])
