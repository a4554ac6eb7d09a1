"""Whether `check` names the planted cause of real small runs, and is quiet on healthy ones.

python -m tests.benchmarks.verdicts [FOLDER]    # keeps the runs in FOLDER, and trains only those that it lacks
"""

import argparse
import gc
import re
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401
from tests.evidence import runs


def train(folder, seed, pattern):
    import transformers

    from tests.evidence.tasks import Inventory, Subtraction

    transformers.logging.set_verbosity_error()
    for task in (Subtraction(), Inventory()):
        for name in filter(pattern.search, runs.names()):
            if not Path(folder, task.name, f"{name}-{seed}", "truth.json").exists():
                gc.collect(), gc.freeze()  # every train() collects garbage, which would be most of its time
                runs.make(task, name, seed, folder)


def show(folder, pattern):
    for task in sorted(Path(folder).iterdir()):
        made = sorted(truth.parent for truth in task.glob("*/truth.json"))
        verdicts = [runs.judge(run) for run in made if pattern.search(run.name)]
        for verdict in verdicts:
            if verdict["verified"] and (not verdict["on_time"] or len(verdict["found"]) > 1):
                truth = f"step {verdict['step']}" if verdict["problem"] else "healthy"
                print(f"  {task.name}/{verdict['run'].name} ({truth}): found {verdict['found']}", flush=True)
        print(f"{task.name}: {runs.figures(verdicts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression for the runs' names")
    parser.add_argument("--no-training", action="store_true", help="judge the runs that are there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if not options.no_training:
            train(options.folder or temporary, options.seed, options.only)
        show(options.folder or temporary, options.only)


if __name__ == "__main__":
    main()
