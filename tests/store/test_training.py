"""Real trainers on two ranks leave one row for each real example, and the rows add up to the logs."""

from collections import Counter
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest import mock

import pytest
from accelerate import Accelerator

from metricsbus import MetricsBus
from metricsbus.text.content import prompt_id
from tests.store import trainers
from tests.store.trainers import (
    BUNDLED,
    EVAL_ROWS,
    STOCK,
    TOKENIZER,
    TRAIN_ROWS,
    Witness,
    examples,
    method_of,
    token_values,
)
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import no_notices

NAMES = (*STOCK, *BUNDLED)
GROUPED = ("grpo", "rloo", "bundled grpo")
#: Each rollout has 8 completions, and feeds two steps, twice over.
REUSING = {"steps_per_generation": 2, "num_iterations": 2}
RUNS = {name: (name, {}) for name in NAMES} | {f"{name} reusing": (name, REUSING) for name in GROUPED}
RUNS |= {
    "dpo accumulating": ("dpo", {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}),
    "grpo accumulating": ("grpo", {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}),
    "bundled dpo packed": ("bundled dpo", {"padding_free": True}),
    "bundled grpo packed": ("bundled grpo", {"padding_free": True}),
}
#: These share one launch, and the rest share a slow one.
QUICK = ("dpo", "kto", "reward", "sft", "grpo", "rloo", "bundled dpo", "bundled grpo", "grpo reusing")

pytestmark = pytest.mark.trl_latest


class Trained(NamedTuple):
    run: str
    name: str
    out: Path
    #: What its reward function saw, on both ranks.
    seen: list
    #: The trainer's datasets, by split.
    data: dict


def train_all(out, runs):
    seen = {}
    for run in runs:
        (name, config), witness = RUNS[run], Witness()
        evaluating = {} if name == "online_dpo" else {"eval_strategy": "epoch"}
        trainer = trainers.build(name, out / run, {"keep": "text"}, witness, **evaluating | config)
        with no_notices():
            trainer.train()
        seen[run] = witness.seen, {"train": list(trainer.train_dataset), "eval": list(trainer.eval_dataset)}
    return seen


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @cache
    def both_ranks(is_quick):
        out = tmp_path_factory.mktemp("trained")
        return out, *run_ranks(2, train_all, out, [run for run in RUNS if (run in QUICK) == is_quick])

    return both_ranks


@pytest.fixture
def trained(launch, request):
    run = request.param
    out, first, second = launch(run in QUICK)
    return Trained(run, RUNS[run][0], out / run, first[run][0] + second[run][0], first[run][1])


def for_runs(wanted):
    runs = [run for run, (name, _) in RUNS.items() if wanted(run, name)]
    marked = [pytest.param(run, marks=() if run in QUICK else pytest.mark.slow) for run in runs]
    return pytest.mark.parametrize("trained", marked, indirect=True)


@for_runs(lambda run, name: "reusing" not in run)
def test_grouping_the_rows_gives_the_logged_means(trained):
    trainers.assert_rows_give_the_logs(method_of(trained.name), trained.out)


@for_runs(lambda run, name: True)
def test_each_real_example_has_one_row_that_names_its_prompt(trained):
    run, name, out, _, data = trained
    rows, copies = examples(out), 2 if name in GROUPED else 1
    for row in rows.itertuples():
        given = data[row.split][row.dataset_row]
        assert (row.prompt, row.prompt_id) == (given["prompt"], prompt_id(given["prompt"]))
        for column in given.keys() & {"chosen", "rejected", "completion"}:
            assert getattr(row, column) == given[column].removesuffix("<eos>")
    evaluations = [Counter(own.dataset_row) for _, own in rows.groupby("evaluation")]
    assert evaluations == [dict.fromkeys(range(EVAL_ROWS), copies)] * (0 if name == "online_dpo" else 2)
    train = rows[rows.split == "train"]
    epochs = [Counter(own.dataset_row) for _, own in train.groupby(train.step > train.step.max() / 2)]
    # GRPO's sampler drops the prompts that do not fill a rollout.
    prompts = TRAIN_ROWS if name not in GROUPED else 4 if "reusing" in run else 6
    assert [list(epoch.values()) for epoch in epochs] == [[copies] * prompts] * 2


