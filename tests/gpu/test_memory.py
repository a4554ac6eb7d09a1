import pytest
import torch

from tests.gpu import smollm
from tests.gpu.support import STOCK, needs_gpu, on_gpu

pytestmark = needs_gpu


def peak_mib(name, out, bus):
    trainer = smollm.trainer(name, out, bus, steps=20)
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    return torch.cuda.max_memory_allocated() / 2**20


def with_and_without(name, out):
    return [peak_mib(name, out / name, bus) for bus in (None, {})]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return on_gpu(with_and_without, STOCK, tmp_path_factory.mktemp("memory"))[0]


@pytest.mark.parametrize("name", STOCK)
def test_the_bus_adds_under_2_percent_to_peak_memory(name, results):
    bare, watched = results[name]
    print(f"{name}: {watched:.0f} MiB with the bus, {bare:.0f} MiB without")
    assert watched == pytest.approx(bare, rel=0.02)
