"""Every command and every question of the viewer, on every trainer and an import, held against the trainer's logs."""

import json
import math

import pytest

from metricsbus import MetricsBus, load_run
from metricsbus.cli import main
from metricsbus.reader import open_run
from metricsbus.viewer.findings import findings_of
from metricsbus.viewer.run_data import open_runs
from metricsbus.viewer.server import Answers
from tests.analysis import sources
from tests.analysis.made import printed
from tests.promises import trainers as stock
from tests.support import tiny
from tests.support.runs import notices

pytestmark = pytest.mark.trl_latest

KINDS = {
    "rollouts": ("grpo", "rloo", "gmpo", "bundled GRPO", "import"),
    "pairs": ("dpo", "bema", "reward", "online_dpo", "bundled DPO", "bundled OnlineDPO"),
    "unpaired": ("kto",),
    "supervised": ("sft",),
}
NAMES = [*stock.RECIPES, "bundled DPO", "bundled GRPO", "bundled OnlineDPO", "import"]
QUICK = ("rloo", "online_dpo", "sft", "orpo", "bundled DPO", "import")
#: For each kind, the cell whose mean over a step's examples is logged, and that key as each trainer spells it.
LOGGED = {"rollouts": ("reward", ["reward"]), "pairs": ("margin", ["rewards/margins", "margin"])}
STEPS = 4


def length(completion_ids, **_):
    return [float((len(ids) + sum(ids)) % 2) for ids in completion_ids]


def trained(name, out):
    """The trainer's own history."""
    config = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "learning_rate": 1e-3}
    config |= {"max_steps": STEPS, "logging_steps": 1, "eval_steps": 2}
    if name == "import":
        history = sources.trl_run(
            out / "trl", [length], data=tiny.prompts(2), shuffle_dataset=False, max_steps=STEPS
        ).state.log_history
        assert main(["import", str(out / "trl"), "--output", str(out)]) == 0
        return history
    if name.startswith("bundled"):
        from tests.trainers import support

        kind = name.split()[1]
        more = {"eval_dataset": support.data(kind, 4)} | ({} if kind == "DPO" else {"reward_funcs": length})
        trainer = support.build(kind, out, config | {"eval_strategy": "steps"}, **more)
    else:
        recipe = stock.RECIPES[name]
        config["eval_strategy"] = "steps" if recipe.evaluates else "no"
        rows = recipe.rows(4, 0), recipe.rows(4, 100)
        trainer = stock.build(recipe, recipe.trainer_class(), out, *rows, [length], **config)
    trainer.add_callback(MetricsBus())
    with notices():
        trainer.train()
    return trainer.state.log_history


def answer(capsys, *arguments):
    capsys.readouterr()
    status, output = main(list(map(str, arguments))), capsys.readouterr()
    return status, output.out + output.err


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_every_reader_agrees_with_the_logs(name, tmp_path, capsys):
    history = trained(name, out := tmp_path / "run")
    run, kind = open_run(out), next((kind for kind, names in KINDS.items() if name in names), "other")
    assert run.kind == kind and run.ending.state == ("unknown" if name == "import" else "finished")
    evaluated = [log["step"] for log in history if "eval_loss" in log]
    assert [(one.split, one.model_step) for one in run.evaluations.values()] == [("eval", step) for step in evaluated]
    cell, keys = LOGGED.get(kind, (None, ["loss"]))
    key = next(key for key in keys if any(key in log for log in history))
    curve = {log["step"]: log[key] for log in history if key in log}
    assert list(curve) == list(range(1, STEPS + 1))
    expected = pytest.approx(curve, abs=1e-5)

    metrics = load_run(out, splits="train").query("key == @key")
    assert dict(zip(metrics.step, metrics.value, strict=True)) == expected
    status, text = answer(capsys, "check", out, "--json")
    assert status == 3 * bool(json.loads(text)["problems"]) and json.loads(text)["step"] == STEPS
    explained = json.loads(printed(capsys, "explain", out, "--json"))
    assert explained["check"] == json.loads(text)
    assert run.name in printed(capsys, "explain", out) and run.name in answer(capsys, "check", out)[1]
    headline = {row["key"]: (row["early"], row["late"]) for row in explained["numbers"] if row["split"] == "train"}
    assert ("objective/scores" if run.method == "online_dpo" else key) in headline
    for shown, ends in headline.items():
        logged = [log[shown] for log in history if shown in log]
        assert ends == pytest.approx((logged[0], logged[-1]), abs=1e-5), shown
    printed(capsys, "report", out, "--output", tmp_path / "report.html")

    viewer = Answers(open_runs([out]))

    def ask(question, **details):
        return json.loads(json.dumps(viewer.to(question, json.dumps({"run": 0} | details)), allow_nan=False))

    summary = ask("summary")
    assert summary["lastStep"] == STEPS and len(ask("runs")) == 1 and findings_of(run.folder)["step"] == STEPS
    assert all(ask("curves", key=chart["key"]) for chart in summary["charts"])
    assert all(ask("histograms", **histogram)["logs"] for histogram in summary["histograms"])
    [line] = [line for line in ask("curves", key=key) if line["split"] == "train"]
    assert dict(zip(line["x"], line["y"], strict=True)) == expected
    if kind == "other":
        for command in (
            ["prompts", out],
            ["compare", out, out],
            ["rescore", out, "--reward", "a", "--output", out / "2"],
        ):
            status, text = answer(capsys, *command)
            assert status == 1 and text.startswith("metricsbus: ")
        return

    examples = load_run(out, "examples", splits="train")
    assert ask("examples", table="examples", splits=["train"], whole=True)["total"] == len(examples) > 0
    assert sum(row["count"] for row in ask("table")["steps"]) == len(load_run(out, "examples"))
    assert ask("examples", table="samples", whole=True)["total"] == len(load_run(out, "samples"))
    assert (
        ask("prompt_map", split="train")["total"] == len(ask("prompts", split="train")) == examples.prompt_id.nunique()
    )
    compared = json.loads(printed(capsys, "compare", f"{out}@2", out, "--json"))
    on_the_page = viewer.to("comparison", json.dumps({"a": [0], "b": [0], "step_a": 2}))
    assert on_the_page["difference"] == compared["difference"] and math.isfinite(compared["difference"])
    if cell is None:
        assert "marked right or wrong" in answer(capsys, "prompts", out)[1]
        return

    assert examples.groupby("step")[cell].mean().to_dict() == expected
    tally = ask("tally", table="examples", splits=["train"])
    assert {row["step"]: row["score"] for row in tally} == expected
    right = (examples[cell] > 0).mean()
    assert load_run(out, "prompts", splits="train").right.sum() == right * len(examples)
    assert f"{right:.1%}" in printed(capsys, "prompts", out)
    if kind == "rollouts":
        if evaluated:
            first, last = (log["eval_reward"] for log in history if "eval_reward" in log)
            assert compared["difference"] == pytest.approx(last - first, abs=1e-5)
        printed(capsys, "rescore", out, "--reward", "length=2", "--output", tmp_path / "doubled")
        doubled = load_run(tmp_path / "doubled", splits="train").query("key == 'reward'")
        assert dict(zip(doubled.step, doubled.value / 2, strict=True)) == expected
