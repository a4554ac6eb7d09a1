"""Makes the runs, each with its truth in `truth.json`, and holds the verdicts of `check` against those."""

import json
import math
import os
import shutil
import warnings
from pathlib import Path

#: A problem's step may be this far from the truth.
TOLERANCE = 3
#: The problems that have no live alert.
ONLY_CHECK_FINDS = ("answer_unpaid", "eval_overlap", "ended_early")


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
    """The truth, what `check` and the live alerts found, and in which ways they were right."""
    from metricsbus.checks import check_run
    from metricsbus.reader import open_run

    truth, record = truth_of(run), open_run(run)
    problems = check_run(record)["problems"]
    found = [(problem["name"], problem["step"]) for problem in problems]
    name, step = found[0] if found else (None, None)
    cause = name == truth["problem"]
    on_time = cause and (name is None or abs(step - truth["step"]) <= TOLERANCE)

    alerts = {alert["name"]: alert["step"] for alert in reversed(record.alerts())}
    listed = {one["name"] for problem in problems for one in (problem, *problem["symptoms"])}
    listed |= {"reward_collapse"} if "reward_drop" in listed else set()
    alerted, due = None, min((log.entry.step for log in record.logs() if log.entry.step >= 10), default=None)
    if truth["step"] == 1 and truth["problem"] not in ONLY_CHECK_FINDS and due is not None:
        alerted = alerts.get(truth["problem"], math.inf) <= due
    live = {"alerts": alerts, "unlisted_alerts": sorted(alerts.keys() - listed), "alerted_by_step_10": alerted}
    return truth | {"run": run, "found": found, "cause": cause, "on_time": on_time} | live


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
        "healthy_with_a_live_alert": sum(bool(verdict["alerts"]) for verdict in sound),
        "sick_with_an_alert_that_check_does_not_list": sum(bool(verdict["unlisted_alerts"]) for verdict in sick),
        "sick_from_the_start": sum(verdict["alerted_by_step_10"] is not None for verdict in sick),
        "alerted_by_step_10": sum(bool(verdict["alerted_by_step_10"]) for verdict in sick),
        "left_out": len(verdicts) - len(kept),
    }
