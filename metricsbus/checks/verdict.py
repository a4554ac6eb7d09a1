"""The verdict on a record, as plain JSON."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from metricsbus.checks.catalog import CHECKS, Findings, run_checks
from metricsbus.checks.evidence import Evidence
from metricsbus.checks.from_record import evidence_of
from metricsbus.checks.problem import Problem
from metricsbus.checks.screen import screen
from metricsbus.common.results import Readable

if TYPE_CHECKING:
    from metricsbus.reader import Examples, Run

_ONLY_EVALUATIONS = (
    "The run has only evaluations, and these checks read training. To check imported rollouts, import them with a "
    "step column, or as the split train."
)


def check(run: str | os.PathLike[str]) -> dict[str, Any]:
    """What is wrong with the run at this path: what ``metricsbus check --json`` prints."""
    from metricsbus.reader import open_run

    return Readable(check_run(open_run(run)), screen)


def check_run(run: "Run", examples: "Examples | None" = None) -> dict[str, Any]:
    """The same for a run that is open. Pass its ``examples`` if they are open too."""
    with ExitStack() as stack:
        if examples is None and run.has_examples:
            examples = stack.enter_context(run.examples())
        evidence = evidence_of(run, examples if run.has_examples else None)
        findings = run_checks(evidence)
        notes = [*findings.remarks, *_notes(run, evidence, _fold_in_alerts(run, findings))]
        skipped = findings.skipped
        if evidence.stored is not None and not len(evidence.stored.units["step"]) and not evidence.series:
            skipped = dict.fromkeys(skipped, _ONLY_EVALUATIONS)
    return {
        "run": run.name,
        "kind": run.kind,
        "state": run.ending.state,
        "step": evidence.step,
        "problems": [_as_json(cause, symptoms, run) for cause, symptoms in findings.causes],
        "checked": findings.checked,
        "skipped": [{"name": name, "reason": reason} for name, reason in skipped.items()],
        "notes": notes,
    }


def _notes(run: "Run", evidence: Evidence, unexplained: Sequence[dict[str, Any]]) -> Iterator[str]:
    stored = evidence.stored
    if evidence.setting.kind == "other" and evidence.step > 0:
        yield "The other checks are for GRPO and DPO."
    scale = evidence.scales.get("reward")
    if (
        stored
        and stored.kind == "rollouts"
        and scale
        and scale.low < scale.high
        and not stored.examples.right_is_defined
    ):
        yield "Nothing defines a right answer, so only rewards were judged. MetricsBus(correct=...) defines one."
    for alert in unexplained:
        yield f"The {alert['name']} alert of step {alert['step']} has passed, or was within the sampling error."
    yield from run.gaps()


def _fold_in_alerts(run: "Run", findings: Findings) -> list[dict[str, Any]]:
    """Lists as symptoms the live alerts that a cause explains. Gives those that nothing bears out or explains."""
    check_of = {check.threshold.name: check.name for check in CHECKS if check.threshold}
    unexplained = []
    for alert in run.alerts():
        name = check_of.get(alert["name"], alert["name"])
        if name in findings.checked and findings.cause_of(name) is None:
            symptom = Problem(name, alert["step"], "its alert was raised during training", "")
            if not findings.add_symptom(symptom):
                unexplained.append(alert)
    return unexplained


def _as_json(problem: Problem, symptoms: Sequence[Problem], run: "Run") -> dict[str, Any]:
    good_steps = next((one.good_steps for one in (problem, *symptoms) if one.good_steps), ())
    step = min((step for step in run.checkpoints if step in good_steps), key=good_steps.index, default=None)
    return _head(problem) | {
        "advice": f"Try {problem.advice}.",
        "evidence": {name: _plain(value) for name, value in problem.numbers.items()},
        "examples": list(problem.examples),
        "symptoms": list(map(_head, symptoms)),
        "checkpoint": None if step is None else {"step": step, "path": str(run.checkpoints[step])},
    }


def _head(problem: Problem) -> dict[str, Any]:
    # A sentence may begin with a name, such as max_length, which keeps its spelling.
    first, _, rest = problem.finding.partition(" ")
    message = f"{first.capitalize() if first.isalpha() and first.islower() else first} {rest}."
    return {"name": problem.name, "step": int(problem.step), "until": problem.until, "message": message}


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
