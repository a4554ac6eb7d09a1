import pytest
import torch

from tests.core.support import assert_close
from tests.gpu.support import needs_gpu, on_gpu
from tests.support import fsdp

sharded = pytest.importorskip("tests.trainers.sharded")

pytestmark = [*needs_gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="FSDP2 over NCCL needs 2 GPUs")]

WAYS = (fsdp.OPTIONS, fsdp.LOADED)
RESUMED = [(case, f"{kind}_STATE_DICT") for case in ("dpo", "grpo, lora") for kind in ("SHARDED", "FULL")]


def run(job, folder):
    case, way = job
    if job in RESUMED:
        return sharded.resumed(case, folder, state_dict_type=way)
    return sharded.run(case, way, folder)


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    sharded.save_models(folder := tmp_path_factory.mktemp("fsdp"))
    jobs = [(case, way) for case in sharded.CASES for way in (fsdp.DDP, *WAYS)]
    return on_gpu(run, jobs + RESUMED, folder, count=2, backend="nccl")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", sharded.CASES)
def test_losses_gradients_and_rollouts_are_those_of_ddp(case, way, by_rank):
    for results in by_rank:
        sharded.assert_same_run(results[case, way], results[case, fsdp.DDP], 1e-4)


@pytest.mark.parametrize("job", RESUMED, ids=" ".join)
def test_a_resumed_run_ends_as_the_whole_one(job, by_rank):
    start, whole, resumed = by_rank[0][job]
    assert (whole - start).abs().max() > 0.01
    assert_close(resumed, whole, 1e-4)
