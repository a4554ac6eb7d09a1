"""Each alert on a small real run that is made to go wrong in its way."""

import pytest
import torch
from transformers import TrainerCallback

from tests.support import oracle, stock, tiny
from tests.support.runs import lines


def raised(trainer, out):
    trainer.train()
    alerts = [(line["step"], alert) for line in lines(out) for alert in line["alerts"]]
    for step, alert in alerts:
        message = alert["message"]
        assert message.startswith(f"At step {step}, ") and "; try " in message and ". " not in message
    names = [alert["name"] for _, alert in alerts]
    assert len(names) == len(set(names))
    return names


def grpo(out, reward, bus={}, steps=12, **options):  # noqa: B006
    torch.manual_seed(0)
    options = {
        "extra": {},
        "per_device_train_batch_size": 16,
        "num_generations": 8,
        "lr_scheduler_type": "constant",
    } | options

    def rewards(completion_ids, **_):
        return [float(reward(ids)) for ids in completion_ids]

    return stock.grpo(out, bus, rewards, max_steps=steps, logging_steps=1, **options)


def test_entropy_collapses_when_one_token_is_all_that_pays(tmp_path):
    trainer = grpo(tmp_path, lambda ids: ids.count(2), steps=25, learning_rate=0.1, max_completion_length=4)
    assert "entropy_collapse" in raised(trainer, tmp_path)


def test_truncation_rises_when_length_pays(tmp_path):
    assert "truncation" in raised(grpo(tmp_path, len, learning_rate=0.03, steps=20, max_completion_length=12), tmp_path)


def test_kl_spikes_when_a_step_wrecks_the_policy(tmp_path):
    class Wreck(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 5:
                model.load_state_dict(tiny.model(7).state_dict())

    trainer = grpo(tmp_path, len, steps=7, beta=0.01, learning_rate=1e-4)
    trainer.ref_model.load_state_dict(trainer.model.state_dict())
    trainer.add_callback(Wreck())
    assert raised(trainer, tmp_path) == ["kl_spike"]


@pytest.mark.parametrize(
    ("bus", "expected", "steps"),
    [
        ({}, ["no_signal"], 5),
        ({"stop_on": "no_signal"}, ["no_signal"], 3),
        ({"alerts": {"no_signal": 1.0}}, [], 5),
        ({"alerts": {"no_signal": None}}, [], 5),
        ({"alerts": False}, [], 5),
    ],
)
def test_a_constant_reward_gives_no_signal_and_the_settings_are_obeyed(bus, expected, steps, tmp_path):
    trainer = grpo(tmp_path, lambda ids: 0, bus, steps=5, extra=None)
    assert raised(trainer, tmp_path) == expected and trainer.state.global_step == steps


def test_an_alert_is_not_repeated_after_a_resume(tmp_path):
    options = {"steps": 8, "extra": None, "save_strategy": "steps", "save_steps": 4}
    grpo(tmp_path, lambda ids: 0, **options).train()
    grpo(tmp_path, lambda ids: 0, **options).train(str(tmp_path / "checkpoint-4"))
    assert [line["step"] for line in lines(tmp_path) if line["alerts"]] == [3]


def test_a_sampler_with_stale_weights_mismatches(tmp_path):
    stale = tiny.model(3)

    def rollout(prompts, trainer):
        output = stock.scripted_rollout(prompts, trainer)
        pairs = zip(output["prompt_ids"], output["completion_ids"], strict=True)
        return output | {"logprobs": [[t["logp"] for t in oracle.token_values(stale, *pair)] for pair in pairs]}

    assert raised(grpo(tmp_path, len, steps=3, extra={"rollout_func": rollout}), tmp_path) == ["sampler_mismatch"]


def test_an_infinite_reward_is_named(tmp_path):
    trainer = grpo(tmp_path, lambda ids: "inf" if len(ids) == 8 else 1, steps=1, extra=None)
    assert raised(trainer, tmp_path) == ["nonfinite"]
    assert lines(tmp_path)[0]["metrics"]["nonfinite/reward"] > 0


def test_chosen_log_probs_fall_when_the_rejected_are_nearly_the_same(tmp_path):
    data = tiny.pairs(16).map(lambda row: {"chosen": row["chosen"] * 2, "rejected": row["chosen"] * 3})
    options = {"learning_rate": 0.05, "max_steps": 15, "logging_steps": 1, "per_device_train_batch_size": 16}
    assert raised(stock.dpo(tmp_path, data=data, extra={"ref_model": tiny.model()}, **options), tmp_path) == [
        "chosen_falling"
    ]
