import statistics

import pytest
import torch
import trl
from datasets import Dataset
from transformers import LlamaForSequenceClassification
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from metricsbus import MetricsBus, current
from tests.support import oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows


def built(kind, config, out, data, size, options={}, bus={}, model=None, evals=None, **parts):  # noqa: B006
    sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
    args = tiny.arguments(
        config, out, **{"learning_rate": 0.0, "num_train_epochs": 1, "logging_steps": 99} | sizes | options
    )
    parts |= {"args": args, "train_dataset": data, "eval_dataset": evals or data, "processing_class": tiny.tokenizer()}
    return kind(model or tiny.model(), callbacks=[] if bus is None else [MetricsBus(**bus)], **parts)


def sft(out, size, bus={}, **options):  # noqa: B006
    data = tiny.pairs().rename_column("chosen", "completion").remove_columns("rejected")
    return built(trl.SFTTrainer, trl.SFTConfig, out, data, size, {"loss_type": "nll"} | options, bus)


def kto(out, size, bus={}):  # noqa: B006
    data = tiny.pairs().rename_column("chosen", "completion").remove_columns("rejected")
    data = data.add_column("label", [n % 3 > 0 for n in range(13)])
    return built(trl.KTOTrainer, trl.KTOConfig, out, data, size, {}, bus, ref_model=tiny.model(1))


def reward(out, size, bus={}):  # noqa: B006
    model = tiny.model(kind=LlamaForSequenceClassification, num_labels=1)
    return built(
        trl.RewardTrainer, trl.RewardConfig, out, tiny.pairs(), size, {"center_rewards_coefficient": 0.1}, bus, model
    )


def rloo(out, size, bus={}):  # noqa: B006
    def odd(completion_ids, **_):
        return [float(len(ids) % 2) for ids in completion_ids]

    options = {"num_generations": 2, "per_device_train_batch_size": 2, "beta": 0.05}
    parts = {"model": stock.saved_model(out), "evals": tiny.prompts(13), "reward_funcs": odd}
    trainer = built(trl.RLOOTrainer, trl.RLOOConfig, out, tiny.prompts(12), 2 * size, options, bus, **parts)
    trainer.ref_model.load_state_dict(tiny.model(1).state_dict())
    trainer._generate_single_turn = lambda prompt_ids, *_: stock.script(trainer, prompt_ids)
    return trainer


EXACT = {sft: 3, kto: 8, reward: 6, rloo: 20}


def each_exact_trainer(out):
    results = {}
    for make in EXACT:
        with no_notices():
            trainer = make(out / make.__name__, 3)
            trainer.train()
            results[make] = (windows(trainer)[0], trainer.evaluate())
    return results


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("exact")
    return out, run_ranks(2, each_exact_trainer, out)[0]


@pytest.mark.parametrize("make", EXACT)
def test_uneven_batches_on_two_ranks_give_what_trl_gives_in_one_batch(make, on_two_ranks, tmp_path):
    out, results = on_two_ranks
    train, evaluated = results[make]
    whole = make(tmp_path, 13, None).evaluate()
    exactness = lines(out / make.__name__, split="eval")[0]["exactness"]
    exact = {key[5:]: x for key, x in whole.items() if exactness.get(key) == "exact" and key != "eval_num_tokens"}
    assert len(exact) == EXACT[make]
    assert {key for key in whole if exactness.get(key) == "re-weighted"} == (
        {"eval_kl", "eval_loss"} if make is kto else set()
    )
    assert_has(evaluated, exact, "eval_")
    if make is not rloo:
        assert_has(train, oracle.without(exact, "loss"))
    rows = lines(out / make.__name__, "samples", "eval")
    assert sorted({row["prompt"] for row in rows}) == sorted(set(tiny.pairs()["prompt"]))
    assert all(("completion" in row) != ("chosen" in row and "rejected" in row) for row in rows)


FORMS = {
    "padded": {},
    "multiple": {"pad_to_multiple_of": 16},
    "padding_free": {"padding_free": True, "max_length": None},
    "padded_pack": {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16},
    "packed": {"packing": True, "max_length": 32},
}


def each_form(out):
    results = {}
    for name, options in FORMS.items():
        with no_notices():
            trainer = sft(out / name, 2, {"slice_by": None if name == "packed" else "source"}, **options)
            trainer.train()
            results[name] = (windows(trainer)[0], trainer.evaluate())
    return results


@pytest.mark.trl_latest
@pytest.mark.parametrize("ranks", [1, 2])
def test_padded_and_packed_sft_give_equal_metrics_and_rows(ranks, tmp_path):
    tokenizer, policy = tiny.tokenizer(), oracle.double(tiny.model())
    data = [
        (
            row,
            oracle.token_values(policy, *(tokenizer(x)["input_ids"] for x in (row["prompt"], row["chosen"] + "<eos>"))),
        )
        for row in tiny.pairs()
    ]

    def mean(name, source="xyz"):
        return statistics.fmean(token[name] for row, tokens in data if row["source"] in source for token in tokens)

    expected = {"entropy": mean("entropy"), "mean_token_accuracy": mean("top")}
    table = sorted((row["prompt"], row["chosen"], [token["logp"] for token in tokens]) for row, tokens in data)
    for name, (train, evaluated) in run_ranks(ranks, each_form, tmp_path)[0].items():
        sliced = {} if name == "packed" else {"loss/by_source/y": -mean("logp", "y")}
        assert_has(train, expected)
        assert_has(evaluated, expected | sliced | {"loss": -mean("logp")}, "eval_")
        for split in ("train", "eval"):
            rows = sorted(lines(tmp_path / name, "samples", split), key=lambda row: (row["prompt"], row["completion"]))
            for row, (prompt, completion, logps) in zip(rows, table, strict=True):
                assert (row["prompt"], row["completion"]) == (prompt, completion), name
                assert row["loss"] == pytest.approx(-statistics.fmean(logps), rel=1e-5)
                assert row["tokens"]["completion"]["text"] == [*completion, "<eos>"]
                assert row["tokens"]["completion"]["logprob"] == pytest.approx(logps, abs=1e-4)


