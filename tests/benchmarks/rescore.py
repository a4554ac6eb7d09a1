"""``rescore`` on a million rollouts, and the coverage of ``compare``'s interval over seeds.

python -m tests.benchmarks.rescore [RUN]    # RUN is where the million rollouts are, or will be kept
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.analysis import simulated
from tests.benchmarks.asking import BUILD, command

#: It takes next to no time of its own.
REWARD = """
def style(completions, **_):
    return [float(len(text) < 1000) for text in completions]
"""
#: Prompts, completions a prompt, and how far a seed moves the logits of A and of B.
DESIGNS = [(30, 1, (0, 0)), (500, 4, (0, 0)), (100, 4, (0.1, 0.1)), (500, 4, (0.1, 0.1)), (30, 4, (0.6, 0.6))]
DESIGNS += [(500, 8, (0.6, 0.6)), (100, 4, (0, 0.3)), (500, 4, (0.05, 0.5))]


def at_size(run=None):
    with tempfile.TemporaryDirectory() as scratch:
        run, reward = run or f"{scratch}/million", Path(scratch, "reward.py")
        subprocess.run([sys.executable, "-c", BUILD, run], check=True)
        reward.write_text(REWARD)
        print(f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
        rescore = ["rescore", run, "--reward", "correctness", f"{reward}:style", "--output"]
        command("rescore, 1,000,000 rollouts", *rescore, f"{scratch}/whole")
        command("rescore, 1,000 groups", *rescore, f"{scratch}/sample", "--sample", 1000)


def coverage(trials=10_000):
    print(f"coverage of the 95% interval in {trials:,} trials, with 3, 5 and 10 seeds a side")
    for prompts, size, luck in DESIGNS:
        shares = (simulated.coverage_over_seeds((n, n), prompts, size, luck, trials, seed=1) for n in (3, 5, 10))
        print(f"{prompts:>4} prompts x {size}, seeds' spread {luck!s:<12}", *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    at_size(*sys.argv[1:])
    coverage()
