"""TRL 0.22.2 to 0.24. `tests/test_stacks.py` runs this with such a release on the path."""

from itertools import chain
from statistics import fmean

import pytest
import trl

import metricsbus
from metricsbus import load_run
from metricsbus.cli import main
from metricsbus.reader import open_run
from tests.stacks import support
from tests.stacks.support import EVAL_PROMPTS, PROMPTS, dpo, finished, grpo, sft, with_and_without
from tests.support import oracle, tiny
from tests.support.runs import assert_has, lines

#: With one full batch in each log and one rank, TRL's own values are right.
_EACH_STEP = {"logging_steps": 1, "learning_rate": 0.05, "max_steps": 4}
_SAMPLED = _EACH_STEP | {"scripted": False}
_WHOLE = _EACH_STEP | {"data": tiny.pairs(24), "evals": tiny.pairs(4)}
OPTIONS = {
    "grpo_clipped": (grpo, _SAMPLED | {"beta": 0.1, "num_iterations": 2, "loss_type": "grpo"}),
    "dpo_cut_at_the_start": (dpo, _WHOLE | {"max_length": 6}),
    "grpo_masked": (grpo, _SAMPLED | {"mask_truncated_completions": True, "scale_rewards": "batch"}),
    "grpo_by_sequence": (grpo, _SAMPLED | {"num_iterations": 2, "importance_sampling_level": "sequence"}),
    "dpo_padding_free": (dpo, _WHOLE | {"padding_free": True}),
    "dpo_last_logits": (dpo, _WHOLE | {"use_logits_to_keep": True, "precompute_ref_log_probs": True}),
    "dpo_ipo": (dpo, _WHOLE | {"loss_type": "ipo"}),
    "dpo_mixed": (dpo, _WHOLE | {"loss_type": ["sigmoid", "hinge", "sft"], "loss_weights": [0.8, 0.4, 1.0]}),
}
ON_TWO_RANKS = list(OPTIONS)[:2]


class OwnRewards(trl.DPOTrainer):
    def dpo_loss(self, *args, **kwargs):
        losses, chosen, rejected = super().dpo_loss(*args, **kwargs)
        return losses, chosen, 2 * rejected


class FusedLoss(trl.DPOTrainer):
    def get_batch_loss_metrics(self, model, batch, train_eval="train"):
        loss = -self.concatenated_forward(model, batch)["chosen_logps"].mean()
        return loss, {"eval_" * (train_eval == "eval") + "rewards/margins": 0.5}


def scenarios(out):
    runs = {
        "grpo": finished(grpo(out / "grpo", {"slice_by": "source"}, beta=0.1, gradient_accumulation_steps=2)),
        "dpo": finished(dpo(out / "dpo", {"slice_by": "source"}, gradient_accumulation_steps=2)),
        "cut": finished(dpo(out / "cut", {}, max_length=12, truncation_mode="keep_start")),
        "sft": finished(sft(out / "sft", {})),
        "own": finished(dpo(out / "own", {}, kind=OwnRewards)),
        "fused": finished(dpo(out / "fused", {}, kind=FusedLoss)),
    }
    for name in OPTIONS if support.rank_count() == 1 else ON_TWO_RANKS:
        runs[name] = with_and_without(OPTIONS[name][0], out / name, **OPTIONS[name][1])
    return runs


@pytest.fixture(scope="module")
def all_runs(tmp_path_factory):
    return support.on_ranks((1, 2), scenarios, tmp_path_factory.mktemp("old"))


@pytest.fixture(params=[1, 2], ids="{} ranks".format)
def runs(request, all_runs):
    return all_runs[request.param]


def assert_exact(line, expected, prefix=""):
    assert_has(line["metrics"], expected, prefix)
    assert {key: line["exactness"][prefix + key] for key in expected} == dict.fromkeys(expected, "exact")


def test_grpo_is_exact_and_keeps_every_rollout(runs):
    out, run = runs[0] / "grpo", runs[1]["grpo"]
    assert run.warned == []
    for split, prefix, prompts in (("train", "", PROMPTS), ("eval", "eval_", EVAL_PROMPTS)):
        groups, line = support.groups_of(prompts), lines(out, split=split)[0]
        expected = support.rollout_values(groups) | support.loss_values(groups, beta=0.1)
        assert_exact(line, expected if prefix else oracle.without(expected, "loss"), prefix)
        of_x = support.rollout_values([group for group in groups if group[0]["row"]["source"] == "x"])
        assert_has(line["metrics"], {f"{key}/by_source/x": of_x[key] for key in ("reward", "reward_std")}, prefix)
        rows = load_run(out, "examples", splits=split)
        assert support.stored_rollouts(rows) == support.rollout_rows(groups)
        assert rows.kl.notna().all() and set(rows.groupby("group").size()) == {2}
    made = [one for group in support.groups_of(PROMPTS) for one in group]
    assert None in [one["total"] for one in made]
    logged = lines(out)[0]["metrics"]
    assert logged["num_tokens"] == sum(len(one["prompt"]) + len(one["ids"]) for one in made)
    assert logged["time/generate"] > 0


