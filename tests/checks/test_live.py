"""The live alerts of small real runs, against the verdict on their records."""

import random

import pytest
import torch
from transformers import TrainerCallback

from metricsbus import MetricsBus
from metricsbus.checks import check, live
from metricsbus.common.notices import MetricsBusWarning
from tests.support import stock, tiny
from tests.support.runs import lines


def raised(out):
    return {alert["name"]: line["step"] for line in lines(out) for alert in line["alerts"]}


def listed(out):
    problems = check(out)["problems"]
    return [one["name"] for problem in problems for one in (problem, *problem["symptoms"])]


def coin(seed=0):
    rng = random.Random(seed)
    return lambda completion_ids, **_: [float(rng.random() < 0.5) for _ in completion_ids]


def grpo(out, rewards=None, bus={}, **options):  # noqa: B006
    """Its completions are scripted and all end, unless ``extra={}`` lets the model write them."""
    torch.manual_seed(0)
    defaults = {"per_device_train_batch_size": 8, "num_generations": 4, "learning_rate": 1e-4, "max_steps": 12}
    return stock.grpo(out, bus, rewards or coin(), **defaults | {"logging_steps": 10} | options)


def constant(completion_ids, **_):
    return [0.5] * len(completion_ids)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reward_constant", {"rewards": constant}),
        ("not_moving", {"learning_rate": 1e-10}),
        ("identical_samples", {"extra": {}, "temperature": 1e-4, "max_completion_length": 3}),
    ],
)
def test_a_fault_from_the_start_stops_training_at_the_first_log_from_step_10(name, options, tmp_path):
    trainer = grpo(tmp_path, bus={"stop_on": [name]}, **options)
    trainer.train()
    assert trainer.state.global_step == raised(tmp_path)[name] == 10
    assert listed(tmp_path)[0] == next(iter(raised(tmp_path))) == name
    assert raised(tmp_path).keys() <= set(listed(tmp_path))


def test_an_alert_that_a_cause_explains_is_listed_as_its_symptom(tmp_path):
    """Three groups are too few for the check of no_signal, but it is raised because it was asked for."""
    options = {"extra": {}, "temperature": 1e-4, "max_completion_length": 3, "per_device_train_batch_size": 4}
    grpo(tmp_path, constant, {"stop_on": ["no_signal"]}, logging_steps=1, **options).train()
    assert raised(tmp_path) == {"identical_samples": 3, "truncation": 3, "no_signal": 3}
    assert listed(tmp_path)[:2] == ["identical_samples", "no_signal"]


def test_a_released_name_stops_only_on_its_released_condition(tmp_path):
    trainer = grpo(tmp_path, bus={"stop_on": ["truncation"]}, extra={}, max_completion_length=2)
    trainer.train()
    assert raised(tmp_path) == {"truncation": 10} and trainer.state.global_step == 12
    assert listed(tmp_path) == ["truncation"]


def test_a_wreck_at_step_2_is_seen_within_a_log_of_ten_steps(tmp_path):
    class Wreck(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                model.get_output_embeddings().weight.data *= 100

    def rewards(completion_ids, trainer_state, **_):
        return [float(trainer_state.global_step == 0 and n % 8 > 0) for n in range(len(completion_ids))]

    trainer = grpo(tmp_path, rewards, per_device_train_batch_size=16, max_steps=10)
    trainer.add_callback(Wreck())
    trainer.train()
    assert raised(tmp_path) == {"diverged": 10} and listed(tmp_path)[0] == "diverged"


def test_one_prompt_a_step_in_groups_of_two_raises_nothing(tmp_path):
    def rewards(trainer_state, **_):
        return [1.0, 0.0] if trainer_state.global_step % 5 == 4 else [float(trainer_state.global_step % 2)] * 2

    grpo(tmp_path, rewards, per_device_train_batch_size=2, num_generations=2, logging_steps=1, max_steps=15).train()
    alike = "".join(str(int(line["metrics"].get("frac_reward_zero_std", 0))) for line in lines(tmp_path))
    assert "111" in alike and raised(tmp_path) == {} and listed(tmp_path) == []


def test_the_evidence_so_far_survives_a_resume(tmp_path):
    options = {"rewards": constant, "logging_steps": 5, "save_strategy": "steps", "save_steps": 8, "max_steps": 10}
    grpo(tmp_path, **options).train()
    [before] = [alert for line in lines(tmp_path) for alert in line["alerts"]]
    grpo(tmp_path, **options).train(str(tmp_path / "checkpoint-8"))
    assert [alert for line in lines(tmp_path) for alert in line["alerts"]] == [before]
    assert "20 groups" in before["message"]


def test_dpo_with_another_reference_and_pairs_that_are_cut(tmp_path):
    data = tiny.pairs(16).map(
        lambda row: {"chosen": "abcabcabc" + row["chosen"], "rejected": "abcabcabc" + row["rejected"]}
    )
    options = {"max_length": 12, "max_steps": 10, "logging_steps": 10, "learning_rate": 1e-4}
    stock.dpo(tmp_path, data=data, extra={"ref_model": tiny.model(1)}, **options).train()
    assert raised(tmp_path) == {"reference_differs": 10, "pairs_cut": 10}
    assert listed(tmp_path)[:2] == ["reference_differs", "pairs_cut"]


def test_a_check_that_fails_does_not_stop_training(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "run_checks", lambda *_: 1 / 0)
    trainer = stock.plain(tmp_path, {}, max_steps=11, logging_steps=10)
    with pytest.warns(MetricsBusWarning, match="could not be checked"):
        trainer.train()
    assert trainer.state.global_step == 11


def test_the_new_names_can_be_turned_off_but_have_no_threshold():
    MetricsBus(alerts={"diverged": None}, stop_on=["no_gradient", "reward_drop", "eval_falling"])
    with pytest.raises(TypeError, match="'diverged' has no threshold"):
        MetricsBus(alerts={"diverged": 2})
    with pytest.warns(MetricsBusWarning, match="only `metricsbus check` finds eval_overlap"):
        MetricsBus(stop_on=["eval_overlap"])


@pytest.mark.trl_latest
def test_the_bundled_trainer_is_stopped_for_identical_samples_too(tmp_path):
    from tests.trainers import support

    options = {"temperature": 1e-4, "max_steps": 12, "logging_steps": 10, "per_device_train_batch_size": 8}
    trainer = support.build("GRPO", tmp_path, options, callbacks=[MetricsBus(stop_on=["identical_samples"])])
    trainer.train()
    assert trainer.state.global_step == raised(tmp_path)["identical_samples"] == 10
