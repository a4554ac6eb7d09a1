"""TRL's AsyncGRPOTrainer. Its worker, its weight transfer and its attention kernel, which need a GPU, are stand-ins."""

import itertools
import math
import queue
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import trl

from metricsbus import MetricsBus, load_run
from metricsbus.text.content import prompt_id
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import lines, no_notices, notices, weights, windows

pytestmark = pytest.mark.trl_latest

DATA = tiny.prompts(200, chat=True)
#: A second token that ends a turn, as many chat models have.
END_OF_TURN = 12
#: What happens to some of the groups on their way to the loss.
STALE, OVERSIZE, FLAT, FORKED, UNREWARDED = 1, 2, 3, 4, 5


def rollout(group, place):
    """Its text, the tokens of each of its sequences, and its reward."""
    ids = [7] * 99 if group == OVERSIZE else stock.scripted([group], place)
    ids = [*ids[:-1], END_OF_TURN] if ids[-1] == tiny.EOS and place else ids
    turns = [*[[5] * 20] * 7, ids] if group == FORKED else [ids]
    return f"answer {group}.{place}", turns, math.nan if (group, place) == (UNREWARDED, 0) else float(place)


class Worker:
    """Queues two rollouts of each prompt, as the real one does from its own process."""

    def __init__(self, *args, **kwargs):
        self.rollout_buffer, self.metrics_queue = queue.Queue(), queue.Queue()
        self.token_allowance, self._loop_kwargs = SimpleNamespace(value=0), {}
        self.check_health = self.update_model_version = self.stop = lambda *_: None

    def start(self):
        for group, row in enumerate(DATA):
            for sample in [group] if group == FLAT else self._samples(group, row["prompt"]):
                self.rollout_buffer.put(sample)
            self.metrics_queue.put({"reward": (group / 7, 2.0), "rollout/retry_count": 1.0})

    def _samples(self, group, prompt):
        for place in range(2):
            text, turns, reward = rollout(group, place)
            for turn, ids in enumerate(turns):
                context = stock.encoded(tiny.tokenizer(), prompt) + [6] * turn
                size = len(context) + len(ids)
                yield trl.trainer.async_grpo_trainer.RolloutSample(
                    prompt=prompt,
                    completion=[{"role": "assistant", "content": text}],
                    input_ids=np.array(context + ids),
                    completion_mask=np.array([0] * len(context) + [1] * len(ids)),
                    old_log_probs=np.full(size, -2.5, np.float32),
                    sampling_mask=np.zeros(0, np.int64),
                    sampling_mask_counts=np.zeros(size, np.int64),
                    sampler_ids=np.zeros((size, 0), np.int64),
                    sampler_log_probs=np.zeros((size, 0), np.float32),
                    advantage=place - 0.5,
                    model_version=-99 if group == STALE else 0,
                    group_id=group,
                    metrics={"reward_trained": reward},
                )


def attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    for queries, keys in zip(*map(itertools.pairwise, (cu_seqlens_q.tolist(), cu_seqlens_k.tolist())), strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in ((query, queries), (key, keys), (value, keys)))
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        parts.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=softmax_scale))
    return torch.cat(parts, 1).transpose(0, 1)


