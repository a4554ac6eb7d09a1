"""All the checks, and how their problems are put in order."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem, Remark
from metricsbus.checks.problems import (
    answer_unpaid,
    chosen_falling,
    correct_falling,
    diverged,
    ended_early,
    entropy_collapse,
    eval_falling,
    eval_overlap,
    identical_samples,
    kl_spike,
    length_bias,
    no_gradient,
    no_signal,
    nonfinite,
    not_moving,
    pairs_cut,
    reference_differs,
    reward_constant,
    reward_drop,
    rewards_missing,
    sampler_mismatch,
    truncation,
)

#: Each comes before those that it can explain.
CHECKS: tuple[Check, ...] = (
    nonfinite.CHECK,
    reference_differs.CHECK,
    diverged.CHECK,
    pairs_cut.CHECK,
    rewards_missing.CHECK,
    identical_samples.CHECK,
    no_gradient.CHECK,
    correct_falling.CHECK,
    truncation.CHECK,
    answer_unpaid.CHECK,
    reward_constant.CHECK,
    not_moving.CHECK,
    sampler_mismatch.CHECK,
    ended_early.CHECK,
    eval_overlap.CHECK,
    length_bias.CHECK,
    kl_spike.CHECK,
    reward_drop.CHECK,
    chosen_falling.CHECK,
    eval_falling.CHECK,
    entropy_collapse.CHECK,
    no_signal.CHECK,
)
#: The step at which a problem began is known only to within this many.
_SLACK = 3


@dataclass
class Findings:
    #: Each problem that nothing explains, with its symptoms.
    causes: list[tuple[Problem, list[Problem]]] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    #: The reason for each check that could not look.
    skipped: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def cause_of(self, name: str) -> Problem | None:
        """The problem of this name, or the one that explains it. None if it was not found."""
        found = (cause for cause, symptoms in self.causes if any(one.name == name for one in (cause, *symptoms)))
        return next(found, None)

    def add_symptom(self, problem: Problem) -> bool:
        """Lists it under the first cause that explains it. False if none does."""
        for cause, symptoms in self.causes:
            if any(_explains(one, problem) for one in (cause, *symptoms)):
                symptoms.append(problem)
                return True
        return False


def run_checks(evidence: Evidence, checks: Iterable[Check] = CHECKS) -> Findings:
    findings = Findings()
    for check in checks:
        if check.kinds and evidence.setting.kind not in check.kinds:
            continue
        try:
            with np.errstate(all="ignore"):
                found = check.find(evidence)
        except CannotCheck as reason:
            findings.skipped[check.name] = str(reason)
            continue
        findings.checked.append(check.name)
        if isinstance(found, Remark):
            findings.remarks.append(found.text)
        elif found is not None and not findings.add_symptom(found):
            findings.causes.append((found, []))
    findings.causes.sort(key=lambda entry: entry[0].is_minor)
    return findings


def _explains(cause: Problem, symptom: Problem) -> bool:
    # An evaluation shows what a cause did even after the cause has passed.
    is_in_time = cause.until is None or symptom.step <= cause.until + _SLACK or symptom.name == "eval_falling"
    return symptom.name in cause.explains and cause.step <= symptom.step + _SLACK and is_in_time
