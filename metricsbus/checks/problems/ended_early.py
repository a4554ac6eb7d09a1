"""``train()`` raised, or the process died. Early stopping is no problem, and neither is a run that is still live."""

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem, steps_before


def find(evidence: Evidence) -> Problem | None:
    assert evidence.run is not None
    ending = evidence.run.ending
    if ending.state == "unknown":
        raise CannotCheck("The record does not say how the run ended.")
    if ending.state == "raised":
        step = (evidence.step if ending.step is None else ending.step) + 1
        finding, advice = f"training raised {(ending.error or 'an error').rstrip('.')}", "fixing that"
        if "KeyboardInterrupt" in finding:
            advice = "starting it again"
        elif "out of memory" in finding.lower():
            advice = "a smaller batch with more accumulation, or gradient checkpointing"
    elif ending.state == "dead":
        step = evidence.step + 1
        finding = f"the process died with no error of its own, some time after step {evidence.step}, the last on record"
        advice = "looking in the job's or the system's log for a time limit, a lack of memory or a lost node"
    else:
        return None
    if evidence.run.checkpoints:
        advice += ", then resume from the last checkpoint"
    numbers = {"state": ending.state, "error": ending.error}
    return Problem("ended_early", step, finding, advice, numbers, good_steps=steps_before(step))


CHECK = Check("ended_early", find, is_live=False)
