"""Whole runs: learning, evaluation, adapters, resuming, workers."""

import json
import random
import warnings

import pytest
import torch
from datasets import Dataset
from transformers import LlamaForSequenceClassification

from metricsbus import MetricsBus, current
from metricsbus.common.notices import MetricsBusWarning
from tests.core.support import assert_close
from tests.support import tiny
from tests.support.ranks import run_ranks
from tests.trainers.support import KINDS, build, data, logged, share_of_a, weights

SCORE = {"DPO": "rewards/accuracies", "GRPO": "reward", "OnlineDPO": "objective/scores"}


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metricsbus" / "samples.jsonl").read_text().splitlines()]


def task(kind, count, seed):
    if kind != "DPO":
        return tiny.prompts(count, seed)
    return tiny.pairs(count, seed).map(
        lambda row: {"chosen": "a" * len(row["chosen"]), "rejected": row["rejected"] + "b"}
    )


def learn(folder):
    results = {}
    for kind in KINDS:
        options = {"max_steps": 25, "learning_rate": 0.02, "padding_free": True, "per_device_train_batch_size": 8}
        sets = {"train_dataset": task(kind, 40, 0), "eval_dataset": task(kind, 13, 1)}
        trainer = build(kind, folder / kind, options, callbacks=[MetricsBus()], **sets)
        with warnings.catch_warnings(action="error", category=MetricsBusWarning):
            before = trainer.evaluate()
        trainer.train()
        results[kind] = (before, trainer.evaluate(), weights(trainer.model))
    return results


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return run_ranks(2, learn, tmp_path_factory.mktemp("learn"))


@pytest.mark.parametrize("kind", KINDS)
def test_each_trainer_learns_on_two_ranks(learned, kind):
    before, after, trained = learned[0][kind]
    assert before[f"eval_{SCORE[kind]}"] < 0.2 and after[f"eval_{SCORE[kind]}"] > 0.8
    assert torch.equal(trained, learned[1][kind][2])  # the evaluation before training did not turn DDP off


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_on_two_ranks_is_that_on_one(learned, kind, tmp_path):
    trainer = build(kind, tmp_path, {"per_device_eval_batch_size": 52}, callbacks=[MetricsBus()])
    timings = ("runtime", "second", "time", "throughput", "num_tokens")
    expected = {k: v for k, v in trainer.evaluate(task(kind, 13, 1)).items() if not any(word in k for word in timings)}
    assert len(expected) > 10
    assert {key: learned[0][kind][0][key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=1e-5)


def lora():
    return pytest.importorskip("peft").LoraConfig(r=2)


def resume(folder):
    results = {}
    for kind, adapted in (("DPO", False), ("DPO", True), ("GRPO", True), ("OnlineDPO", False)):
        # The checkpoint lies inside the second epoch.
        options = {"max_steps": 7, "save_strategy": "steps", "save_steps": 5, "learning_rate": 0.01, "beta": 0.1}
        options |= {"per_device_train_batch_size": 2, "logging_steps": 2}
        ends, run = [], folder / f"{kind}{adapted}"
        for checkpoint in (None, str(run / "checkpoint-5")):
            given = {
                "train_dataset": data(kind, 4 if kind == "GRPO" else 15),
                "peft_config": lora() if adapted else None,
            }
            trainer = build(kind, run, options, callbacks=[MetricsBus()], **given)
            trainer.train(checkpoint)
            ends.append((weights(trainer.model), logged(trainer, SCORE[kind]), logged(trainer, "num_tokens")))
        results[kind, adapted] = ends
    return results


def test_a_resumed_run_ends_as_the_whole_one_does(tmp_path):
    lora()
    for name, (whole, resumed) in run_ranks(2, resume, tmp_path)[0].items():
        assert len(whole[1]) == 4, name
        assert_close({name: resumed}, {name: whole}, 1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_trains_against_the_model_it_started_as(kind, tmp_path):
    model = pytest.importorskip("peft").get_peft_model(tiny.model(), lora())
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    frozen = {name: value.clone() for name, value in model.named_parameters() if not value.requires_grad}
    options = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.05, "beta": 0.1, "padding_free": True}
    options |= {"gradient_checkpointing": True, "bf16": True}
    trainer = build(
        kind, tmp_path, options, model=model, train_dataset=data(kind, 8, chat=True), callbacks=[MetricsBus()]
    )
    trainer.train()
    first, second = logged(trainer, "kl" if kind == "GRPO" else "rewards/chosen")
    assert first == 0 and abs(second) > 1e-4
    assert all(torch.equal(value, model.get_parameter(name)) for name, value in frozen.items())


@pytest.mark.parametrize("kind", KINDS)
def test_the_bus_and_evaluation_change_no_weight_and_without_a_bus_nothing_is_added(kind, tmp_path):
    options = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01}
    plain = build(kind, tmp_path / "plain", options)
    watched = build(
        kind, tmp_path, options | {"eval_strategy": "steps"}, eval_dataset=data(kind, 3), callbacks=[MetricsBus()]
    )
    plain.train()
    watched.train()
    assert torch.equal(weights(plain.model), weights(watched.model))
    assert set(plain.state.log_history[0]) == {"loss", "grad_norm", "learning_rate", "epoch", "step"}
    assert not (tmp_path / "plain" / "metricsbus").exists()
    assert plain.predict(data(kind, 1)).metrics["test_loss"] == pytest.approx(
        watched.evaluate(data(kind, 1))["eval_loss"], abs=1e-6
    )