@for_runs(lambda run, name: name in GROUPED)
def test_a_rollout_has_its_own_text_kl_and_entropy_and_the_step_that_first_used_it(trained):
    run, seen, rows = trained.run, trained.seen, examples(trained.out)
    paid = {reward: (prompt, ids) for prompt, ids, reward, _ in seen}
    for row in rows.itertuples():
        prompt, ids = paid[row.reward]
        text = TOKENIZER.decode(ids, skip_special_tokens=True)
        assert (row.prompt, row.completion, row.length) == (prompt, text, len(ids))
        entropy = fmean(token["entropy"] for token in token_values(prompt, ids)[0])
        assert (row.kl, row.entropy) == pytest.approx((trainers.kl_of(run, prompt, ids), entropy), abs=1e-4)
    train, made = rows[rows.split == "train"], Counter((reward, step) for *_, reward, step in seen)
    steps = [1, 2, 5, 6] if "reusing" in run else range(1, 7)
    assert Counter(train.step) == dict.fromkeys(steps, 4)
    made_at = (train.step - 1) // 4 * 4 + 1 if "reusing" in run else train.step
    assert Counter(zip(train.reward, made_at, strict=True)) <= made
    assert set(train.groupby("group").size()) == {2} and set(train.groupby("group").prompt_id.nunique()) == {1}


def assert_fixed_examples_have_their_own_values(out, has_reference=True):
    rows = examples(out, splits="eval").drop_duplicates("dataset_row").to_dict("records")
    assert len(rows) == EVAL_ROWS
    for row in rows:
        texts = [row[side] for side in ("chosen", "rejected", "completion") if side in row]
        scored = [token_values(row["prompt"], TOKENIZER(f"{text}<eos>")["input_ids"]) for text in texts]
        tokens = [pair for ours, theirs in scored for pair in zip(ours, theirs, strict=True)]
        assert row["entropy"] == pytest.approx(fmean(ours["entropy"] for ours, _ in tokens), abs=1e-4)
        if has_reference:
            assert row["kl"] == pytest.approx(fmean(a["logp"] - b["logp"] for a, b in tokens), abs=1e-4)


@for_runs(lambda run, name: method_of(name) in ("dpo", "kto", "sft"))
def test_a_fixed_example_has_its_own_kl_and_entropy(trained):
    assert_fixed_examples_have_their_own_values(trained.out, has_reference=trained.name != "sft")


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_so_it_has_with_a_precomputed_reference(name, tmp_path):
    trainers.build(name, tmp_path, {}, precompute_ref_log_probs=True).evaluate()
    assert_fixed_examples_have_their_own_values(tmp_path)


def tensor_parallel(out):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
    from transformers.distributed import DistributedConfig

    from metricsbus import current

    class Sampling(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            current().samples(first=inputs["input_ids"][:, 0])
            return super().compute_loss(model, inputs, *args, **kwargs)

    # Accelerate allows tensor parallelism only on accelerators, though gloo can run it.
    with mock.patch.object(Accelerator, "multi_device", True), no_notices():
        args = tiny.arguments(TrainingArguments, out, num_train_epochs=1, per_device_train_batch_size=2)
        data = [{"input_ids": [first, 3], "labels": [first, 3]} for first in range(2, 7)]
        model = AutoModelForCausalLM.from_pretrained(out / "model", distributed_config=DistributedConfig(tp_size=2))
        trainer = Sampling(model, args, train_dataset=data, eval_dataset=data, callbacks=[MetricsBus()])
        trainer.train()
        trainer.evaluate()


@pytest.mark.slow
def test_a_tensor_parallel_peer_adds_no_copy_and_is_not_missed(tmp_path):
    tiny.model(vocab_size=14).save_pretrained(tmp_path / "model")
    run_ranks(2, tensor_parallel, tmp_path)
    rows = examples(tmp_path, columns=["split", "dataset_row", "first"])
    assert sorted(map(tuple, rows.values)) == [(split, n, n + 2) for split in ("eval", "train") for n in range(5)]


def test_a_stream_has_rows_without_row_numbers(tmp_path):
    data = tiny.pairs(5)
    stock.dpo(tmp_path, data=data.to_iterable_dataset(), per_device_train_batch_size=2, max_steps=3).train()
    rows = examples(tmp_path)
    assert rows.dataset_row.isna().all() and list(rows.step) == [1, 1, 2, 2, 3]
    assert list(rows.prompt_id) == list(map(prompt_id, data["prompt"])) and list(rows.chosen) == data["chosen"]
