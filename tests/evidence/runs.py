"""Makes the runs, each with its truth in `truth.json`, and holds the verdicts of `check` against those."""

import json
import os
import shutil
import warnings
from pathlib import Path

#: A problem's step may be this far from the truth.
TOLERANCE = 3


def names():
    from tests.evidence.faults import FAULTS
    from tests.evidence.healthy import HEALTHY

    return [*FAULTS, *HEALTHY]


def make(task, name, seed, folder):
    """Trains one run in `folder/<task>`, where the task's model is kept too. Gives the run's folder."""
    from tests.evidence.faults import FAULTS
    from tests.evidence.healthy import HEALTHY, verified
    from tests.evidence.plan import Plan
    from tests.evidence.tasks import taught

    run, model = Path(folder, task.name, f"{name}-{seed}"), taught(task, Path(folder, task.name, "model"))
    shutil.rmtree(run, ignore_errors=True)
    plan = Plan(task, model, run, f"{task.name} {name} {seed}", **(FAULTS.get(name) or HEALTHY[name]).options)
    if name in FAULTS:
        problem = FAULTS[name].problem
        step, holds = FAULTS[name].plant(plan, FAULTS[name].strength)
    else:
        HEALTHY[name].change(plan)
        problem, step, holds = None, None, verified(plan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seen = plan.run()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    truth = {"problem": problem, "step": step, "verified": bool(holds(seen)), "error": seen.error}
    truth |= {"accuracies": seen.accuracies, "distance": seen.distance, "config": plan.config}
    (run / "truth.json").write_text(json.dumps(truth))
    return run


def make_verified(task, name, seed, folder):
    """As `make`, with up to two more seeds if the run's own numbers show that it is not what it was meant to be."""
    for tried in (seed, seed + 1000, seed + 2000):
        run = Path(folder, task.name, f"{name}-{tried}")
        if not (run / "truth.json").exists():
            make(task, name, tried, folder)
        if truth_of(run)["verified"]:
            break
    return run


def truth_of(run):
    return json.loads((run / "truth.json").read_text())


def judge(run):
    """The truth, the problems that `check` finds, and whether it is right about the cause and about the step."""
    from metricsbus.checks import check

    truth = truth_of(run)
    found = [(problem["name"], problem["step"]) for problem in check(run)["problems"]]
    name, step = found[0] if found else (None, None)
    cause = name == truth["problem"]
    on_time = cause and (name is None or (step is not None and abs(step - truth["step"]) <= TOLERANCE))
    return truth | {"run": run, "found": found, "cause": cause, "on_time": on_time}


def figures(verdicts):
    """A run whose fault did not take hold, or that was not healthy after all, is left out and counted."""
    kept = [verdict for verdict in verdicts if verdict["verified"]]
    sick, sound = ([verdict for verdict in kept if bool(verdict["problem"]) == is_sick] for is_sick in (True, False))
    return {
        "sick": len(sick),
        "cause_first": sum(verdict["cause"] for verdict in sick),
        "cause_and_step": sum(verdict["on_time"] for verdict in sick),
        "with_a_second_problem": sum(len(verdict["found"]) > 1 for verdict in sick),
        "healthy": len(sound),
        "false_alarms": sum(not verdict["cause"] for verdict in sound),
        "left_out": len(verdicts) - len(kept),
    }
