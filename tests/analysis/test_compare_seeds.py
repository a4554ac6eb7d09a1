"""`compare` over seeds, and what it says when its headline could mislead."""

import json
import re

import numpy as np
import pytest
from scipy import stats

from metricsbus import load_run
from metricsbus.analysis.compare import compare
from metricsbus.analysis.compare.intervals import interval
from metricsbus.cli import main
from tests.analysis import simulated
from tests.analysis.made import group, printed, refused, run_of
from tests.support import stock, tiny


def runs(folder, table, first_seed=0, **args):
    """A run for each row of rewards."""
    paths = [folder.with_name(f"{folder.name}{number}") for number in range(len(table))]
    for seed, (path, row) in enumerate(zip(paths, table, strict=True), first_seed):
        made = [group(f"p{n}", 5, [float(reward)], "eval") for n, reward in enumerate(row)]
        run_of(path, made, args={"seed": seed, "output_dir": str(path)} | args)
    return paths


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize(
    ("prompts", "completions", "luck"),
    [(30, 1, (0, 0)), (60, 4, (0.2, 0.2)), (100, 8, (0.6, 0.6)), (60, 4, (0.05, 0.5))],
)
def test_the_interval_covers_the_truth_over_seeds_and_prompts(seeds, prompts, completions, luck):
    assert 0.93 <= simulated.coverage_over_seeds((seeds, seeds), prompts, completions, luck, trials=1500) <= 0.98


def test_seeds_alone_give_welchs_interval_and_prompts_alone_students():
    random = np.random.default_rng(0)
    ease, a, b = random.normal(size=40), random.normal(0, 1, 3), random.normal(1, 3, 5)
    found = interval(a[:, None] + ease, b[:, None] + ease)
    assert (found.low, found.high) == pytest.approx(stats.ttest_ind(b, a, equal_var=False).confidence_interval())
    other = random.normal(size=40)
    found = interval(np.tile(ease, (3, 1)), np.tile(other, (4, 1)))
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(other, ease).confidence_interval())


def test_a_lucky_seed_wins_alone_but_not_among_its_fellows(tmp_path, capsys):
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 3, 50))
    tables = noise + np.array([[0.3, 0.5, 0.7], [0.8, 0.3, 0.55]])[..., None]
    a, b = runs(tmp_path / "a", tables[0], learning_rate=1), runs(tmp_path / "b", tables[1], 3, learning_rate=2)
    assert compare(a[0], b[0])["low"] > 0.4
    result = json.loads(printed(capsys, "compare", *a, "--vs", *b, "--json"))
    assert result == compare(a, tuple(b)) and result["low"] < 0 < result["high"]
    assert result["difference"] == pytest.approx(tables[1].mean() - tables[0].mean())
    assert [run["mean"] for side in "ab" for run in result[side]["runs"]] == pytest.approx(tables.mean(2).flatten())
    assert result["enough_seeds"] and not result["warnings"]
    assert result["config"] == [{"key": "args.learning_rate", "a": 1, "b": 2}]
    screen = printed(capsys, "compare", *a, "--vs", *b)
    assert re.search(rf"B2 +b1 +step 5, seed 4 +{tables[1, 1].mean():.3f}", screen) and "includes 0" in screen


def test_it_says_when_the_seeds_are_too_few_or_are_not_all_that_differs(tmp_path, capsys):
    table = np.random.default_rng(0).random((2, 8))
    a, b = runs(tmp_path / "a", table, beta=0), runs(tmp_path / "b", table, beta=0)
    b += runs(tmp_path / "c", table[:1, :6], beta=0.1)
    result = compare(a, b)
    assert not result["enough_seeds"] and (result["prompts"], result["b"]["unmatched"]) == (6, 2)
    assert result["b"]["differ_in"] == [{"key": "args.beta", "values": [0, 0, 0.1]}] and not result["a"]["differ_in"]
    screen = printed(capsys, "compare", *a, "--vs", *b)
    for said in ("Too few seeds", "B differ in more than their seed: args.beta", "B share the seed 0"):
        assert re.search(f"Warning: .*{said}", screen)
    assert "leaves out the variance between A's" in printed(capsys, "compare", a[0], "--vs", *b)
    assert "more than once" in refused(capsys, "compare", a[0], a[0] / "metricsbus", "--vs", *b)
    assert "B minus A" in printed(capsys, "compare", a[0], "--limit", 0, b[0])
    for wrong in (a[:1], b):
        with pytest.raises(SystemExit, match="2"):
            main(["compare", *map(str, wrong)])


