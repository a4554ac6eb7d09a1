"""The stacks that people pin: an old TRL, and Unsloth. Each is an overlay, tested in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_install import PROJECT, resolved

pytestmark = pytest.mark.slow

#: Where `make test-slow` puts them.
OVERLAYS = Path(sys.prefix, "overlays")
#: As in Unsloth's notebooks.
PINS = ["trl==0.22.2", "transformers==4.56.2", "huggingface-hub==0.35.3", "tokenizers==0.22.1", "datasets==4.3.0"]


@pytest.mark.parametrize(
    ("tests", "overlays"),
    [("old_trl", "stack-0.22"), ("real_unsloth", "unsloth stack-1.14")],
)
def test_on_a_pinned_stack(tests, overlays, tmp_path):
    folders = [OVERLAYS / name for name in overlays.split()]
    if not all(folder.is_dir() for folder in folders):
        pytest.skip("its overlays are not installed: run make test-slow")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", f"tests/stacks/{tests}.py"]
    done = subprocess.run(command, cwd=PROJECT.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr[-2_000:]


def test_the_extras_that_read_a_run_change_nothing_of_the_notebooks_stack():
    before = resolved("\n".join(PINS))
    extras = [f"--extra={name}" for name in ("report", "wandb", "tensorboard", "console")]
    after = resolved("\n".join(before), PROJECT, *extras)
    assert set(PINS) < before < after and any(line.startswith("duckdb==") for line in after)
