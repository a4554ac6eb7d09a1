"""A number that the trainer has right is not made wrong."""

import math
from collections import defaultdict
from statistics import fmean

import pytest
import torch
import trl
from transformers import Trainer, TrainerCallback, TrainingArguments

from metricsbus import MetricsBus, current, load_run
from tests.promises.support import AfterStep, constant, reward
from tests.support import oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows


def penalised(method, size):
    """The penalty is on pairs whose prompt starts with `h`."""

    def loss(self, model, inputs, *args, **kwargs):
        stock_loss = getattr(trl.DPOTrainer, method)(self, model, inputs, *args, **kwargs)
        return stock_loss + size * (inputs["input_ids"][:, 0] == 9).float().mean()

    return type("Penalised", (trl.DPOTrainer,), {method: loss})


@pytest.mark.parametrize(
    ("method", "spared", "size"),
    [("compute_loss", 4, 2), pytest.param("_compute_loss", 7, 8, marks=pytest.mark.trl_latest)],
)
def test_a_penalty_that_the_first_batch_does_not_incur_is_in_the_eval_loss(method, spared, size, tmp_path):
    data = tiny.pairs(8).map(lambda _, n: {"prompt": "a:" if n < spared else "h:"}, with_indices=True)
    options = {"kind": penalised(method, size), "extra": {"ref_model": tiny.model()}, "per_device_eval_batch_size": 4}
    with notices() as heard:
        evaluated = stock.dpo(tmp_path, data=data, **options).evaluate()
    assert evaluated["eval_loss"] == pytest.approx(math.log(2) + 1)
    assert lines(tmp_path)[0]["exactness"]["eval_loss"] != "exact"
    assert len(heard) == 1 and "Penalised" in heard[0] and "loss" in heard[0]


def test_a_penalty_that_starts_in_a_later_evaluation_is_in_its_loss(tmp_path):
    trainer = stock.dpo(tmp_path, kind=penalised("compute_loss", 1), extra={"ref_model": tiny.model()})
    prepared = trainer.eval_dataset
    spared, fined = (prepared.filter(lambda row, x=x: row["prompt"].startswith("h") == x) for x in (False, True))
    with notices():
        losses = [trainer.evaluate(data)["eval_loss"] for data in (spared, fined)]
    assert losses == pytest.approx([math.log(2), math.log(2) + 1])


@pytest.mark.trl_latest
def test_the_sums_maxima_and_rates_of_async_grpos_log_stand(tmp_path):
    class Serverless(trl.AsyncGRPOTrainer):
        """Keeps TRL's `log`, and nothing that needs a vLLM server."""

        get_train_dataloader, training_step = Trainer.get_train_dataloader, Trainer.training_step
        _inner_training_loop, get_batch_samples = Trainer._inner_training_loop, Trainer.get_batch_samples

        def __init__(self, *args, **kwargs):
            Trainer.__init__(self, *args, **kwargs)
            self._metrics, self.rollout_worker = {"train": defaultdict(list), "eval": defaultdict(list)}, None

        def compute_loss(self, model, inputs, **_):
            lists, step = self._metrics["train"], self.state.global_step
            lists["sample/dropped_stale_count"] += [1] * 5
            lists["sample/staleness_max"].append([0, 0, 0, 4][step])
            lists["tokens_per_second"].append((10.0, step + 1.0))
            return model(**inputs)["loss"]

    trainer = stock.plain(tmp_path, {}, stock.numbers(range(7)), kind=Serverless, logging_steps=4)
    with notices():
        trainer.train()
    expected = {"sample/dropped_stale_count": 20, "sample/staleness_max": 4, "tokens_per_second": 4}
    assert_has(windows(trainer)[0], expected)
    assert {lines(tmp_path)[0]["exactness"][key] for key in expected} == {"trainer"}


