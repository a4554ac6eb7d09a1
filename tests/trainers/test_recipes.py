"""The recipes for losses of one's own: each against a plain calculation, and on any split and number of ranks."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.functional import logsigmoid

from metricsbus import MetricsBus, load_run
from tests.core.support import alone, assert_close, gradient
from tests.support import tiny
from tests.support.ranks import run_ranks
from tests.support.runs import lines, no_notices
from tests.trainers.support import Gradients, build, share_of_a

RECIPES = Path(__file__).parents[2] / "integrations"
BETA, GAMMA, BONUS, DISCOUNT = 2.0, 0.3, 0.2, 0.8


def recipe(name, function):
    return runpy.run_path(str(RECIPES / name))[function]


def first_step(kind, folder, size, packed):
    """7 pairs or 8 completions in one step, after an evaluation. On two ranks, both have filler."""
    ranks, gradients, sampled = int(os.environ.get("WORLD_SIZE", 1)), Gradients(), []

    def reward(prompts, completion_ids, **_):
        sampled.extend(zip(map(tiny.tokenizer().encode, prompts), completion_ids, strict=True))
        return share_of_a(completion_ids)

    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size // ranks}
    options |= {"padding_free": packed, "max_steps": 1, "max_grad_norm": 0, "logging_steps": 1}
    if kind == "DPO":
        options |= {"reference_free": True, "beta": BETA, "per_device_eval_batch_size": size}
        given = {"objective": recipe("simpo.py", "simpo")(BETA, GAMMA), "train_dataset": tiny.pairs(7)}
    else:
        options |= {"per_device_eval_batch_size": 4}
        objective = recipe("entropy_grpo.py", "discounted_with_entropy")(BONUS, DISCOUNT, 0.2)
        given = {"objective": objective, "reward_funcs": reward, "train_dataset": tiny.prompts(3)}
    trainer = build(kind, folder / f"{kind}{size}", options, callbacks=[gradients, MetricsBus()], **given)
    with no_notices():
        evaluated = trainer.evaluate(given["train_dataset"])
        in_evaluation = len(sampled)
        trainer.train()
    [logs] = [log for log in trainer.state.log_history if "loss" in log]
    return {
        "gradient": gradients.steps[0],
        "logs": logs | evaluated,
        "sampled": (sampled[in_evaluation:], sampled[:in_evaluation]),
    }


def first_steps(folder, splits):
    return {(kind, *split): first_step(kind, folder, *split) for kind in ("DPO", "GRPO") for split in splits}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    [one] = run_ranks(1, first_steps, tmp_path_factory.mktemp("one"), [(8, False), (2, True)])
    return one | run_ranks(2, first_steps, tmp_path_factory.mktemp("two"), [(4, True), (1, False)])[0]


splits = pytest.mark.parametrize("split", [(8, False), (2, True), (4, True), (1, False)], ids=str)


@splits
def test_simpo(split, results):
    model, encode, found = tiny.model(), tiny.tokenizer().encode, results["DPO", *split]

    def mean_logprob(row, side):
        return alone(model, encode(row["prompt"]), [*encode(row[side]), tiny.EOS])[0].mean()

    margins = BETA * torch.stack([mean_logprob(row, "chosen") - mean_logprob(row, "rejected") for row in tiny.pairs(7)])
    loss = -logsigmoid(margins - GAMMA).mean()
    assert_close(found["gradient"], gradient(loss, model))
    expected = {"loss": loss, "rewards/margins": margins.mean(), "past_target": (margins > GAMMA).float().mean()}
    assert 0 < expected["past_target"] < 1
    for key, value in expected.items():
        assert [found["logs"][key], found["logs"][f"eval_{key}"]] == pytest.approx([value.item()] * 2, abs=1e-5)


def plain_grpo(model, sampled):
    """The loss, something with its gradient, and the mean size of a token's advantage."""
    rewards = torch.tensor(share_of_a([ids for _, ids in sampled])).view(-1, 4)
    by_completion = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    advantages = torch.stack(
        [
            advantage * DISCOUNT ** (len(ids) - 1 - index)
            for advantage, (_, ids) in zip(by_completion, sampled, strict=True)
            for index in range(len(ids))
        ]
    )
    logprobs, entropy = map(torch.cat, zip(*(alone(model, *sequence) for sequence in sampled), strict=True))
    loss = -(advantages + BONUS * entropy).mean().item()
    return loss, -(advantages * logprobs + BONUS * entropy).mean(), advantages.abs().mean().item()


@splits
def test_grpo_with_an_entropy_bonus_and_per_token_advantages(split, results):
    model, found = tiny.model(), results["GRPO", *split]
    trained, evaluated = results["GRPO", 8, False]["sampled"]
    assert (len(trained), len(evaluated)) == (8, 12)
    assert_close(found["gradient"], gradient(plain_grpo(model, trained)[1], model))
    for prefix, sampled in (("", trained), ("eval_", evaluated)):
        loss, _, size = plain_grpo(model, sampled)
        logged = [found["logs"][prefix + key] for key in ("loss", "abs_token_advantage")]
        assert logged == pytest.approx([loss, size], abs=1e-5)


def test_without_a_reference_no_model_is_copied(tmp_path):
    objective = recipe("simpo.py", "simpo")(BETA, GAMMA)
    with mock.patch.object(type(tiny.model()), "__deepcopy__", side_effect=AssertionError, create=True):
        assert build("DPO", tmp_path, {"reference_free": True}, objective=objective).ref_model is None
    for given in ({}, {"objective": objective, "ref_model": tiny.model(1)}):
        with pytest.raises(ValueError, match="reference_free=True needs an objective"):
            build("DPO", tmp_path, {"reference_free": True}, **given)


def test_online_dpo_takes_an_objective(tmp_path):
    def doubled(chosen, rejected):
        return -2 * logsigmoid(0.1 * (chosen.logprob - chosen.reference - rejected.logprob + rejected.reference))

    steps = []
    for objective in (None, doubled):
        given = {"ref_model": tiny.model(1), "objective": objective, "callbacks": [gradients := Gradients()]}
        build("OnlineDPO", tmp_path, {"max_steps": 1, "max_grad_norm": 0}, **given).train()
        steps += gradients.steps
    assert steps[0].norm() > 0.01
    assert_close(steps[1], 2 * steps[0])


def run_script(name, *arguments):
    sys.argv = [str(RECIPES / name), *map(str, arguments)]
    runpy.run_path(sys.argv[0], run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "key", "examples"),
    [
        ("simpo.py", [], "past_target", 3),
        ("entropy_grpo.py", ["--max_completion_length", 4], "abs_token_advantage", 24),
    ],
)
def test_the_script_runs(name, arguments, key, examples, tmp_path):
    tiny.model().save_pretrained(tmp_path / "model"), tiny.tokenizer().save_pretrained(tmp_path / "model")
    tiny.pairs(30).add_column("answer", ["a"] * 30).to_json(tmp_path / "data.jsonl")
    inputs = ["--model", tmp_path / "model", "--data", tmp_path / "data.jsonl", "--output_dir", tmp_path / "out"]
    run_ranks(2, run_script, name, "--config", RECIPES / "configs/cpu.yaml", *inputs, "--max_steps", 2, *arguments)
    [evaluation] = lines(tmp_path / "out", split="eval")
    assert evaluation["exactness"]["eval_loss"] == evaluation["exactness"][f"eval_{key}"] == "exact"
    assert load_run(tmp_path / "out", "examples", splits="eval").prompt_id.notna().sum() == examples
