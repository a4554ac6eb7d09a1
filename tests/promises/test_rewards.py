"""What a run says of its rewards while it trains: the alerts, each function's share, and what counts as right."""

import math
import random
import re
from statistics import fmean, stdev

import pytest
from datasets import Dataset

from metricsbus import load_run
from tests.promises.support import alerts, constant, reward
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, windows

WIDE = {"per_device_train_batch_size": 8, "num_generations": 4, "logging_steps": 1}


def odd(ids):
    return float(sum(ids) % 2)


@pytest.mark.parametrize(
    ("missing", "value", "every", "alerted", "gaps"),
    [(range(13, 21), math.nan, 2, 14, [14, 16, 18, 20]), (range(9, 15), None, 1, 9, range(9, 15))],
)
def test_rewards_that_all_go_missing_raise_an_alert_and_leave_a_gap(missing, value, every, alerted, gaps, tmp_path):
    rewards = reward("judge", lambda ids, step: value if step in missing else odd(ids))
    stock.grpo(tmp_path, {}, rewards, max_steps=20, logging_steps=every).train()
    assert alerts(tmp_path)["rewards_missing"][0] == alerted
    curve = load_run(tmp_path).query("key == 'reward'").set_index("step")
    assert list(curve.index) == list(range(every, 21, every))
    assert list(curve.query("count == 0").index) == list(curve[curve.value.isna()].index) == list(gaps)
    assert set(curve.loc[list(gaps)].exactness) == {"trainer"}


def test_an_outage_inside_one_long_window_raises_the_alert(tmp_path):
    rewards = reward("judge", lambda ids, step: math.nan if 9 <= step <= 14 else odd(ids))
    stock.grpo(tmp_path, {}, rewards, max_steps=20, logging_steps=20).train()
    assert "30%" in alerts(tmp_path)["rewards_missing"][1] and lines(tmp_path)[0]["counts"]["reward"] == 28


def test_a_function_that_skips_prompts_that_another_scores_raises_nothing(tmp_path):
    rewards = [constant("other task", None), reward("judge", lambda ids, step: float(ids[0]))]
    stock.grpo(tmp_path, {}, rewards, max_steps=6, **WIDE).train()
    assert not alerts(tmp_path)


@pytest.mark.parametrize(("before", "after", "collapses"), [(0.9, 0.05, True), (0.9, 0.7, False), (0.1, 0.9, False)])
def test_a_reward_that_collapses_raises_an_alert_and_one_that_dips_does_not(before, after, collapses, tmp_path):
    rng = random.Random(0)
    rewards = reward("judge", lambda ids, step: float(rng.random() < (before if step <= 8 else after)))
    stock.grpo(tmp_path, {}, rewards, max_steps=13, **WIDE | {"per_device_train_batch_size": 16}).train()
    assert alerts(tmp_path).get("reward_collapse", [None])[0] == (11 if collapses else None)


@pytest.mark.parametrize("bonus", [3.0, 0.0])
def test_a_model_that_trades_right_answers_for_a_bonus_is_caught(bonus, tmp_path):
    """Real learning. A right answer has no `a` in it, and `style` pays for each `a`."""
    rewards = [
        reward("brevity", lambda ids, step: -0.01 * len(ids)),
        reward("correctness", lambda ids, step: float(2 not in ids)),
        reward("style", lambda ids, step: bonus * ids.count(2)),
    ]
    options = {"extra": {}, "learning_rate": 0.005, "lr_scheduler_type": "constant", "max_completion_length": 4}
    options |= {"per_device_train_batch_size": 32, "max_steps": 20}
    trainer = stock.grpo(tmp_path, {}, rewards, tiny.prompts(8), **WIDE | options)
    trainer.train()
    assert len(windows(trainer)) == 20
    if not bonus:
        assert "correct_falling" not in alerts(tmp_path)
        return
    step, message = alerts(tmp_path)["correct_falling"]
    since = int(re.search(r"since step (\d+)", message)[1])
    assert message.startswith(f"At step {step}, ") and "through 'style'" in message and "'correctness' fell" in message
    then, now = (windows(trainer)[n - 1] for n in (since, step))
    assert then["reward"] < now["reward"] and now["rewards/correctness/mean"] < then["rewards/correctness/mean"] / 2


