"""The sample of the weights under real ZeRO partitioning, on two CPU ranks."""

import pytest
from transformers import Trainer, TrainingArguments

from metricsbus import MetricsBus
from metricsbus.reader import open_run
from tests.support import ranks, tiny
from tests.test_deepspeed import AUTO, _with_deepspeed, deepspeed_on_a_cpu  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.trl_latest]

#: Far too small to change a bf16 weight.
RATE = 1e-6


def in_bf16(out):
    data = [{key: [first, 3, 4, 5] for key in ("input_ids", "labels")} for first in range(2, 10)]
    options = {"per_device_train_batch_size": 2, "max_steps": 2, "logging_steps": 1, "learning_rate": RATE}
    with deepspeed_on_a_cpu():
        for stage, more in ((3, {"stage3_param_persistence_threshold": 0}), (2, {})):
            zero = {"stage": stage, "reduce_bucket_size": 10_000} | more
            engine = {"deepspeed": AUTO | {"zero_optimization": zero, "bf16": {"enabled": True}}, "use_cpu": False}
            args = tiny.arguments(
                TrainingArguments, out / str(stage), bf16=True, optim="adamw_torch", **engine, **options
            )
            Trainer(tiny.model(), args, train_dataset=data, callbacks=[MetricsBus()]).train()


def test_the_float32_copies_are_read(tmp_path):
    ranks.run_ranks(2, in_bf16, tmp_path, timeout=500)
    for stage in "23":
        first = open_run(tmp_path / stage).weights[1]
        assert first.dtype == "float32" and first.moved > 0.9
        assert first.distance == pytest.approx(RATE, rel=0.1)  # Adam's first step is the rate itself
