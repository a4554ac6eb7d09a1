"""``prompts`` and ``compare`` on a million rollouts, ``import`` on 80,000, and the coverage of compare's interval.

python -m tests.benchmarks.asking [RUN]    # RUN is where the million rollouts are, or will be kept
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from metricsbus.analysis.prompts import attempts_at
from metricsbus.reader import open_run
from tests.analysis import simulated
from tests.benchmarks.store import Rollouts

# In a process of its own, since a child's peak memory starts at its parent's.
BUILD = "import sys, pathlib, tests.benchmarks.store as store; store.million_rollouts(pathlib.Path(sys.argv[1]))"


def command(label, *arguments):
    """Prints the time and the peak memory of a whole command, start-up included."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "metricsbus", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    assert status == 0, arguments
    print(f"{label:<28}{seconds:6.2f} s {cpu:6.2f} CPU s {usage.ru_maxrss / 1024:6.0f} MiB")


def write_dumps(folder):
    rollouts = Rollouts()
    folder.mkdir()
    for step in range(1, 201):
        examples = (one for row in range(step * 50, step * 50 + 50) for one in rollouts.group(row, step, "train", 0.5))
        cells = [example.cells for example in examples]
        rows = [{"input": c["prompt"].text, "output": c["completion"].text, "score": c["reward"]} for c in cells]
        (folder / f"{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(run=None):
    with tempfile.TemporaryDirectory() as scratch:
        run, dumps = Path(run or f"{scratch}/million"), Path(scratch, "dumps")
        subprocess.run([sys.executable, "-c", BUILD, str(run)], check=True)
        print(f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
        command("prompts", "prompts", run, "--output", f"{scratch}/list.json")
        prompt = json.loads(Path(scratch, "list.json").read_text())["prompt_ids"][0]
        command("prompts --prompt", "prompts", run, "--prompt", prompt)
        command("compare, evaluations", "compare", f"{run}@0", run)
        command("compare, training", "compare", f"{run}@500", run, "--split", "train")
        write_dumps(dumps)
        command("import, 80,000 rollouts", "import", dumps, "--output", f"{scratch}/imported")
        for label in ("one history, first call", "one history, again"):  # each opens the run; the first also imports
            started, cpu = time.perf_counter(), time.process_time()
            attempts = attempts_at(open_run(run).examples(), prompt)
            seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
            print(f"{label:<28}{seconds:6.2f} s {cpu:6.2f} CPU s, {len(attempts)} attempts")

    print("coverage of the 95% interval in 10,000 trials, with 1, 4 and 16 completions a prompt")
    for prompts in (5, 10, 30, 100, 1000):
        print(f"{prompts:>5} prompts", *(f"{simulated.coverage(prompts, size, 10_000):.1%}" for size in (1, 4, 16)))


if __name__ == "__main__":
    main(*sys.argv[1:])
