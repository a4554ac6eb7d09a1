"""Each trainer that has a table, around the tiny model, and what its stored rows must add up to."""

import zlib
from math import expm1
from statistics import fmean

import numpy as np
import pytest

from metricsbus import MetricsBus, load_run
from tests.promises import trainers as recipes
from tests.support import oracle, tiny
from tests.support.runs import lines, no_notices

STOCK = ("dpo", "kto", "reward", "sft", "grpo", "rloo", "online_dpo")
BUNDLED = ("bundled dpo", "bundled grpo", "bundled online_dpo")
#: Neither fills its last batch, on one rank or two.
TRAIN_ROWS, EVAL_ROWS = 7, 5
TOKENIZER, _MODELS = tiny.tokenizer(), (tiny.model(), tiny.model(1))


class Witness:
    """A reward function that pays each completion a number of its own, by which its row can be found again."""

    __name__ = "witness"

    def __init__(self):
        #: The prompt, the token ids, the reward and the next step, for each completion.
        self.seen = []

    def __call__(self, prompts, completion_ids, trainer_state=None, **_):
        ids = [[int(token) for token in own] for own in completion_ids]
        rewards = [zlib.crc32(repr(one).encode()) % 2**22 / 2**22 for one in zip(prompts, ids, strict=True)]
        step = trainer_state and trainer_state.global_step + 1
        self.seen += [(*one, step) for one in zip(prompts, ids, rewards, strict=True)]
        return rewards


def method_of(name):
    return name.removeprefix("bundled ")


def build(name, out, bus, rewards=None, **config):
    """With a learning rate of 0, the policy is `tiny.model()` throughout. Its reference is `tiny.model(1)`."""
    recipe = recipes.RECIPES[method_of(name)]
    data = recipe.rows(TRAIN_ROWS, 0), recipe.rows(EVAL_ROWS, 1)
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    config = sizes | {"learning_rate": 0.0, "num_train_epochs": 2, "logging_steps": 1} | config
    if name in BUNDLED:
        recipe = recipes.Recipe(**vars(recipe) | {"module": "metricsbus.trainers"})
    trainer = recipes.build(recipe, recipe.trainer_class(), out, *data, rewards or Witness(), **config)
    if recipe.rewarded and trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(tiny.model(1).state_dict())
    trainer.add_callback(MetricsBus(**bus))
    return trainer


def token_values(prompt, completion):
    """The policy's and the reference's, for each token."""
    return [oracle.token_values(model, TOKENIZER(prompt)["input_ids"], completion) for model in _MODELS]


def kl_of(name, prompt, completion):
    """RLOO's is the log-ratio, and GRPO's is k3."""
    gaps = [ours["logp"] - theirs["logp"] for ours, theirs in zip(*token_values(prompt, completion), strict=True)]
    return fmean(gaps) if "rloo" in name else fmean(expm1(-gap) + gap for gap in gaps)


def examples(out, **wanted):
    """A run's rows, which must be all of them."""
    with no_notices():
        return load_run(out, "examples", **wanted)


def means(method, rows):
    """What a window that has these rows must have logged."""

    def by_token(name, lengths):
        return np.average(rows[name], weights=lengths)

    if method in ("grpo", "rloo"):
        found = {"reward": rows.reward.mean(), "completions/mean_length": rows.length.mean()}
        return found | {name: by_token(name, rows.length) for name in ("kl", "entropy")}
    if method == "sft":
        return {"entropy": by_token("entropy", rows.length)}
    if method == "kto":
        sides = {"rewards/chosen": rows[rows.label], "rewards/rejected": rows[~rows.label]}
        found = {key: side.reward.mean() for key, side in sides.items() if len(side)}
        return found | {"entropy": by_token("entropy", rows.length)}
    if method == "reward":
        return {"margin": rows.margin.mean(), "accuracy": (rows.margin > 0).mean()}
    found = {"rewards/chosen": rows.chosen_reward.mean(), "rewards/margins": rows.margin.mean()}
    if method == "dpo":
        found["entropy"] = by_token("entropy", rows.chosen_length + rows.rejected_length)
    return found


def assert_rows_give_the_logs(method, out):
    rows, counted, logged_up_to = examples(out), 0, 0
    for log in lines(out):
        own, prefix = rows[rows.split == log["split"]], ""
        if log["split"] != "train":
            own, prefix = own[own.evaluation == log["evaluation"]], f"{log['split']}_"
            assert set(own.step) == {log["step"]}
        elif "loss" in log["metrics"]:
            own, logged_up_to = own[(logged_up_to < own.step) & (own.step <= log["step"])], log["step"]
        else:
            continue
        expected, counted = means(method, own), counted + len(own)
        assert {key: log["metrics"][prefix + key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert counted == len(rows) > 0
