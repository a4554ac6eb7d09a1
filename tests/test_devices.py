"""What would fail or wait on a GPU, found without one. tests/gpu does the same on a real one."""

import pytest
import torch

from metricsbus import current
from tests.gpu.steps import CASES, counted
from tests.gpu.support import build, dataset
from tests.support import stock
from tests.support.pretend import PretendDevice
from tests.support.runs import no_notices

pytestmark = [
    pytest.mark.trl_latest,
    pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU: run make test-gpu"),
]


def report(counts):
    return "\n".join(f"{count} at {place}" for place, count in (+counts).items())


def syncs(name, out, bus, steps):
    with PretendDevice().running() as device, no_notices():
        return counted(name, out, bus, device.counting, steps, bf16=False)


@pytest.mark.parametrize("steps", [2, pytest.param(36, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "column"), CASES)
def test_the_bus_adds_no_sync_between_logs(name, column, steps, tmp_path):
    added = syncs(name, tmp_path, {"slice_by": column}, steps)
    if name.startswith("bundled"):  # training itself is our code there, and has to read what it samples
        added -= syncs(name, tmp_path, None, steps)
    assert not added, report(added)


@pytest.mark.parametrize(("name", "column"), CASES)
def test_training_logging_saving_and_evaluating_mix_no_devices(name, column, tmp_path):
    options = {"max_steps": 3, "logging_steps": 2, "save_strategy": "steps", "save_steps": 1, "bf16": False}
    with PretendDevice().running() as device, no_notices():
        trainer = build(name, tmp_path, {"slice_by": column}, dataset(name, 7), **options)
        trainer.train()
        trainer.evaluate()
    assert device.seen > 100
    assert not +device.mixed, report(device.mixed)


PLANTED = {
    "item": ("syncs", lambda x: x.sum().item()),
    "condition": ("syncs", lambda x: 1 if x.any() else 0),
    "boolean index": ("syncs", lambda x: x[x > 3]),
    "list index": ("syncs", lambda x: x[[0]]),
    "copy to the host": ("syncs", lambda x: x.cpu()),
    "copy to the device": ("syncs", lambda x: torch.ones(1).to(x.device)),
    "list to the device": ("syncs", lambda x: torch.tensor([1.0], device=x.device)),
    "host operand": ("mixed", lambda x: x + torch.arange(len(x))),
    "joined with the host's": ("mixed", lambda x: torch.cat([x.to("cpu", non_blocking=True), x])),
    "host tensor, device index": ("mixed", lambda x: torch.arange(20)[x.long()]),
    "numpy": ("mixed", lambda x: x.numpy()),
    "sound": (None, lambda x: current().mean("y", x * torch.tensor(2.0) + torch.arange(len(x), device=x.device))),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found_at_its_line(fault, tmp_path):
    kind, planted = PLANTED[fault]
    with PretendDevice(__file__).running() as device:
        stock.plain(tmp_path, also=lambda trainer, inputs: planted(inputs["x"])).train()
    for name, counts in (("syncs", device.syncs), ("mixed", device.mixed)):
        here = {place: count for place, count in (+counts).items() if place.startswith(__file__)}
        assert here == ({f"{__file__}:{planted.__code__.co_firstlineno}": 7} if name == kind else {})