@pytest.mark.parametrize(("kind", "config"), [(ORPOTrainer, ORPOConfig), (CPOTrainer, CPOConfig)])
def test_other_trainers_get_prefixes_isolation_and_batch_size_weights(kind, config, tmp_path):
    data, options = tiny.pairs().remove_columns("source"), {"max_length": 64, "remove_unused_columns": False}
    whole = built(kind, config, tmp_path, data, 13, options, None).evaluate()
    trainer = built(kind, config, tmp_path, data, 4, options | {"eval_strategy": "steps", "eval_steps": 2})
    trainer.eval_dataset = {"a": trainer.eval_dataset, "b": trainer.eval_dataset.select([0])}
    trainer.train()
    expected = {key: whole[f"eval_{key}"] for key in ("rewards/margins", "rewards/accuracies", "logps/chosen")}
    assert_has(windows(trainer)[0], expected)
    a, b = (lines(tmp_path, split=split)[-1] for split in ("eval_a", "eval_b"))
    assert_has(a["metrics"], expected, "eval_a_")
    assert a["metrics"]["eval_a_logps/chosen"] != b["metrics"]["eval_b_logps/chosen"]
    assert a["exactness"]["eval_a_rewards/margins"] == "re-weighted" and "eval_rewards/margins" not in a["metrics"]


def test_online_dpo_is_exact_and_its_reward_functions_can_record(tmp_path):
    def number(number, **_):
        current().mean("number", [float(n) for n in number])
        return [float(n) for n in number]

    parts = {"ref_model": tiny.model(1), "reward_funcs": number}
    trainer = built(OnlineDPOTrainer, OnlineDPOConfig, tmp_path, tiny.prompts(), 4, {"max_new_tokens": 4}, **parts)
    with no_notices():
        trainer.train()
    assert_has(windows(trainer)[0], {"objective/scores": 2, "number": 2})
    assert [lines(tmp_path)[0]["exactness"][key] for key in ("objective/scores", "number")] == ["exact", "exact"]


def test_an_unknown_trl_trainer_gets_true_minima_and_maxima(tmp_path):
    class Future(trl.GRPOTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.scaling = vars(self).pop("scale_rewards")  # so that no adapter knows it

        def __getattr__(self, name):
            if name == "scale_rewards" and self.is_scoring:
                return self.scaling
            raise AttributeError(name)

        is_scoring = False

        def _generate_and_score_completions(self, inputs):
            self.is_scoring = True
            return super()._generate_and_score_completions(inputs)

        def compute_loss(self, model, inputs, *args, **kwargs):
            current().sum("rows", torch.ones(len(inputs["advantages"])))
            return super().compute_loss(model, inputs, *args, **kwargs)

    lengths = iter([10, 100])

    def rollout(prompts, trainer):
        return stock.scripted_rollout(prompts, trainer) | {"completion_ids": [[3] * next(lengths)] * len(prompts)}

    options = {"max_steps": 2, "gradient_accumulation_steps": 2, "extra": {"rollout_func": rollout}}
    trainer = stock.grpo(tmp_path, kind=Future, **options)
    with notices() as heard:
        trainer.train()
    assert len(heard) == 1 and "no adapter for Future" in heard[0]
    assert_has(windows(trainer)[0], {"max_length": 100, "min_length": 10, "mean_length": 55}, "completions/")
    assert windows(trainer)[0]["rows"] == 8 and lines(tmp_path)[0]["exactness"]["reward"] == "re-weighted"


def test_stock_eval_sets_prefixes_and_predict(tmp_path):
    sets = {
        name: Dataset.from_dict({"prompt": ["a:"] * n, "number": [x] * n}) for name, n, x in (("a", 3, 0), ("b", 1, 1))
    }
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 1}
    trainer = stock.grpo(tmp_path, evals=sets, metric_for_best_model="eval_b_reward", **options)
    trainer.train()
    assert trainer.state.best_metric == 1
    assert_has(trainer.evaluate(), {"a_reward": 0, "b_reward": 1, "reward": 0.25}, "eval_")
    renamed = trainer.evaluate(sets["b"], metric_key_prefix="test")
    assert renamed["test_reward"] == 1 and not any(key.startswith("eval") for key in renamed)
    assert trainer.predict(sets["b"]).metrics["test_reward"] == 1
    assert trainer.evaluate(sets["a"])["eval_reward"] == 0


@pytest.mark.trl_latest
def test_sets_that_trl_loops_over_itself_are_pooled(tmp_path):
    trainer = stock.dpo(tmp_path, precompute_ref_log_probs=True)
    evaluated = trainer.evaluate({"a": tiny.pairs().select(range(4)), "b": tiny.pairs().select(range(4, 13))})
    assert_has(evaluated, oracle.dpo(tiny.model(), tiny.model(1), list(trainer.train_dataset)), "eval_")