@pytest.mark.parametrize("biased", [True, False])
def test_a_margin_that_follows_length_raises_an_alert(biased, tmp_path):
    """Real learning. Either the longer answer is always chosen, or the one that starts with `g`."""
    rng, rows = random.Random(0), []
    for _ in range(16):
        one, other = "a" * rng.randint(1, 12), "a" * rng.randint(1, 12)
        chosen, rejected = (f"a{one}", "a") if biased else (f"g{one}", f"h{other}")
        rows.append({"prompt": "c:", "chosen": chosen, "rejected": rejected})
    options = {"learning_rate": 0.01, "max_steps": 10, "logging_steps": 1, "per_device_train_batch_size": 16}
    stock.dpo(tmp_path, data=Dataset.from_list(rows), extra={"ref_model": tiny.model()}, **options).train()
    assert ("longer" in alerts(tmp_path).get("length_bias", (0, ""))[1]) == biased
    assert ("length_bias" in alerts(tmp_path)) == biased


RULES = {
    "first": lambda ids, step: float(ids[0]),
    "short": lambda ids, step: None if len(ids) == 3 else float(len(ids) < 5),
    "flat": lambda ids, step: 2.0,
}
WEIGHTS = {"first": 0.25, "short": -2.0, "flat": 1.0}


def shares_by_definition(data, scaled):
    """Each completion adds weight * (reward - its group's mean reward) * advantage to a function's part."""
    parts = dict.fromkeys(RULES, 0.0)
    for prompt in data["prompt"]:
        group = [stock.scripted(stock.encoded(tiny.tokenizer(), prompt), place) for place in range(3)]
        scores = {name: [rule(ids, 0) for ids in group] for name, rule in RULES.items()}
        totals = [sum(WEIGHTS[name] * (scores[name][n] or 0) for name in RULES) for n in range(3)]
        advantages = [(total - fmean(totals)) / (stdev(totals) + 1e-4 if scaled else 1) for total in totals]
        for name, values in scores.items():
            given = [(value, gain) for value, gain in zip(values, advantages, strict=True) if value is not None]
            parts[name] += sum(WEIGHTS[name] * (r - fmean(r for r, _ in given)) * gain for r, gain in given)
    return {f"rewards/{name}/share": part / sum(parts.values()) for name, part in parts.items()}


def shares(out):
    results = {}
    for scale in ("group", "none"):
        rewards = [reward(name, rule) for name, rule in RULES.items()]
        options = {"num_generations": 3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
        options |= {"per_device_eval_batch_size": 3, "reward_weights": list(WEIGHTS.values()), "scale_rewards": scale}
        trainer = stock.grpo(out, {}, rewards, tiny.prompts(6), tiny.prompts(5, seed=1), logging_steps=99, **options)
        trainer.train()
        results[scale] = windows(trainer)[0], trainer.evaluate()
    return results


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_functions_share_is_its_definition(ranks, tmp_path):
    for scale, (train, evaluated) in run_ranks(ranks, shares, tmp_path)[0].items():
        expected = shares_by_definition(tiny.prompts(6), scale == "group")
        assert expected["rewards/flat/share"] == 0 and 0.05 < expected["rewards/first/share"] < 0.95
        assert_has(train, expected)
        assert_has(evaluated, shares_by_definition(tiny.prompts(5, seed=1), scale == "group"), "eval_")
    assert lines(tmp_path)[0]["exactness"]["rewards/first/share"] == "exact"


@pytest.mark.parametrize(
    ("names", "correct", "says"),
    [
        (["correctness", "format"], None, "correctness"),
        (["judge", "format"], None, "total"),
        (["correctness", "format"], "format", None),
        (["judge"], None, None),
    ],
)
def test_the_rule_for_right_is_said_once_where_it_was_a_guess(names, correct, says, tmp_path, capsys):
    rewards = [reward(name, lambda ids, step: odd(ids)) for name in names]
    trainer = stock.grpo(tmp_path, {"correct": correct}, rewards, max_steps=2, logging_steps=1, eval_strategy="steps")
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    said = [line for line in capsys.readouterr().err.splitlines() if "correct=" in line]
    assert len(said) == (says is not None) and all(says in line for line in said)
