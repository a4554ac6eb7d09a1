import pytest
import torch

from metricsbus import SequenceLayout
from tests.gpu.support import needs_gpu

pytestmark = needs_gpu


@pytest.mark.parametrize("trailing", [(), (3,)])
def test_packed_sums_are_the_same_every_time_and_need_no_sync(trailing):
    lengths = [30_000, 1, 7, 50_000]
    layout = SequenceLayout.from_batch({"position_ids": torch.cat([torch.arange(n) for n in lengths]).cuda()})
    values = torch.randn(1, sum(lengths), *trailing, generator=torch.Generator().manual_seed(0))
    on_gpu = values.cuda().requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums = [layout.sum(on_gpu) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(again, sums[0]) for again in sums)
    expected = torch.stack([part.sum(0) for part in values[0].double().split(lengths)])
    torch.testing.assert_close(sums[0].cpu().double(), expected, rtol=1e-4, atol=1e-2)
    sums[0][2].sum().backward()
    assert on_gpu.grad.sum() == on_gpu.grad[0, 30_001:30_008].sum() == on_gpu.grad[0, :7].numel()
