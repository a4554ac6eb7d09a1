import pytest
import torch

from tests.gpu.exactness import assert_exact, measured
from tests.gpu.support import TRAINERS, needs_gpu, on_gpu

pytestmark = needs_gpu


@pytest.fixture(scope="module", params=[("nccl", 1), ("nccl", 2), ("gloo", 2)], ids="{0[0]}-{0[1]}".format)
def group(request, tmp_path_factory):
    backend, count = request.param
    if backend == "nccl" and torch.cuda.device_count() < count:
        pytest.skip(f"NCCL on {count} ranks needs {count} GPUs")
    return backend, on_gpu(measured, TRAINERS, tmp_path_factory.mktemp(backend), count=count, backend=backend)


@pytest.mark.parametrize("name", TRAINERS)
def test_every_rank_of_a_process_group_logs_the_exact_values(name, group):
    backend, by_rank = group
    for results in by_rank:
        assert (results[name]["device"], results[name]["backend"]) == ("cuda", backend)
        assert_exact(results[name])