@contextmanager
def built(out, bus, **options):
    defaults = {"max_steps": 12, "logging_steps": 5, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    args = tiny.arguments(trl.AsyncGRPOConfig, out, **defaults | options, token_budget=48, max_staleness=50)
    model = tiny.model()
    model.generation_config.eos_token_id = [tiny.EOS, END_OF_TURN]
    stand_ins = {"AsyncRolloutWorker": Worker, "WeightTransferClient": mock.Mock(), "AsyncVLLMClient": mock.Mock()}
    stand_ins["get_peak_flops_per_device"] = lambda *_: None
    stand_ins["_flash_attn"] = lambda: SimpleNamespace(flash_attn_varlen_func=attention)
    with mock.patch.multiple("trl.trainer.async_grpo_trainer", **stand_ins):
        callbacks = [] if bus is None else [MetricsBus(**bus)]
        yield trl.AsyncGRPOTrainer(model, stock.by_number, args, DATA, tiny.tokenizer(), callbacks)


def with_and_without(out):
    """For each run: its logs, its weights, and the groups in each step."""
    results = []
    for bus in ({"max_samples": 200}, None):
        with built(out, bus) as trainer, no_notices():
            steps, real = {}, trainer.compute_loss

            def compute_loss(model, inputs, steps=steps, real=real, trainer=trainer, **kwargs):
                for group in inputs["global_group_ids"][0].tolist():
                    steps.setdefault(group, set()).add(trainer.state.global_step + 1)
                return real(model, inputs, **kwargs)

            trainer.compute_loss = compute_loss
            trainer.train()
        results.append((trainer.state.log_history, weights(trainer.model), steps))
    return results


@pytest.fixture(scope="module", params=[1, 2], ids="{} ranks".format)
def run(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("async")
    return out, *run_ranks(request.param, with_and_without, out)[0]


def test_its_own_values_and_weights_are_unchanged(run):
    out, (watched, our_weights, _), (bare, their_weights, _) = run
    assert our_weights == their_weights != weights(tiny.model())
    # The bus logs the last two steps, which the trainer alone puts into its summary.
    assert [log["step"] for log in watched] == [5, 10, 12, 12]
    for ours, theirs in zip(watched[:3], bare, strict=True):
        untimed = {key: x for key, x in theirs.items() if not key.startswith(("perf/", "train_", "total_flos"))}
        assert len(untimed) > 25 and {key: ours[key] for key in untimed} == untimed
        assert {key for key in theirs if key.startswith("perf/")} <= ours.keys()
    first = lines(out)[0]
    counts = {"sample/dropped_stale_count": 2, "batch/dropped_oversize_count": 2, "rollout/retry_count": len(DATA)}
    assert {key: first["metrics"][key] for key in counts} == counts
    assert {first["exactness"][key] for key in (*counts, "reward", "entropy", "num_tokens")} == {"trainer"}
    assert first["metrics"]["time/weight_sync"] > 0


@pytest.mark.parametrize("table", ["samples", "examples"])
def test_each_rollout_that_was_trained_on_has_one_row(table, run):
    out, (_, _, steps), _ = run
    rows = load_run(out, table).sort_values(["group", "advantage"]).to_dict("records")
    assert {FORKED, UNREWARDED} <= steps.keys() and steps.keys().isdisjoint((STALE, OVERSIZE, FLAT))
    wanted = [(group, place) for group in sorted(steps) for place in range(2)]
    assert len(wanted) - len(rows) in (0, 1)  # training may stop within a group
    for row, (group, place) in zip(rows, wanted, strict=False):
        text, turns, reward = rollout(group, place)
        prompt = DATA[group]["prompt"]
        assert (row["group"], row["advantage"], row["length"]) == (group, place - 0.5, sum(map(len, turns)))
        assert text in row["completion"] and prompt[0]["content"] in row["prompt"]
        assert row["reward"] == pytest.approx(reward, nan_ok=True)
        assert row["finish_reason"] == ("stop" if turns[-1][-1] in (tiny.EOS, END_OF_TURN) else "length")
        if table == "examples":
            assert row["step"] in steps[group] and row["prompt_id"] == prompt_id(prompt)
            assert row["correct"] == (None if math.isnan(reward) else reward > 0)
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}


def test_a_dataset_column_cannot_follow_a_rollout_through_the_queue_and_says_so(tmp_path):
    with built(tmp_path, {"slice_by": "source", "columns": ["source"]}, max_steps=2) as trainer, notices() as heard:
        trainer.train()
    assert len(heard) == 1 and "'source'" in heard[0]
    assert len(windows(trainer)) == 1 and len(load_run(tmp_path, "examples")) > 0
