"""The sample of the weights, beside the same quantities worked out on all of them."""

import gc
import random
import weakref

import msgspec
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from transformers import TrainerCallback

from metricsbus.bus.weights import WeightSample
from metricsbus.common.notices import Notices
from metricsbus.common.weight_change import WeightChange, merge_ranks
from tests.bus.test_sharding import sharded
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import no_notices, notices

RATE = 1e-3


class Reading(TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.changes = trainer, []
        trainer.add_callback(self)

    def on_train_begin(self, *args, **kwargs):
        self.sample = WeightSample(self.trainer, Notices())

    def on_step_end(self, *args, **kwargs):
        self.changes.append(self.sample.read())


def read(out, resume=None, **options):
    options = {"learning_rate": RATE, "max_steps": 2, "lr_scheduler_type": "constant"} | options
    reading = Reading(stock.dpo(out, None, **options))
    with no_notices():
        reading.trainer.train(resume)
    return reading


def flat(model):
    return torch.cat([tensor.detach().flatten() for tensor in model.parameters()]).double()


def test_the_sample_moves_as_all_the_weights_do(tmp_path):
    reading = read(tmp_path, max_steps=3)
    first, _, last = reading.changes
    difference = (flat(reading.trainer.model) - flat(tiny.model())).abs()
    assert (last.since, last.dtype, last.nonfinite) == (0, "float32", 0)
    assert last.distance == pytest.approx(difference.mean().item(), rel=0.15)
    assert last.moved == pytest.approx((difference > 0).double().mean().item(), abs=0.05)
    assert first.update == first.distance == pytest.approx(RATE, rel=0.1)  # Adam's first step is the rate itself
    assert 0 < last.update < last.distance


def test_it_shows_updates_that_are_rounded_away(tmp_path):
    wide, narrow = (
        read(tmp_path, model=tiny.model().to(kind), learning_rate=1e-6) for kind in (torch.float32, torch.bfloat16)
    )
    assert wide.changes[-1].moved > 0.9
    assert narrow.changes[-1].moved < 0.02 and narrow.changes[-1].dtype == "bfloat16"
    assert read(tmp_path, learning_rate=0.0).changes[-1].distance == 0


def test_under_lora_only_the_adapter_is_sampled(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    last = read(tmp_path, model=model, max_steps=3).changes[-1]
    assert last.count <= 4 * 2 * 16 and last.moved == 1


def test_after_a_resume_it_starts_from_the_checkpoint(tmp_path):
    read(tmp_path, save_strategy="steps", save_steps=2)
    [change] = read(tmp_path, str(tmp_path / "checkpoint-2"), max_steps=3).changes
    assert change.since == 2 and 0 < change.distance == change.update < 1.1 * RATE


def test_broken_weights_are_counted_and_leave_the_rest_finite(tmp_path):
    reading = read(tmp_path)
    for tensor in reading.trainer.model.parameters():
        tensor.data.view(-1)[::2] = torch.nan
    change = reading.sample.read()
    assert change.nonfinite == pytest.approx(0.5, abs=0.1)
    assert msgspec.json.decode(msgspec.json.encode(change), type=WeightChange) == change


def test_it_draws_no_random_number_and_keeps_no_weight_alive(tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    trainer = read(tmp_path).trainer
    before = states()
    sample = WeightSample(trainer, Notices())
    assert sample.read().distance == 0 and states() == before
    weights = [weakref.ref(tensor) for tensor in trainer.model.parameters()]
    trainer.accelerator.free_memory()
    del trainer
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_weights_that_vanish_end_the_sample_with_one_warning(tmp_path):
    reading = read(tmp_path)
    for tensor in reading.trainer.model.parameters():
        tensor.data = torch.empty(0)
    with notices() as said:
        assert [reading.sample.read(), reading.sample.read()] == [None, None]
    assert len(said) == 1 and "not_moving" in said[0]


def test_ranks_are_weighted_by_their_samples():
    one, other = WeightChange(0, "float32", 1, 0, 4, 1, 8, 4), WeightChange(0, "float32", 3, 1, 0, 0, 0, 0)
    assert merge_ranks([one, None, other]) == WeightChange(0, "float32", 4, 0.75, 1, 0.25, 2, 1)
    assert merge_ranks([None]) is None


def on_fsdp(out):
    Accelerator(cpu=True)
    reading = read(out, model=sharded(out / "model", fsdp_size=2), per_device_train_batch_size=2)
    assert all(isinstance(tensor, DTensor) for tensor in reading.trainer.model.parameters())
    reading.trainer.evaluate()  # which leaves some modules unsharded
    with CommDebugMode() as collectives:
        last = reading.sample.read()
    return reading.changes[0], last.update, collectives.get_total_counts()


@pytest.mark.trl_latest
def test_each_rank_reads_its_own_shard_under_fsdp2(tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    for first, update_in_evaluation, collectives in run_ranks(2, on_fsdp, tmp_path):
        assert first.distance == pytest.approx(RATE, rel=0.15)
        assert (update_in_evaluation, collectives) == (0, 0)