@pytest.mark.parametrize(("name", "max_length"), [("dpo", 99), ("cut", 12)])
def test_dpo_is_exact_and_keeps_every_pair(runs, name, max_length):
    out, expected = runs[0] / name, support.pair_values(max_length)
    assert runs[1][name].warned == []
    assert_exact(lines(out, split="train")[0], oracle.without(expected, "loss"))
    assert_exact(lines(out, split="eval")[0], expected, "eval_")
    texts = sorted(
        (pair["prompt"], *(pair[side][: max_length - len(pair["prompt"])] for side in ("chosen", "rejected")))
        for pair in tiny.pairs()
    )
    for split in ("train", "eval"):
        rows = load_run(out, "examples", splits=split)
        assert sorted(zip(rows.prompt, rows.chosen, rows.rejected, strict=True)) == texts
        assert rows.margin.mean() == pytest.approx(expected["rewards/margins"], abs=1e-6)
        log_ratios = rows.kl * (rows.chosen_length + rows.rejected_length)
        assert list(0.1 * log_ratios) == pytest.approx(list(rows.chosen_reward + rows.rejected_reward), abs=1e-5)


def test_sft_has_its_rows_and_an_exact_loss(runs):
    out = runs[0] / "sft"
    assert runs[1]["sft"].warned == [] and len(load_run(out, "examples", splits="train")) == 13
    line = lines(out, split="eval")[0]
    assert_exact(line, {"loss": fmean(chain(*support.text_losses()))}, "eval_")
    assert line["exactness"]["eval_entropy"] == "re-weighted"


@pytest.mark.parametrize(("ranks", "name"), [(1, name) for name in OPTIONS] + [(2, name) for name in ON_TWO_RANKS])
def test_the_bus_changes_no_weight_and_no_right_value(all_runs, ranks, name):
    run = all_runs[ranks][1][name]
    assert run.warned == [] and run.weights == run.stock.weights != support.weights(tiny.model())
    for ours, theirs in zip(run.logs, run.stock.logs, strict=True):
        assert theirs.keys() <= ours.keys()
        if ranks == 1 and "loss" in theirs:
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-5, abs=1e-5, nan_ok=True)


def test_the_self_check_leaves_a_subclass_its_own_values(runs):
    line, expected = lines(runs[0] / "own")[0], support.pair_values()
    assert any("'rewards/rejected' in its own way" in warning for warning in runs[1]["own"].warned)
    assert line["exactness"]["rewards/rejected"] == "re-weighted"
    assert_exact(line, {key: expected[key] for key in ("rewards/chosen", "logps/rejected")})


def test_a_hidden_loss_gives_one_warning_and_every_pair(runs):
    [warning], line = runs[1]["fused"].warned, lines(runs[0] / "fused")[0]
    assert "cannot follow" in warning
    assert (line["metrics"]["rewards/margins"], line["exactness"]["rewards/margins"]) == (0.5, "re-weighted")
    assert sorted(load_run(runs[0] / "fused", "examples", splits="train").chosen) == sorted(tiny.pairs()["chosen"])


@pytest.mark.parametrize(("name", "kind"), [("grpo", "rollouts"), ("dpo", "pairs")])
def test_the_commands_read_the_run(all_runs, name, kind, tmp_path, capsys):
    out = all_runs[2][0] / name
    run = open_run(out)
    assert (run.kind, run.method, run.ending.state) == (kind, name, "finished")
    rewards = {function: (reward.weight, list(reward.columns)) for function, reward in run.rewards.items()}
    assert rewards == ({"paid": (1.0, ["number"]), "even": (0.5, ["number"])} if name == "grpo" else {})
    problems = {problem["name"] for problem in metricsbus.check(out)["problems"]}
    assert ("reference_differs" in problems) == (name == "dpo")
    assert not main(["explain", str(out)]) and capsys.readouterr().out
    assert not main(["report", str(out), "--output", str(tmp_path / "report.html")])
    assert (tmp_path / "report.html").stat().st_size
