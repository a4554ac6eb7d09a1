import os

import pytest
import torch
from transformers import set_seed

from tests.gpu.support import TRAINERS, build, dataset, needs_gpu, on_gpu
from tests.support import tiny
from tests.support.runs import weights

pytestmark = needs_gpu


def trained(name, out):
    """The weights after a run without a bus, the same run again, and one with a bus."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    ends = []
    for bus in (None, None, {}):
        set_seed(0)
        options = {"learning_rate": 1e-2, "max_steps": 6, "logging_steps": 2, "eval_strategy": "steps"}
        trainer = build(name, out / name, bus, dataset(name, 12), **options)
        trainer.train()
        ends.append(weights(trainer.model.cpu()))
    return ends


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return on_gpu(trained, TRAINERS, tmp_path_factory.mktemp("weights"))[0]


@pytest.mark.parametrize("name", TRAINERS)
def test_the_bus_changes_no_weight(name, results):
    bare, again, watched = results[name]
    assert again == bare != weights(tiny.model()), "the run does not repeat even without a bus"
    assert watched == bare
