import json
import math
import re

import numpy as np
import pytest
from scipy import stats

from metricsbus.analysis.compare import compare
from tests.analysis import simulated
from tests.analysis.made import example, group, pair, printed, refused, run_of


def evaluated(rewards, step=5, split="eval", **cells):
    return [group(prompt, step, values, split, **cells) for prompt, values in rewards.items()]


def test_the_difference_is_a_paired_t_test_on_prompt_means(tmp_path, capsys):
    random = np.random.default_rng(0)
    a, b = ({f"p{n}": random.normal(n, 1, random.integers(1, 5)).tolist() for n in range(30)} for _ in "ab")
    run_of(tmp_path / "a", evaluated(a | {"only in a": [9.0], "unscored": [None], "also": [1.0]}))
    run_of(tmp_path / "b", evaluated(b | {"unscored": [1.0], "p0": [*b["p0"], math.nan, math.inf, None]})[::-1])
    result = json.loads(printed(capsys, "compare", tmp_path / "a", tmp_path / "b", "--json"))
    assert result == compare(tmp_path / "a", tmp_path / "b")

    means_a, means_b = (np.array([np.mean(values) for values in side.values()]) for side in (a, b))
    expected = {"difference": np.mean(means_b - means_a), "stderr": stats.sem(means_b - means_a), "prompts": 30}
    expected |= dict(zip(("low", "high"), stats.ttest_rel(means_b, means_a).confidence_interval(), strict=True))
    expected |= {"better": sum(means_b > means_a), "worse": sum(means_b < means_a)}
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-9)
    assert (result["metric"], result["a"]["unmatched"], result["b"]["unmatched"]) == ("reward", 3, 1)
    screen = printed(capsys, "compare", tmp_path / "a", tmp_path / "b")
    assert "3 prompts of A and 1 of B" in screen and "variance between training seeds" in screen


@pytest.mark.parametrize(("prompts", "completions"), [(5, 4), (10, 1), (10, 8), (30, 1), (30, 4), (500, 1), (500, 16)])
def test_the_interval_covers_the_truth(prompts, completions):
    assert 0.93 <= simulated.coverage(prompts, completions, trials=4000) <= 0.97


@pytest.mark.slow
def test_coverage_from_stored_completions_with_a_trial_in_each_slice(tmp_path):
    random, shape = np.random.default_rng(0), (1000, 15)
    for name, chances in zip("ab", simulated.chances(random, shape), strict=True):
        outcomes = (random.random((*shape, 4)) < chances[..., None]).astype(float)
        made = (group(str(at), 1, outcomes[at].tolist(), "eval", slice=str(at[0])) for at in np.ndindex(shape))
        run_of(tmp_path / name, made)
    truth, slices = simulated.true_difference(), compare(tmp_path / "a", tmp_path / "b")["slices"]
    assert len(slices) == 1000 and 0.93 <= np.mean([row["low"] <= truth <= row["high"] for row in slices]) <= 0.97


def test_it_takes_the_last_evaluation_or_the_step_given(tmp_path, capsys):
    made = evaluated({"p": [0], "q": [0]}, 0) + evaluated({"p": [9], "q": [9], "r": [9]}, 10, evaluation="z")
    made += evaluated({"p": [1], "q": [3]}, 10, evaluation="a") + evaluated({"p": [7]}, 20, "train")
    run = run_of(tmp_path / "lr@3", made + evaluated({"p": [5]}, 0, "eval_b") + evaluated({"p": [4]}, 10, "eval_b"))
    result = compare(f"{tmp_path}/lr@3@0", tmp_path / "lr@3")
    assert (result["difference"], result["a"]["step"], result["b"]["step"], result["b"]["unmatched"]) == (2, 0, 10, 0)
    assert "eval_b" in result["notes"][0]
    other = compare((run.folder, 0), run.folder, split="eval_b")
    assert (other["difference"], other["low"], other["worse"]) == (-1, None, 1)
    assert "only at: 0, 10" in refused(capsys, "compare", f"{tmp_path}/lr@3@5", tmp_path / "lr@3")
    assert "too few" in printed(capsys, "compare", f"{tmp_path}/lr@3@0", tmp_path / "lr@3", "--split", "eval_b")


def test_training_takes_each_prompts_last_round_and_never_one_round_twice(tmp_path):
    made = [group("p", 1, [9, 9]), group("p", [2, 3], [0, 2]), group("once", 2, [5]), group("p", 4, [4, 4])]
    run = run_of(tmp_path, made)
    result = compare((run.folder, 2), run.folder)
    assert (result["split"], result["prompts"], result["difference"], result["a"]["unmatched"]) == ("train", 1, 3, 1)


