"""Stock trainers under real ZeRO partitioning, on two CPU ranks."""

import importlib.util
import multiprocessing
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import DistributedType, PartialState
from transformers import Trainer, TrainingArguments

from metricsbus import MetricsMixin, load_run
from tests.gpu.exactness import assert_exact, measured
from tests.gpu.support import STOCK
from tests.support import ranks, tiny
from tests.support.runs import windows

pytestmark = [pytest.mark.slow, pytest.mark.trl_latest]

#: Where `make test-slow` puts DeepSpeed. In the environment itself, every Trainer would spend seconds importing it.
OVERLAY = Path(sys.prefix, "overlays", "deepspeed")
AUTO = dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps"), "auto")


@contextmanager
def deepspeed_on_a_cpu():
    # DeepSpeed runs on a CPU, but Accelerate sets it up only for what it takes for an accelerator.
    del os.environ["ACCELERATE_USE_CPU"]
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would have to be compiled
    with (
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
    ):
        yield


def under_zero(out, stage):
    zero = {"stage": stage, "reduce_bucket_size": 10_000} | (
        {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    )
    config = AUTO | {"zero_optimization": zero, "bf16": {"enabled": True}}
    with deepspeed_on_a_cpu():
        return {name: measured(name, out, deepspeed=config, use_cpu=False, optim="adamw_torch") for name in STOCK}


class Counting(MetricsMixin, Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.seen += inputs["input_ids"][:, 0].tolist()
        self.metrics.sum("rows", torch.ones(len(inputs["input_ids"])))
        self.metrics.samples(first=inputs["input_ids"][:, 0])
        return super().compute_loss(model, inputs, *args, **kwargs)


def under_autotp(out):
    config = AUTO | {"zero_optimization": {"stage": 0}, "tensor_parallel": {"autotp_size": 2}}
    data = [{key: [first, 3, 4, 5] for key in ("input_ids", "labels")} for first in range(2, 10)]
    with deepspeed_on_a_cpu():
        options = {"per_device_train_batch_size": 2, "max_steps": 4, "optim": "adamw_torch"}
        args = tiny.arguments(TrainingArguments, out, deepspeed=config, use_cpu=False, **options)
        trainer = Counting(tiny.model(vocab_size=14), args, train_dataset=data)
        trainer.seen = []
        trainer.train()
    return trainer.seen, windows(trainer)[0]["rows"]


@pytest.fixture(autouse=True)
def _with_deepspeed(monkeypatch):
    monkeypatch.syspath_prepend(OVERLAY)
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed: run make test-slow")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Forked ranks would remember that DeepSpeed was not found.
    monkeypatch.setattr(ranks, "context", multiprocessing.get_context("spawn"))


def test_autotp_peers_count_once(tmp_path):
    first, second = ranks.run_ranks(2, under_autotp, tmp_path, timeout=500)
    assert first == second and sorted(first[0]) == list(range(2, 10))
    assert first[1] == 8 and sorted(load_run(tmp_path, "examples")["first"]) == list(range(2, 10))


@pytest.mark.parametrize("stage", [2, 3])
def test_metrics_match_float64(stage, tmp_path):
    for results in ranks.run_ranks(2, under_zero, tmp_path, stage, timeout=500):
        for name in STOCK:
            assert results[name]["engine"] == "DeepSpeedEngine"
            assert_exact(results[name])
