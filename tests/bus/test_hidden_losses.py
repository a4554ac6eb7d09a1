"""Fused losses such as Liger's: exact in all that they still show. The real Unsloth is in `tests/stacks`."""

import statistics
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import trl
from transformers import Trainer

from metricsbus import load_run
from metricsbus.text.content import prompt_id
from tests.support import stock, tiny, unsloth
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, notices, weights, windows

PROMPTS, EVAL_PROMPTS = tiny.prompts(12), tiny.prompts(5, seed=1)
TEXTS = tiny.pairs().rename_column("chosen", "completion").remove_columns("rejected")


def fused_grpo_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """Liger's way: straight from the model to a loss, with a few means for the log."""
    ids, mask = inputs["completion_ids"], inputs["completion_mask"]
    attended = torch.cat([inputs["prompt_mask"], mask], 1)
    logits = model(torch.cat([inputs["prompt_ids"], ids], 1), attended).logits[:, -ids.shape[1] - 1 : -1]
    logps = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]
    logged = self._metrics["train" if self.model.training else "eval"]
    logged["completion_length"].append(mask.sum(1).float().mean().item())
    logged["kl"].append(0.125)
    return -(logps * mask * inputs["advantages"][:, None]).sum() / mask.sum()


def paid(completion_ids, number, **_):
    return [len(ids) / 4 + n for ids, n in zip(completion_ids, number, strict=True)]


def grpo(out, bus, kind):
    options = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 99, "learning_rate": 0.01}
    return stock.grpo(out, bus, paid, PROMPTS, EVAL_PROMPTS, kind, **options)


def sft(out, bus, kind):
    model = tiny.model()
    model.register_forward_hook(lambda _, __, output: type(output)(loss=output.loss, logits=torch.empty(0)))
    options = {"per_device_train_batch_size": 3, "num_train_epochs": 1, "logging_steps": 99, "learning_rate": 0.01}
    args = tiny.arguments(trl.SFTConfig, out, loss_type="nll", **options)
    trainer = kind(model, args=args, train_dataset=TEXTS, processing_class=tiny.tokenizer())
    return stock._with(trainer, bus and {"keep": "text"})


def in_the_readmes_order(out):
    """Unsloth is imported, a model is loaded, a trainer is built, and only then is there a bus."""
    folder = tempfile.mkdtemp()
    runs = {
        "liger": (grpo, type("Fused", (trl.GRPOTrainer,), {"compute_loss": fused_grpo_loss})),
        "sft": (sft, unsloth.copy_of("SFTTrainer", folder, compute_loss=Trainer.compute_loss)),
    }
    assert not issubclass(runs["sft"][1], trl.SFTTrainer)
    results = {}
    for name, (make, kind) in runs.items():
        unsloth.load_a_model(folder)  # from the second on, after a bus has been made
        ends = []
        for bus in ({"max_samples": 32}, None):
            trainer = make(out / name, bus, kind)
            with notices() as heard:
                trainer.train()
            ends.append(SimpleNamespace(logs=trainer.state.log_history, heard=heard, weights=weights(trainer.model)))
        assert Trainer._inner_training_loop.__name__ == "_fast_inner_training_loop"
        assert ends[0].weights == ends[1].weights
        results[name] = ends[0]
    return results


@pytest.fixture(scope="module", params=[1, 2], ids="{} ranks".format)
def runs(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("hidden")
    return out, run_ranks(request.param, in_the_readmes_order, out)[0]


def rollouts(prompts):
    tokenizer = tiny.tokenizer()
    return [
        (row["prompt"], ids, len(ids) / 4 + row["number"])
        for row in prompts
        for ids in (stock.scripted(stock.encoded(tokenizer, row["prompt"]), place) for place in range(2))
    ]


def test_grpos_rollouts_are_exact_and_the_values_of_its_loss_are_reweighted(runs):
    out, run = runs[0] / "liger", runs[1]["liger"]
    [warning] = run.heard
    assert "cannot follow" in warning and "kl" in warning
    for split, prefix, prompts in (("train", "", PROMPTS), ("eval", "eval_", EVAL_PROMPTS)):
        made, log = rollouts(prompts), lines(out, split=split)[0]
        rewards, lengths = [reward for *_, reward in made], [len(ids) for _, ids, _ in made]
        exact = {"reward": statistics.fmean(rewards), "reward_std": statistics.stdev(rewards)}
        exact |= {"completions/mean_length": statistics.fmean(lengths), "completions/max_length": max(lengths)}
        assert_has(log["metrics"], exact | {"kl": 0.125}, prefix)
        marks = dict.fromkeys(exact, "exact") | dict.fromkeys(("kl", "completion_length"), "re-weighted")
        assert {key: log["exactness"][prefix + key] for key in marks} == marks
        texts = sorted((p, tiny.tokenizer().decode(ids, skip_special_tokens=True), x) for p, ids, x in made)
        for table in ("samples", "examples"):
            rows = load_run(out, table, splits=split, steps=2 if split == "eval" else None)
            assert sorted(zip(rows.prompt, rows.completion, rows.reward, strict=True)) == texts
    steps = load_run(out, "examples", splits="train").step
    assert set(steps) == set(range(1, run.logs[-1]["step"] + 1))


def test_sft_without_logits_has_its_rows_and_its_token_count(runs):
    out, run = runs[0] / "sft", runs[1]["sft"]
    [warning] = run.heard
    assert "no per-token log-probs" in warning
    expected = sorted((row["prompt"], row["completion"], len(row["completion"]) + 1) for row in TEXTS)
    for table in ("samples", "examples"):
        rows = load_run(out, table)
        assert sorted(zip(rows.prompt, rows.completion, rows.length, strict=True)) == expected
        assert "loss" not in rows
    assert sorted(rows.prompt_id) == sorted(map(prompt_id, TEXTS["prompt"]))
    if (logged := lines(out)[0])["step"] == 5:  # on two ranks, filler counts among the tokens
        assert logged["metrics"]["num_tokens"] == sum(len(prompt) + length for prompt, _, length in expected)


def test_hidden_states_that_come_as_logits_are_never_indexed(tmp_path):
    """On a GPU, an index past their width would end the process."""

    class FromHiddenStates(trl.DPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self._metrics["train"]["rewards/margins"].append(0.5)
            self.ref_model(input_ids=inputs["input_ids"])
            return model(input_ids=inputs["input_ids"]).logits.square().mean()

    trainer = stock.dpo(tmp_path, kind=FromHiddenStates)
    for model in (trainer.model, trainer.ref_model):
        model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits[..., :4]))
    with mock.patch("trl.trainer.utils.selective_log_softmax") as look_up, notices() as heard:
        trainer.train()
    assert not look_up.called and len(heard) == 1 and "neither logits nor log-probs" in heard[0]
    assert windows(trainer)[0]["rewards/margins"] == 0.5