def test_a_reused_rollout_is_logged_once_with_its_slices_and_tokens(tmp_path):
    def number(number, **_):
        current().mean("own", number)
        return number

    options = {"num_train_epochs": 1, "num_iterations": 2, "steps_per_generation": 2, "logging_steps": 8}
    given = {"train_dataset": tiny.prompts(4), "reward_funcs": [number, share_of_a]}
    trainer = build(
        "GRPO", tmp_path, options | {"padding_free": True}, callbacks=[MetricsBus(slice_by="source")], **given
    )
    trainer.train()
    log, rows = trainer.state.log_history[0], rows_of(tmp_path)
    assert sorted(row["rewards/number"] for row in rows) == sorted([0, 1, 2, 3] * 4)
    assert all(row["prompt"] == tiny.prompts(4)[int(row["rewards/number"])]["prompt"] for row in rows)
    assert [log[f"own/by_source/{source}"] for source in "xyz"] == [1.5, 1, 2]
    assert {f"entropy/by_source/{source}" for source in "xyz"} <= set(log)
    assert log["num_tokens"] == sum(len(row["prompt"]) + row["length"] for row in rows)
    assert all(len(row["tokens"]["completion"]["logprob"]) == row["length"] for row in rows)


def test_online_dpo_has_a_table_of_its_own_pairs(tmp_path):
    def length(completions, source, **_):
        return [None if where == "z" else len(text) for text, where in zip(completions, source, strict=True)]

    pairs = tiny.pairs(4).map(lambda row: {"chosen": "UNUSED", "rejected": "UNUSED"})
    given = {"train_dataset": pairs, "reward_funcs": length, "callbacks": [MetricsBus(slice_by="source")]}
    trainer = build("OnlineDPO", tmp_path, {"max_steps": 2, "logging_steps": 1, "beta": [0.1, 0.3]}, **given)
    trainer.train()
    rows = [row for row in rows_of(tmp_path) if row["step"] == 1]
    scored = [row for row in rows if row["chosen_score"] is not None]
    assert (len(rows), len(scored)) == (4, 3)
    for row in scored:
        chosen, rejected = (len(row[side].replace("<eos>", "").replace("<pad>", "")) for side in ("chosen", "rejected"))
        assert row["chosen_score"] == chosen >= rejected == row["rejected_score"]
    assert logged(trainer, "loss")[0] == pytest.approx(0.75 * torch.tensor(2).log().item())
    assert logged(trainer, "beta") == pytest.approx([0.1, 0.3])


@pytest.mark.parametrize("kind", ["DPO", "OnlineDPO"])
def test_a_stream_trains_as_the_same_rows_in_order_do(kind, tmp_path):
    options, ends = {"max_steps": 2, "learning_rate": 0.01, "train_sampling_strategy": "sequential"}, []
    for dataset in (data(kind, 8), data(kind, 8).to_iterable_dataset()):
        trainer = build(kind, tmp_path, options, train_dataset=dataset)
        trainer.train()
        ends.append(weights(trainer.model))
    assert torch.equal(*ends) and not torch.equal(ends[0], weights(tiny.model()))


def test_models_and_tokenizers_load_by_name(tmp_path):
    judge = tiny.model(kind=LlamaForSequenceClassification, num_labels=1)
    for name, model in (("policy", tiny.model()), ("judge", judge)):
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    by_name = {"model": str(tmp_path / "policy"), "reward_funcs": str(tmp_path / "judge"), "processing_class": None}
    built = {"reward_funcs": judge, "reward_processing_classes": tiny.tokenizer()}
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": "ab"}]]})
    first, second = (
        build("GRPO", tmp_path, callbacks=[MetricsBus()], **given).evaluate(prompts) for given in (by_name, built)
    )
    assert first["eval_rewards/judge/mean"] == pytest.approx(second["eval_reward"])


@pytest.mark.slow  # each spawned worker imports the libraries anew
@pytest.mark.parametrize("kind", KINDS)
def test_spawned_workers_give_the_same_numbers_as_none(kind, tmp_path):
    ends = []
    for workers in ({}, {"dataloader_num_workers": 2, "dataloader_multiprocessing_context": "spawn"}):
        options = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "padding_free": True} | workers
        trainer = build(kind, tmp_path, options, callbacks=[MetricsBus(slice_by="source")])
        trainer.train()
        ends.append((weights(trainer.model), logged(trainer, SCORE[kind]), logged(trainer, "entropy/by_source/x")))
    assert ends[0][2]
    assert_close(*ends, 0)


def with_a_draw(columns):
    return columns | {"draw": [random.random()] * len(columns["prompt"])}


def first_draws(folder):
    options = {"dataloader_num_workers": 2, "dataloader_multiprocessing_context": "fork"}
    trainer = build("GRPO", folder, options, train_dataset=tiny.prompts(4).with_transform(with_a_draw))
    return [rows[0]["draw"] for rows in trainer.get_train_dataloader()]


def test_each_worker_of_each_rank_has_its_own_random_stream(tmp_path):
    assert len({draw for draws in run_ranks(2, first_draws, tmp_path) for draw in draws}) == 4