def test_a_subclasss_own_reduction_stands_and_a_plain_mean_is_reweighted(tmp_path):
    class Median(trl.DPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            for key in ("median_size", "mean_size"):
                self._metrics["train"][key].append(len(inputs["input_ids"]) // 2)
            return super().compute_loss(model, inputs, *args, **kwargs)

        def log(self, logs, *args, **kwargs):
            if sizes := sorted(self._metrics["train"].pop("median_size", [])):
                logs["median_size"] = sizes[len(sizes) // 2]
            super().log(logs, *args, **kwargs)

    trainer = stock.dpo(tmp_path, kind=Median, per_device_train_batch_size=6, logging_steps=3)
    trainer.train()
    assert_has(windows(trainer)[0], {"median_size": 6, "mean_size": (6 * 6 + 6 * 6 + 1) / 13})
    assert [lines(tmp_path)[0]["exactness"][key] for key in ("median_size", "mean_size")] == ["trainer", "re-weighted"]


def with_train_captured(out):
    """Runs in a process that has made no bus yet."""
    early = Trainer.train
    options = {"rewards": reward("step", lambda ids, step: float(step)), "max_steps": 8, "logging_steps": 4}
    options |= {"eval_strategy": "steps", "eval_steps": 3}
    trainers = [stock.grpo(out / "bound", None, **options)]
    trains = [trainers[0].train]
    trainers += [stock.grpo(out / "class", None, kind=type("Early", (trl.GRPOTrainer,), {"train": early}), **options)]
    trains += [trainers[1].train]
    for trainer, train in zip(trainers, trains, strict=True):
        trainer.add_callback(MetricsBus())
        train()
    return [[log["reward"] for log in windows(trainer)] for trainer in trainers]


def test_a_train_that_was_captured_before_any_bus_loses_no_step(tmp_path):
    assert run_ranks(1, with_train_captured, tmp_path)[0] == [[2.5, 6.5]] * 2


def with_other_loaders_in_use(out):
    class Peeking(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            peek(trainer)

        on_step_end = on_prediction_step = on_step_begin

    peeks = {
        "first batch": lambda trainer: next(iter(trainer.get_eval_dataloader())),
        "every batch": lambda trainer: list(trainer.get_eval_dataloader()),
        "held open": lambda trainer: held.append(it := iter(trainer.get_eval_dataloader())) or next(it),
    }
    sizes, held = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}, []
    for name, peek in peeks.items():  # noqa: B007
        trainer = stock.dpo(out / name, data=tiny.pairs(5), logging_steps=2, eval_strategy="epoch", **sizes)
        trainer.add_callback(Peeking())
        trainer.train()
    return list(peeks), list(trainer.train_dataset)


def test_a_callback_that_reads_another_loader_does_not_make_filler_count(tmp_path):
    names, pairs = run_ranks(2, with_other_loaders_in_use, tmp_path)[0]
    margin = oracle.dpo(tiny.model(), tiny.model(1), pairs)["rewards/margins"]
    for name in names:
        loaded = load_run(tmp_path / name).query("key == 'rewards/margins'")
        assert list(zip(loaded.split, loaded["count"], strict=True)) == [("train", 5), ("eval", 5)], name
        assert list(loaded.value) == pytest.approx([margin] * 2, rel=1e-5), name


class OwnEvaluate(trl.DPOTrainer):
    def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
        output = self.evaluation_loop(self.get_eval_dataloader(), "Evaluation", True, None, metric_key_prefix)
        self.log(output.metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, output.metrics)
        return output.metrics


def test_an_evaluate_that_runs_the_loop_itself_is_exact_and_recorded(tmp_path):
    trainer = stock.dpo(tmp_path, kind=OwnEvaluate, per_device_eval_batch_size=4, eval_strategy="epoch")
    expected = oracle.dpo(tiny.model(), tiny.model(1), list(trainer.eval_dataset))
    assert_has(trainer.evaluate(), expected, "eval_")
    trainer.train()
    assert_has(trainer.evaluate(metric_key_prefix="test"), expected, "test_")
    evaluations = [line for line in lines(tmp_path) if line["split"] != "train"]
    assert [(line["step"], line["split"]) for line in evaluations] == [(0, "eval"), (2, "eval"), (2, "test")]
    for line in evaluations:
        assert_has(line["metrics"], expected, f"{line['split']}_")
    assert len(load_run(tmp_path, "examples", splits=["eval", "test"])) == 3 * 13


def test_a_bare_evaluation_loop_gives_exact_values(tmp_path):
    trainer = stock.dpo(tmp_path, per_device_eval_batch_size=4)
    output = trainer.evaluation_loop(trainer.get_eval_dataloader(), "Evaluation", True)
    assert_has(output.metrics, oracle.dpo(tiny.model(), tiny.model(1), list(trainer.eval_dataset)), "eval_")


@pytest.mark.parametrize("eval_strategy", ["no", "epoch"])
def test_a_search_picks_the_trial_that_it_picks_without_the_bus_and_each_has_a_record(eval_strategy, tmp_path):
    import optuna

    rates = [0.001, 0.1, 0.01]

    class Searched(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            current().mean("x", 1000 * self.args.learning_rate * torch.ones_like(inputs["x"]))
            return super().compute_loss(model, inputs, *args, **kwargs)

    def best(out, callbacks):
        args = tiny.arguments(TrainingArguments, out, max_steps=2, logging_steps=2, eval_strategy=eval_strategy)
        data = stock.numbers(range(1, 14))
        trainer = Searched(None, args, None, data, data, model_init=lambda: stock.Line(), callbacks=callbacks)

        def space(trial):
            return {"learning_rate": trial.suggest_categorical(f"rate {trial.number}", [rates[trial.number]])}

        return trainer.hyperparameter_search(space, n_trials=3, backend="optuna", pruner=optuna.pruners.NopPruner())

    theirs, ours = best(tmp_path / "bare", []), best(tmp_path, [MetricsBus()])
    assert ours.run_id == theirs.run_id == "1" and ours.objective == pytest.approx(theirs.objective)
    for number, rate in enumerate(rates):
        loaded = load_run(tmp_path / f"run-{number}").query("key == 'x'")
        assert list(loaded.split) == ["train", "eval"] and list(loaded.value) == pytest.approx([1000 * rate] * 2)
    assert not list(tmp_path.rglob("superseded"))


@pytest.mark.parametrize(
    ("rewards", "correct", "right"),
    [
        ({"correctness": 0, "format": 1}, None, 0),
        ({"format": 1, "Accuracy_reward": 0, "length": 1}, None, 0),
        ({"format": -2, "is_correct": 1}, None, 1),
        ({"correctness": 0, "accuracy": 0, "format": 1}, None, 1),
        ({"incorrect_penalty": 0, "format": 1}, None, 1),
        ({"correctness": 0, "format": 1}, "format", 1),
    ],
)
def test_a_format_bonus_is_not_a_right_answer(rewards, correct, right, tmp_path):
    functions = [constant(name, float(value)) for name, value in rewards.items()]
    evaluated = stock.grpo(tmp_path, {"correct": correct}, functions).evaluate()
    assert_has(evaluated, {"pass_at_1": right, "groups/all_right": right}, "eval_")
    assert set(load_run(tmp_path, "prompts").right) == {2 * right}


def test_a_function_called_reward_is_not_the_total(tmp_path):
    evaluated = stock.grpo(tmp_path, rewards=[constant("reward", 0.0), constant("other", 1.0)]).evaluate()
    assert_has(evaluated, {"reward": 1, "rewards/reward/mean": 0, "pass_at_1": 1}, "eval_")
    examples = load_run(tmp_path, "examples")
    assert (set(examples["reward"]), set(examples["rewards/reward"])) == ({1}, {0})


@pytest.mark.parametrize("earlier", ["evaluate", "train"])
def test_stop_on_stops_although_an_earlier_call_raised_that_alert(earlier, tmp_path):
    trainer = stock.grpo(tmp_path, {"stop_on": ["nonfinite"]}, constant("broken", math.inf), logging_steps=2)
    getattr(trainer, earlier)()
    assert "nonfinite" in set(load_run(tmp_path, "alerts").name)
    steps = []
    trainer.add_callback(AfterStep(steps.append))
    trainer.train()
    assert steps == [1, 2]


def with_a_new_metric(out):
    """Declares it as the package's own files do, in a process of its own."""
    from metricsbus.measures.declared import metric
    from metricsbus.observations.online import PolicyUpdate

    @metric("policy/logprob", PolicyUpdate)
    def logprob(seen):
        return seen.tokens.logprobs, seen.tokens.mask

    trainer = stock.grpo(out, logging_steps=5)
    with no_notices():
        trainer.train()
        return windows(trainer)[0]["policy/logprob"], trainer.evaluate()["eval_policy/logprob"]


def test_a_newly_declared_metric_is_logged_without_complaint(tmp_path):
    prompts = [stock.encoded(tiny.tokenizer(), prompt) for prompt in tiny.prompts()["prompt"]]
    scored = [oracle.token_values(tiny.model(), ids, stock.scripted(ids, n)) for ids in prompts for n in range(2)]
    expected = fmean(token["logp"] for tokens in scored for token in tokens)
    assert run_ranks(1, with_a_new_metric, tmp_path)[0] == pytest.approx((expected, expected), rel=1e-5)
