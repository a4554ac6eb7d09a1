"""Where a step's time is put. The clock is a fake that moves only when a test says so."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import TrainerCallback

from metricsbus import MetricsBus
from metricsbus.recording import clock
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, windows

PARTS = ("data", "generate", "reward", "forward", "backward", "optimizer", "other")


class Time:
    def __init__(self):
        self.now = 0.0

    def patched(self):
        return mock.patch.object(clock, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def spend(self, seconds):
        self.now += seconds

    def slow(self, function, seconds):
        def slowed(*args, **kwargs):
            self.spend(seconds)
            return function(*args, **kwargs)

        return slowed


@pytest.fixture
def time():
    with (fake := Time()).patched():
        yield fake


def slowed(trainer, time, forward, backward, optimizer, other):
    """Seconds for each pass of the policy that has a gradient, for each optimizer step, and for a callback."""

    class Slow(TrainerCallback):
        def on_train_begin(self, *args, optimizer, **kwargs):
            optimizer.optimizer.register_step_pre_hook(lambda *_: time.spend(seconds))

        def on_step_end(self, *args, **kwargs):
            time.spend(other)

    seconds = optimizer
    trainer.model.register_forward_hook(lambda *_: time.spend(forward * torch.is_grad_enabled()))
    next(trainer.model.parameters()).register_hook(lambda _: time.spend(backward))
    trainer.add_callback(Slow())
    return trainer


def assert_parts(log, expected):
    assert_has(log, dict.fromkeys(PARTS, 0) | expected, "time/")
    assert sum(log[f"time/{part}"] for part in PARTS) == pytest.approx(log["time/step"])


def test_any_trainer_gets_the_parts_of_a_step_with_evaluation_and_saving_apart(time, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "logging_steps": 2}
    data = stock.numbers(range(16))
    trainer = stock.plain(tmp_path, data=data, gradient_accumulation_steps=2, **options)
    trainer.save_model = time.slow(trainer.save_model, 500)
    trainer.compute_metrics = time.slow(lambda _: {}, 9000)
    trainer.get_batch_samples = time.slow(trainer.get_batch_samples, 1)
    slowed(trainer, time, forward=10, backward=30, optimizer=4, other=0.5).train()
    parts = {"data": 1, "forward": 20, "backward": 60, "optimizer": 4, "other": 0.5, "step": 85.5}
    assert_parts(windows(trainer)[1], parts | {"evaluate": 9000, "save": 500})


def grpo_rewards(time):
    def judge(prompts, **_):
        time.spend(7)
        return [float(n % 2) for n in range(len(prompts))]

    async def remote(prompts, **_):
        await asyncio.sleep(0)
        time.spend(2)
        return [0.0] * len(prompts)

    return [judge, remote]


GRPO_PARTS = {"generate": 100, "reward": 9, "rewards/judge": 7, "rewards/remote": 2, "forward": 10, "backward": 30}


def test_stock_grpo_has_generation_and_each_reward_function(time, tmp_path):
    rollout = {"rollout_func": time.slow(stock.scripted_rollout, 100)}
    trainer = stock.grpo(tmp_path, rewards=grpo_rewards(time), extra=rollout, max_steps=2)
    slowed(trainer, time, forward=10, backward=30, optimizer=4, other=0).train()
    [log] = windows(trainer)
    assert_parts(log, GRPO_PARTS | {"optimizer": 4, "step": 153})
    tokens = log["num_tokens"]
    assert log["throughput/tokens_per_second"] == pytest.approx(tokens / (2 * 149))


@pytest.mark.trl_latest
def test_the_bundled_grpo_has_the_same_keys(time, tmp_path):
    from tests.trainers.support import build

    options = {"max_steps": 2, "gradient_accumulation_steps": 1, "logging_steps": 2}
    trainer = build("GRPO", tmp_path, options, reward_funcs=grpo_rewards(time), callbacks=[MetricsBus()])
    trainer.model.generate = time.slow(trainer.model.generate, 100)
    slowed(trainer, time, forward=10, backward=30, optimizer=4, other=0).train()
    assert_parts(windows(trainer)[0], GRPO_PARTS | {"optimizer": 4, "step": 153})


def with_a_slow_rank(out):
    time = Time()
    trainer = stock.dpo(out, data=tiny.pairs(16), per_device_train_batch_size=2)
    is_slow = trainer.args.process_index == 1
    # The other rank spends the difference waiting for gradients.
    with time.patched():
        slowed(trainer, time, forward=25 if is_slow else 10, backward=30 if is_slow else 45, optimizer=0, other=0)
        trainer.train()
    return windows(trainer)[0]


def test_the_slowest_rank_is_named_with_the_time_that_the_others_wait(tmp_path):
    for log in run_ranks(2, with_a_slow_rank, tmp_path):
        assert_parts(log, {"step": 55, "forward": 25, "backward": 30, "slowest_rank": 1, "wait": 15})


def test_the_group_can_be_turned_off(tmp_path):
    trainer = stock.grpo(tmp_path, {"diagnostics": {"time": False}}, max_steps=1)
    trainer.train()
    [log] = windows(trainer)
    assert not [key for key in log if key.startswith(("time/", "waste/"))] and "throughput/tokens_per_second" in log


@pytest.mark.parametrize("masks", [False, True])
def test_tokens_are_wasted_in_a_group_without_advantage_or_when_masked(masks, tmp_path):
    seen = []

    def reward(number, completion_ids, **_):
        paid = [float(n % 2 and place % 2) for place, n in enumerate(number)]
        seen.extend(zip(number, completion_ids, strict=True))
        return paid

    trainer = stock.grpo(tmp_path, rewards=reward, data=tiny.prompts(24), mask_truncated_completions=masks)
    trainer.args.logging_steps = 100
    trainer.train()
    wasted = sum(len(ids) for n, ids in seen if n % 2 == 0 or (masks and ids[-1] != tiny.EOS))
    assert any(n % 2 and ids[-1] != tiny.EOS for n, ids in seen)
    assert windows(trainer)[0]["waste/token_share"] == pytest.approx(wasted / sum(len(ids) for _, ids in seen))