def test_flipped_prompts_show_both_answers_and_rounding_flips_none(tmp_path, capsys):
    run_of(tmp_path / "a", evaluated({"up\x1b": [1, 0], "down": [0, 3], "same": [0.1, 0.2, 0.3], "slight": [0]}))
    run_of(tmp_path / "b", evaluated({"up\x1b": [1, 2], "down": [1, 0], "same": [0.2], "slight": [0.1]}, 7))
    result = compare(tmp_path / "a", tmp_path / "b", limit=1)
    shown = [(row["prompt"], row["better"], row["a"]["answer"], row["b"]["answer"]) for row in result["flipped"]]
    assert shown == [("up\x1b", True, "paid 0 at 5", "paid 2 at 7"), ("down", False, "paid 3 at 5", "paid 0 at 7")]
    assert (result["better"], result["worse"]) == (2, 1)
    screen = printed(capsys, "compare", tmp_path / "a", tmp_path / "b")
    assert re.search(r"up\\x1b\n +A  0.500  paid 0 at 5\n +B  1.500  paid 2 at 7", screen)


def test_only_the_slice_that_moved_is_named(tmp_path, capsys):
    random = np.random.default_rng(0)
    for name in "ab":
        made = [
            group(f"{label} {n}", 1, [random.normal() + 2 * (name == "b" and label == 7)], "eval", topic=f"t{label}")
            for label in range(40)
            for n in range(25)
        ]
        run_of(tmp_path / name, made + [group(n, 1, [float(name == "b")], "eval", topic="tiny") for n in "xy"])
    slices = compare(tmp_path / "a", tmp_path / "b", slice_by="topic")["slices"]
    assert [row["slice"] for row in slices if row["moved"]] == ["t7"]
    assert "moved: 1 of 41" in printed(capsys, "compare", tmp_path / "a", tmp_path / "b", "--slice-by", "topic")


def test_pairs_compare_by_accuracy_and_a_lower_loss_is_better(tmp_path):
    run = run_of(tmp_path / "dpo", [pair(p, step, m, "eval") for p, step, m in [("p", 1, -1.0), ("p", 2, 5.0)]])
    result = compare((run.folder, 1), run.folder)
    (flipped,) = result["flipped"]
    assert (result["metric"], result["difference"]) == ("accuracy", 1)
    assert (flipped["a"]["answer"], flipped["b"]["answer"]) == ("bad", "good")
    assert compare((run.folder, 1), run.folder, metric="margin")["difference"] == 6
    run = run_of(tmp_path / "sft", [[example("p", step, "eval", loss=3.0 - step)] for step in (1, 2)])
    assert {"metric": "loss", "difference": -1, "better": 1}.items() <= compare((run.folder, 1), run.folder).items()
    made = [[example("p", step, "eval", reward=1.5 - step, label=False)] for step in (1, 2)]
    run = run_of(tmp_path / "kto", made, method="kto")
    assert {"metric": "accuracy", "better": 1}.items() <= compare((run.folder, 1), run.folder).items()


def test_metrics_by_name_and_how_the_configs_differ(tmp_path):
    for name, value in (("a", 1.0), ("b", 3.0)):
        made = evaluated({"p": [0]}, **{"rewards/format": value, 'a "b"; --': -value})
        args = {"learning_rate": value, "seed": 0, "output_dir": name}
        run_of(tmp_path / name, made, args=args, reward_weights={"format": value})
    runs = tmp_path / "a", tmp_path / "b"
    assert [compare(*runs, metric=name)["difference"] for name in ("format", "rewards/format", 'a "b"; --')] == [
        2,
        2,
        -2,
    ]
    result = compare(*runs)
    assert result["config"] == [{"key": key, "a": 1, "b": 3} for key in ("args.learning_rate", "reward_weights.format")]
    assert any("add up their rewards differently" in note for note in result["notes"])


def test_nothing_in_common_is_an_error_that_says_why(tmp_path, capsys):
    run_of(tmp_path / "a", evaluated({"p": [1]}))
    run_of(tmp_path / "b", evaluated({"q": [1]}))
    run_of(tmp_path / "c", evaluated({"p": [1]}, split="train"))
    run_of(tmp_path / "d", [pair("p", 1, 1.0, "eval")])
    for other, options, cause in [
        ("b", [], "no prompts in common"),
        ("c", [], "A has eval, and B has train"),
        ("d", [], "no default metric in common"),
        ("a", ["--metric", "nope"], "--metric to one of: reward, correct"),
        ("a", ["--slice-by", "nope"], "no column 'nope'"),
        ("missing@3", [], "no metricsbus record"),
    ]:
        assert cause in refused(capsys, "compare", tmp_path / "a", tmp_path / other, *options)
