"""The demo's test on more seeds than CI has time for: `python -m tests.benchmarks.demo`."""

import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401
from tests.demo.test_demo import test_the_demo_learns_and_raises_no_alert as run_seed

if __name__ == "__main__":
    for seed in range(5):
        with tempfile.TemporaryDirectory() as folder:
            run_seed(seed, Path(folder))
        print(f"seed {seed}: both runs learn, and raise no alert", flush=True)
