"""What the reader says of records that did not write their meaning down, and of rewards that define no right answer."""

from pathlib import Path

import pytest

from metricsbus import load_run
from metricsbus.common.entry import Entry
from metricsbus.reader import open_run
from metricsbus.store.facts import CorrectRule, Facts
from metricsbus.store.folder import FORMAT
from metricsbus.store.write_run import write_run
from tests.analysis.made import example, group, printed, run_of

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize(("method", "kind"), [("grpo", "rollouts"), ("dpo", "pairs")])
def test_a_released_record_gets_its_kind(version, method, kind):
    run = open_run(FORMATS / version / method)
    assert (run.method, run.kind) == (method, kind)


def test_a_column_called_margin_does_not_make_pairs(tmp_path):
    run = run_of(tmp_path, [[example("p", 1, "train", margin=1.0, chosen_reward=2.0, group=3, loss=0.5)]], method="sft")
    with run.examples() as examples:
        assert run.kind == "supervised" and not any(map(examples.ours, ("margin", "group")))
        assert examples.rows(f"SELECT {examples.is_right} AS a, {examples.score} AS b FROM examples") == [
            {"a": None, "b": 0.5}
        ]


def test_format_2_filed_an_evaluation_under_train_and_did_not_say_that_it_reloaded_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr("metricsbus.store.rows.FORMAT", 2)
    rows = [*group("p", 6, [1.0]), *group("p", 6, [0.0], "eval", "a-1")]
    rows.append(type(rows[0])(**vars(rows[0]) | {"evaluation": "a-2"}))
    logs = [
        (Entry(step=6, split="eval", time=0), "a-1"),
        Entry(step=6, split="train", time=1, metrics={"train_runtime": 1.0}),
        (Entry(step=6, split="train", time=2), "a-2"),
    ]
    run = open_run(write_run(tmp_path, {"args": {"load_best_model_at_end": True}}, logs, rows))
    assert [(one.split, one.model_step) for one in run.evaluations.values()] == [("eval", 6), ("train_eval", None)]
    assert list(load_run(tmp_path, "examples").split) == ["train", "eval", "train_eval"]
    assert run.ending.state == "finished"


@pytest.mark.parametrize(
    ("rewards", "chosen", "defined"),
    [([0, 1], False, True), ([-1, 2], False, True), ([0, 0], False, True), ([0.1, 1], False, False)]
    + [([0, 0.5, 1], chosen, chosen) for chosen in (False, True)],
)
def test_a_guess_defines_right_only_if_the_reward_is_a_mark(rewards, chosen, defined, tmp_path, capsys):
    facts = Facts(FORMAT, kind="rollouts", correct=CorrectRule(chosen=chosen))
    write_run(tmp_path, {}, [], group("p", 1, list(map(float, rewards))), facts)
    screen = printed(capsys, "prompts", tmp_path)
    assert ("nothing defines a right answer" not in screen) == defined
    assert defined or "solved" not in screen


def test_prompts_that_share_a_long_template_are_told_apart(tmp_path, capsys):
    run_of(tmp_path, [group(f"{'Think it through. ' * 30}Question {n}?{' Be brief.' * 30}", 1, [0.0]) for n in "ABC"])
    screen = printed(capsys, "prompts", tmp_path)
    assert all(f"{n}?" in screen for n in "ABC")
