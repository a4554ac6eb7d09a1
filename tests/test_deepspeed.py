"""Stock trainers under real ZeRO partitioning, on two CPU ranks."""

import importlib.util
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from accelerate import DistributedType, PartialState

from tests.gpu.exactness import assert_exact, measured
from tests.gpu.support import STOCK
from tests.support import ranks

pytestmark = [pytest.mark.slow, pytest.mark.trl_latest]

#: Where `make test-slow` puts DeepSpeed. In the environment itself, every Trainer would spend seconds importing it.
OVERLAY = Path(sys.prefix, "overlays", "deepspeed")


def under_zero(out, stage):
    # DeepSpeed runs on a CPU, but Accelerate sets it up only for what it takes for an accelerator.
    del os.environ["ACCELERATE_USE_CPU"]
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would have to be compiled
    auto = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps")
    zero = {"stage": stage, "reduce_bucket_size": 10_000} | (
        {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    )
    config = dict.fromkeys(auto, "auto") | {"zero_optimization": zero, "bf16": {"enabled": True}}
    with (
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
    ):
        return {name: measured(name, out, deepspeed=config, use_cpu=False, optim="adamw_torch") for name in STOCK}


@pytest.mark.parametrize("stage", [2, 3])
def test_metrics_match_float64(stage, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(OVERLAY)
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed: run make test-slow")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Forked ranks would remember that DeepSpeed was not found.
    monkeypatch.setattr(ranks, "context", multiprocessing.get_context("spawn"))
    for results in ranks.run_ranks(2, under_zero, tmp_path, stage, timeout=500):
        for name in STOCK:
            assert results[name]["engine"] == "DeepSpeedEngine"
            assert_exact(results[name])
