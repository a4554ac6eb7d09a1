"""Installing beside a training stack must leave that stack as it is."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[1] / "pyproject.toml"


def resolved(requirements, *options):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--no-header", "--no-annotate", "-", *options]
    done = subprocess.run(command, input=requirements, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines())


@pytest.mark.parametrize("stack", ["trl[vllm]==1.9.0", "trl[vllm]==1.20.0"])
def test_every_extra_fits_the_releases_that_trl_and_vllm_bring(stack):
    before = resolved(stack)
    assert {"torch", "transformers", "vllm"} <= {line.partition("==")[0] for line in before}
    after = resolved("\n".join(before), PROJECT, "--extra", "all")
    assert before < after and any(line.startswith("duckdb==") for line in after)
