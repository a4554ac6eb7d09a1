"""Whether `check` names the planted cause of real small runs, and is quiet on healthy ones.

python -m tests.benchmarks.verdicts [FOLDER]    # keeps the runs in FOLDER, and trains only those that it lacks

The checks were settled on subtraction and inventory. Sorting was held out.
"""

import argparse
import gc
import re
import tempfile
from itertools import product
from operator import itemgetter
from pathlib import Path

import tests.conftest  # noqa: F401
from tests.evidence import runs
from tests.support import gsm8k


def train(folder, seed, pattern):
    import transformers

    from tests.evidence import smollm
    from tests.evidence.tasks import Inventory, Sorting, Subtraction

    transformers.logging.set_verbosity_error()
    for task, name in product((Subtraction(), Inventory(), Sorting()), runs.names()):
        if pattern.search(f"{task.name}/{name}"):
            gc.collect(), gc.freeze()  # every train() collects garbage, which would be most of its time
            runs.make_verified(task, name, seed, folder)
    for name in smollm.RUNS if gsm8k.PATH.exists() else ():
        if pattern.search(f"smollm/{name}") and not Path(folder, f"smollm/{name}-{seed}/truth.json").exists():
            smollm.make(name, seed, folder)


def show(folder, pattern):
    """Each run that was judged wrongly in any way, and each task's figures."""
    for task in sorted(Path(folder).iterdir()):
        made = sorted(truth.parent for truth in task.glob("*/truth.json"))
        verdicts = [runs.judge(run) for run in made if pattern.search(f"{task.name}/{run.name}")]
        for verdict in filter(itemgetter("verified"), verdicts):
            name = f"  {task.name}/{verdict['run'].name} (step {verdict['step']})"
            if not verdict["on_time"] or len(verdict["found"]) > 1:
                print(f"{name}: check found {verdict['found']}", flush=True)
            if verdict["unlisted_alerts"] or verdict["alerted_by_step_10"] is False:
                print(f"{name}: live alerts {verdict['alerts']}, not listed {verdict['unlisted_alerts']}", flush=True)
        print(f"{task.name}: {runs.figures(verdicts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression for TASK/RUN")
    parser.add_argument("--no-training", action="store_true", help="judge the runs that are there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if not options.no_training:
            train(options.folder or temporary, options.seed, options.only)
        show(options.folder or temporary, options.only)


if __name__ == "__main__":
    main()
