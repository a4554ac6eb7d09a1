"""The advice on time, and what ``explain`` says of real trainers."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
import trl

from metricsbus import MetricsBus, explain
from metricsbus.analysis.explain.screen import screen
from metricsbus.analysis.explain.timing import step_time
from metricsbus.checks import check
from metricsbus.checks.screen import problem_lines
from metricsbus.common.entry import Entry
from metricsbus.reader import open_run
from metricsbus.store.write_run import write_run
from tests.analysis.planted import grpo, prose
from tests.support import oracle, stock, tiny

PARTS = ("data", "generate", "tools", "reward", "forward", "backward", "optimizer", "other")
WEIGHT = "sampling/importance_sampling_ratio/mean"


def timed(slow):
    times = {f"time/{part}": 0.1 for part in PARTS} | {"time/rewards/accuracy": 0.1, "waste/token_share": 0.1} | slow
    times["time/step"] = sum(times[f"time/{part}"] for part in PARTS)
    warm_up = Entry(step=1, split="train", time=1, metrics=times | {"time/step": 99})
    return [warm_up, *(Entry(step=step, split="train", time=step, metrics=times) for step in range(2, 6))]


@pytest.mark.parametrize(
    ("slow", "advice"),
    [
        ({"time/data": 5}, "dataloader_num_workers"),
        ({"time/generate": 5}, "vLLM, or lower max_completion_length."),
        ({"time/generate": 5, "completions/clipped_ratio": 0.1}, "generate with vLLM."),
        ({"time/reward": 5, "time/rewards/judge": 4.9}, "function judge"),
        ({"time/optimizer": 5}, "optimizer"),
        ({"time/tools": 5}, "tools"),
        ({"time/other": 5}, "callbacks"),
        ({"time/backward": 5, "time/wait": 4, "time/slowest_rank": 3}, "rank 3"),
        ({"waste/token_share": 0.7}, "70% of generated tokens"),
        ({"waste/token_share": 0.7, "completions/clipped_ratio": 0.1}, "whether some prompts"),
        ({"waste/token_share": 0.7, "completions/clipped_ratio": 0.6}, "raise max_completion_length"),
        ({"waste/token_share": 0.7, "waste/sampler_share": 0.66}, "token_truncate"),
        ({WEIGHT: 1 / 3}, "70% of generated tokens teach nothing: the sampler correction"),
        ({"time/evaluate": 4}, "eval_steps"),
    ],
)
def test_the_advice_follows_the_time(slow, advice, tmp_path):
    entries = timed(slow)
    write_run(tmp_path, {"args": {"mask_truncated_completions": True}}, entries, [])
    run = open_run(tmp_path)
    time = step_time(run.points(), run.config)
    assert time["step"] == pytest.approx(entries[-1].metrics["time/step"]) == sum(time["parts"].values())
    assert advice in time["advice"]


@pytest.mark.parametrize(
    ("chance", "size", "advice"),
    [
        (lambda prompt: (0, 0, 1, 0.5)[prompt % 4], 8, "drop the prompts"),
        (lambda prompt: 0.5, 2, "raise num_generations"),
        (lambda prompt: 0.9, 4, "Loading data"),
    ],
    ids=["the same prompts", "groups of two", "by chance"],
)
def test_dropping_prompts_is_advised_only_if_the_same_ones_keep_teaching_nothing(chance, size, advice, tmp_path):
    def draw(rng, prompt, progress):
        return prose(rng), {"accuracy": rng.random() < chance(prompt)}

    entries, args = timed({"waste/token_share": 0.7}), {"num_generations": size}
    result = explain(grpo(tmp_path, draw, 200, size, prompts=50, entries=entries, args=args))
    assert advice in result["time"]["advice"] and advice in " ".join(screen(result).split())


@pytest.mark.parametrize("slow", [{"time/generate": 5}, {"waste/token_share": 0.9}])
def test_a_problem_comes_first_and_holds_back_the_advice(slow, tmp_path):
    def draw(rng, prompt, progress):
        cut = rng.random() < 0.7
        return prose(rng), {"accuracy": not cut and rng.random() < 0.5}, {"finish_reason": "length" if cut else "stop"}

    result = explain(grpo(tmp_path, draw, entries=timed(slow | {"completions/clipped_ratio": 0.7})))
    verdict, lines = check(tmp_path), screen(result).splitlines()
    assert result["check"] == verdict and verdict["problems"][0]["name"] == "truncation"
    assert lines[1 : 1 + len(problem_lines(verdict))] == problem_lines(verdict)
    assert result["time"]["advice"].startswith("Fix truncation first")
    assert not any(advice in " ".join(lines) for advice in ("lower max_completion_length", "drop the prompts"))


@pytest.mark.trl_latest
@pytest.mark.parametrize("mode", ["sequence_mask", "token_truncate"])
def test_weight_that_the_sampler_correction_takes_is_waste(mode, tmp_path):
    seen = []

    def rollout(prompts, trainer):
        output = stock.scripted_rollout(prompts, trainer)
        seen.extend(zip(prompts, output["completion_ids"], strict=True))
        return output | {"logprobs": [[-2.2] * len(ids) for ids in output["completion_ids"]]}

    def reward(number, **_):
        return [float(n % 2 and index % 2) for index, n in enumerate(number)]

    options = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.1, "logging_steps": 100}
    data = tiny.prompts(8)
    trainer = stock.grpo(tmp_path, rewards=reward, data=data, extra={"rollout_func": rollout}, **options)
    # The rollout stands in for the server; everything after it is TRL's own vLLM path.
    sampler = SimpleNamespace(sync_weights=lambda: None)
    trainer.use_vllm, trainer._last_loaded_step, trainer.vllm_generation = True, 0, sampler
    trainer.train()
    policy, weights, numbers = oracle.double(tiny.model()), [], dict(zip(data["prompt"], data["number"], strict=True))
    for prompt, ids in seen:
        tokens = oracle.token_values(policy, stock.encoded(tiny.tokenizer(), prompt), ids)
        ratios = [math.exp(token["logp"] + 2.2) for token in tokens]
        whole = math.prod(ratios) if math.prod(ratios) <= 1.1 else 0
        weights += [whole if mode == "sequence_mask" else min(ratio, 1.1) for ratio in ratios]
    kept = sum(weights) / len(weights)
    teaching = sum(len(ids) for prompt, ids in seen if numbers[prompt] % 2) / len(weights)
    [log] = [log for log in trainer.state.log_history if "waste/token_share" in log]
    assert kept < 0.9 and log["waste/sampler_share"] == pytest.approx(1 - kept, abs=1e-4)
    result = explain(tmp_path)
    assert result["time"]["waste"] == log["waste/token_share"] == pytest.approx(1 - teaching * kept, abs=1e-4)
    assert "that the sampler correction takes" in " ".join(screen(result).split())


@pytest.mark.parametrize(("method", "key"), [("RLOO", "reward"), ("OnlineDPO", "objective/scores")])
def test_the_reward_of_other_online_trainers_and_its_trend(method, key, tmp_path):
    home = pytest.importorskip("trl.experimental.online_dpo") if method == "OnlineDPO" else trl
    rng, calls = random.Random(0), []

    def rising(completions, **_):
        calls.append(None)
        return [len(calls) + rng.random() / 10 for _ in completions]

    sizes = {"max_new_tokens": 4} if method == "OnlineDPO" else {"max_completion_length": 4, "beta": 0.0}
    options = {"max_steps": 6, "logging_steps": 1, "per_device_train_batch_size": 2, **sizes}
    getattr(home, f"{method}Trainer")(
        tiny.model(),
        reward_funcs=rising,
        args=tiny.arguments(getattr(home, f"{method}Config"), tmp_path, **options),
        train_dataset=tiny.prompts(12),
        processing_class=tiny.tokenizer(),
        callbacks=[MetricsBus()],
    ).train()
    first = explain(tmp_path)["numbers"][0]
    assert (first["key"], first["trend"]) == (key, "rising")
    assert (first["early"], first["late"]) == pytest.approx((1.05, 6.05), abs=0.05)


def test_the_loss_of_weights_that_turned_nan_is_not_falling(tmp_path):
    options = {"max_steps": 8, "logging_steps": 1, "per_device_train_batch_size": 2, "optim": "adamw_torch"}
    trainer = trl.DPOTrainer(
        tiny.model().to(torch.float16),
        ref_model=tiny.model().to(torch.float16),
        args=tiny.arguments(trl.DPOConfig, tmp_path, **options),
        train_dataset=tiny.pairs(16),
        processing_class=tiny.tokenizer(),
        callbacks=[MetricsBus()],
    )
    trainer.train()
    assert [log["loss"] for log in trainer.state.log_history if "loss" in log][-1] == 0
    result = explain(tmp_path)
    assert {(one["last_step"], one["trend"]) for one in result["numbers"]} == {(1, None)}
    assert "no value after step 1" in screen(result)