def test_a_gamed_run_does_not_look_like_the_winner(tmp_path, capsys):
    for name, solved, padded in (("sound", 30, 2), ("gamed", 5, 40)):
        made = []
        for n in range(40):
            parts = {"rewards/accuracy": float(n < solved), "rewards/style": 3.0 * (n < padded)}
            made.append(
                group(
                    f"{'Think hard. ' * 30}Question {n}. {'Be brief. ' * 30}", 5, [sum(parts.values())], "eval", **parts
                )
            )
            made[-1][0].cells["correct"] = n < solved
        run_of(tmp_path / name, made, correct="accuracy", reward_weights={"accuracy": 1.0, "style": 1.0})
    result = compare(tmp_path / "sound", tmp_path / "gamed")
    assert {row["metric"]: (row["a"], row["b"]) for row in result["rewards"]} == {
        "reward": (0.9, 3.125),
        "correct": (0.75, 0.125),
        "rewards/accuracy": (0.75, 0.125),
        "rewards/style": (0.15, 3.0),
    }
    screen = printed(capsys, "compare", tmp_path / "sound", tmp_path / "gamed")
    assert "Warning: B has the higher total, but is right less often than A: 0.125 against 0.750." in screen
    assert re.search(r"correct +0.750 +0.125 +-0.625", screen)
    assert len(set(re.findall(r"Question \d+", screen))) == len(result["flipped"]) == 3
    assert "A has the higher total, but is right less" in compare(tmp_path / "gamed", tmp_path / "sound")["warnings"][0]


def test_other_reward_code_or_another_eval_set_makes_the_totals_incomparable(tmp_path, capsys):
    def accuracy(completions, **_):
        return [float("a" in text) for text in completions]

    def style(completions, **_):
        return [len(text) / 10 for text in completions]

    def generous(completions, **_):
        return [len(text) / 5 for text in completions]

    generous.__name__ = "style"
    setups = {"a": (style, 6), "same": (style, 6), "code": (generous, 6), "set": (style, 4)}
    for name, (function, count) in setups.items():
        stock.grpo(tmp_path / name, rewards=[accuracy, function], evals=tiny.prompts(count)).evaluate()
    same, code, other_set = (compare(tmp_path / "a", tmp_path / name) for name in list(setups)[1:])
    assert same["comparable"] and not same["config"] and not same["warnings"]
    assert [row["key"] for row in code["config"]] == ["reward_code.style"] and not code["comparable"]
    assert [row["metric"] for row in code["rewards"] if row["comparable"]] == ["correct", "rewards/accuracy"]
    assert [row["key"] for row in other_set["config"]] == ["dataset.eval"] and not other_set["comparable"]
    for name, cause in (("code", "reward function style differs"), ("set", "different eval sets")):
        screen = printed(capsys, "compare", tmp_path / "a", tmp_path / name)
        assert cause in screen and "totals are not comparable" in screen and "are the same" not in screen
    assert compare(tmp_path / "a", tmp_path / "code", metric="accuracy")["comparable"]


def test_dpo_on_random_labels_shows_no_gain_over_its_start(tmp_path):
    evaluated = {"eval_on_start": True, "eval_strategy": "epoch", "learning_rate": 0.01}
    stock.dpo(tmp_path, evals=tiny.pairs(80, seed=1), extra={"ref_model": tiny.model()}, **evaluated).train()
    result = compare(f"{tmp_path}@0", tmp_path)
    assert result["a"]["mean"] == 0.5 and result["low"] < 0 < result["high"]
    assert any("tie" in note for note in result["notes"]) and result["flipped"][0]["a"]["answer"] == "(a tie)"


def test_a_step_means_that_steps_model_after_the_best_one_is_reloaded(tmp_path, capsys):
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    # The highest loss counts as best, which is the first checkpoint's.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = stock.dpo(tmp_path, max_steps=6, learning_rate=0.01, **every, **best)
    trainer.train()
    trainer.evaluate()
    logged = load_run(tmp_path, splits="eval")
    at_2, _, at_6, reloaded = logged[logged.key == "rewards/margins"].value
    assert reloaded == pytest.approx(at_2) != at_6
    result = compare(f"{tmp_path}@2", f"{tmp_path}@6", metric="margin")
    assert (result["a"]["mean"], result["b"]["mean"]) == pytest.approx((at_2, at_6), rel=1e-5)
    last = compare(f"{tmp_path}@4", tmp_path, metric="margin")
    assert (last["b"]["step"], last["b"]["mean"]) == (2, pytest.approx(at_2, rel=1e-5))
    assert "reloaded checkpoint of step 2" in printed(capsys, "compare", f"{tmp_path}@4", tmp_path)


def test_a_flat_total_does_not_hide_that_correctness_fell(tmp_path):
    for name, solved in (("sound", 30), ("gamed", 5)):
        made = []
        for n in range(40):
            parts = {"rewards/accuracy": float(n < solved), "rewards/style": float(n >= solved)}
            made.append(group(f"Question {n}", 5, [1.0], "eval", **parts))
            made[-1][0].cells["correct"] = n < solved
        run_of(tmp_path / name, made, correct="accuracy", reward_weights={"accuracy": 1.0, "style": 1.0})
    warnings = compare(tmp_path / "sound", tmp_path / "gamed")["warnings"]
    assert warnings == ["The total hides that B is right less often than A: 0.125 against 0.750."]
    assert compare(tmp_path / "sound", tmp_path / "sound")["warnings"] == []


def test_a_run_that_saw_each_prompt_once_is_told_why_its_steps_cannot_be_compared(tmp_path):
    run_of(tmp_path, [group(f"p{step}", step, [0.0, 1.0]) for step in (1, 2, 3)])
    with pytest.raises(ValueError, match="none came up again between steps 2 and 3"):
        compare((tmp_path, 2), tmp_path)
