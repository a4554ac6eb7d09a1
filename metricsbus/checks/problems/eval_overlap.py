"""Eval prompts were trained on, so the evaluation flatters the model."""

from typing import Any

import numpy as np

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem, Remark
from metricsbus.checks.stored import EVALUATION

_LEAST = 0.05


def find(evidence: Evidence) -> Problem | Remark | None:
    stored = evidence.need_examples()
    latest = {one.split: label for label, one in stored.evaluations.items() if not one.of_training_set}
    if not latest:
        raise CannotCheck("The run has no evaluation of held-out prompts.")
    trained = len(np.unique(stored.units["prompt"]))
    if trained < 2:
        raise CannotCheck("The training examples do not have different prompts.")
    score = stored.scores.get("right") or stored.scores.get("reward") or stored.examples.score
    found = stored.examples.rows(
        f"""
        WITH held_out AS (
            SELECT split, prompt_id, avg({score}) AS score, min(example_id) AS example_id, min(step) AS step
            FROM examples WHERE prompt_id IS NOT NULL AND list_contains($labels, {EVALUATION}) GROUP BY split, prompt_id
        ), trained AS (
            SELECT prompt_id, min(step) AS first_use FROM examples WHERE split = 'train' GROUP BY prompt_id
        )
        SELECT split, count(*) AS prompts, count(first_use) AS overlap, min(first_use) AS first_use,
            avg(score) FILTER (first_use IS NOT NULL) AS trained_score,
            avg(score) FILTER (first_use IS NULL) AS rest_score,
            list({{example_id: example_id, step: step, prompt_id: prompt_id}} ORDER BY first_use, example_id)
                FILTER (first_use IS NOT NULL)[:3] AS examples
        FROM held_out LEFT JOIN trained USING (prompt_id) GROUP BY split HAVING overlap > 0
        ORDER BY overlap / prompts DESC, split
        """,
        labels=list(latest.values()),
    )
    if not found:
        return None
    worst = found[0]
    share = worst["overlap"] / worst["prompts"]
    # A short run has used only part of its training set, and so has met only part of the overlap.
    used = min(len(stored.units["prompt"]) / (evidence.setting.rows or 1), 1)
    finding = "; ".join(map(_finding, found))
    if share < _LEAST and (worst["overlap"] < 3 or share / used < _LEAST):
        return Remark(f"{finding}.")
    advice = "taking those prompts out of the training set, and until then trust only the score on the rest"
    if worst["overlap"] == worst["prompts"]:
        advice = "evaluating on prompts that are held out, or naming the set train if it is meant to be that set"
    return Problem(
        "eval_overlap",
        worst["first_use"],
        finding,
        advice,
        {name: worst[name] for name in ("split", "prompts", "overlap", "trained_score", "rest_score")},
        stored.with_notes(worst["examples"]),
    )


def _finding(row: dict[str, Any]) -> str:
    text = f"{row['overlap']:,} of the {row['prompts']:,} prompts of {row['split']} were trained on"
    if row["trained_score"] is None or row["rest_score"] is None:
        return text
    return f"{text}: it last scored {row['trained_score']:.3g} on those, and {row['rest_score']:.3g} on the rest"


CHECK = Check("eval_overlap", find, is_live=False)
