import pytest

from tests.gpu.exactness import assert_exact, measured
from tests.gpu.support import TRAINERS, needs_gpu, on_gpu

pytestmark = needs_gpu


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return on_gpu(measured, TRAINERS, tmp_path_factory.mktemp("exact"))[0]


@pytest.mark.parametrize("name", TRAINERS)
def test_metrics_in_bf16_match_float64(name, results):
    assert results[name]["device"] == "cuda"
    assert_exact(results[name])
