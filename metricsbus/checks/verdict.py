"""Runs every check on a record, and puts causes before their symptoms."""

import os
from typing import TYPE_CHECKING, Any

from metricsbus.checks.problem import Problem

if TYPE_CHECKING:
    from metricsbus.reader import Examples, Run


def check(run: str | os.PathLike[str]) -> dict[str, Any]:
    """What is wrong with the run at this path: what ``metricsbus check --json`` prints."""
    from metricsbus.reader import open_run

    return check_run(open_run(run))


def check_run(run: "Run", examples: "Examples | None" = None) -> dict[str, Any]:
    problems = []
    if run.ending.state in ("raised", "dead"):
        finding = run.ending.error or "the process died"
        problems.append(Problem("ended_early", (run.ending.step or 0) + 1, finding, "resuming once that is fixed"))
    return {
        "run": run.name,
        "kind": run.kind,
        "state": run.ending.state,
        "step": run.ending.step,
        "problems": [_as_json(problem) for problem in problems],
        "checked": ["ended_early"],
        "skipped": [],
        "notes": [],
    }


def _as_json(problem: Problem) -> dict[str, Any]:
    return {
        "name": problem.name,
        "step": problem.step,
        "until": problem.until,
        "message": f"{problem.finding[0].upper()}{problem.finding[1:]}.",
        "advice": f"Try {problem.advice}.",
        "evidence": dict(problem.evidence),
        "examples": list(problem.examples),
        "symptoms": [],
        "checkpoint": None,
    }
