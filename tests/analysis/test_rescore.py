"""`rescore` on small made runs, whose right answers can be worked out by hand."""

import asyncio
import json
import random
import re
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from datasets import Dataset

from metricsbus import load_run, rescore
from metricsbus.cli import main
from metricsbus.reader import open_run
from metricsbus.text.content import content_of
from tests.analysis.made import example, pair, printed, refused, run_of

CONFIG = {"method": "grpo", "keep": "text", "args": {"scale_rewards": "group"}, "correct": "accuracy"}


def standardised(totals):
    return [(total - statistics.fmean(totals)) / (statistics.stdev(totals) + 1e-4) for total in totals]


def make(path, groups, per_step=2, split="train", **config):
    """`groups` has each prompt's completions. `accuracy` pays for "yes", and `style` half a point for each "wow"."""
    made = []
    for number, (prompt, texts) in enumerate(groups.items()):
        parts = [
            {"rewards/accuracy": float("yes" in str(t)), "rewards/style": float(str(t).count("wow"))} for t in texts
        ]
        totals = [part["rewards/accuracy"] + part["rewards/style"] / 2 for part in parts]
        for text, part, total, advantage in zip(texts, parts, totals, standardised(totals), strict=True):
            cells = {"completion": text and content_of(text, str, generated=True), "group": number, "length": 3}
            cells |= {"reward": total, **part, "advantage": advantage, "correct": "yes" in str(text)}
            made.append([example(prompt, 1 + number // per_step, split, row=number, **cells)])
    run_of(path, made, **CONFIG | {"reward_weights": {"accuracy": 1.0, "style": 0.5}} | config)
    return path


def many(count):
    return {f"p{n}": [f"yes {n}", f"no {n}"] for n in range(count)}


def length(completions, **_):
    return [len(text) for text in completions]


def test_the_screen_counts_the_groups_that_change_and_shows_who_gains(tmp_path, capsys):
    groups = {
        "same": ["yes", "no"],
        "flips": ["yes", "wow wow wow", "no"],
        "loses": ["wow", "no"],
        "gains": ["yes", "wow wow"],
        "flat": ["no", "no"],
    }
    run = make(tmp_path / "a", groups)
    result = json.loads(printed(capsys, "rescore", run, "--reward", "accuracy=2", "--output", tmp_path / "b", "--json"))
    assert result | {"output": ""} == rescore(run, [("accuracy", 2)], tmp_path / "c") | {"output": ""}
    counts = {"groups": 5, "ranked_differently": 3, "gained_signal": 1, "lost_signal": 1, "without_signal": 2}
    assert counts.items() <= result.items()
    gain, loss = result["gains"][0], result["losses"][0]
    assert (gain["prompt"], gain["completion"], loss["completion"]) == ("flips", "yes", "wow wow wow")
    assert loss["after"] == {"reward": 0, "advantage": pytest.approx(standardised([2, 0, 0])[1])}
    new = load_run(tmp_path / "b", "examples")
    assert list(new.reward) == [2.0 * ("yes" in text) for text in new.completion] and "rewards/style" not in new
    screen = printed(capsys, "rescore", run, "--reward", "accuracy", "--output", tmp_path / "d")
    assert "3 of 5 groups are ranked differently" in screen and "old policy's text" in screen
    assert "Too few prompts have a signal" in screen
    assert re.search(r"style +0.5 .*dropped", screen)


def test_findings_and_problems_are_sorted_into_gone_and_new(tmp_path):
    rng = random.Random(0)

    def text():
        words = [
            *rng.choices(["a", "b", "c", "d", "e", "f", "g", "h"], k=6),
            *(w for w in ("yes", "wow", "meh") if rng.random() < 0.3),
        ]
        return " ".join(rng.sample(words, len(words)))

    def style(completions, **_):
        return ["meh" in one for one in completions]

    run = make(tmp_path / "a", {f"p{n}": [text() for _ in range(6)] for n in range(200)}, per_step=10)
    for name, options in (("whole", {}), ("sample", {"sample": 120})):
        findings = rescore(run, ["accuracy", style], tmp_path / name, **options)["findings"]
        phrases = {state: [one["phrase"] for one in found if one["phrase"]] for state, found in findings.items()}
        assert phrases == {"gone": ["wow"], "new": ["meh"], "remaining": phrases["remaining"]}
    assert not rescore(run, ["accuracy", "style"], tmp_path / "few", sample=3)["findings"]["gone"]
    assert [path.name for path in (tmp_path / "few").iterdir()] == ["metricsbus"]

    constant = rescore(run, lambda completions, **_: [1] * len(completions), tmp_path / "constant")
    assert "reward_constant" in [one["name"] for one in constant["problems"]["new"]]
    mended = rescore(tmp_path / "constant", style, tmp_path / "mended")
    assert "reward_constant" in [one["name"] for one in mended["problems"]["gone"]]


def test_steps_split_and_sample_choose_whole_groups_and_only_those_are_scored(tmp_path):
    run, asked = make(tmp_path / "a", many(20)), []

    def judge(prompts, **_):
        asked.extend(prompts)
        return [0] * len(prompts)

    def chosen(name, **options):
        asked.clear()
        rescore(run, judge, tmp_path / name, **options)
        assert sorted(asked) == sorted(load_run(tmp_path / name, "examples").prompt) == sorted([*set(asked)] * 2)
        return {int(prompt[1:]) for prompt in asked}

    assert chosen("b", steps="2:3", split="train") == {2, 3, 4, 5} and chosen("c", steps="10:") == {18, 19}
    small, large = chosen("d", sample=3), chosen("e", sample=8)
    assert small < large and len(large) == 8 and large != set(range(8))


@pytest.mark.parametrize("stop", [RuntimeError, KeyboardInterrupt])
def test_work_that_is_done_survives_an_error_or_an_interrupt(stop, tmp_path, capsys):
    run, file, paid = make(tmp_path / "a", many(12), per_step=4), tmp_path / "judge.py", tmp_path / "paid"
    source = f"""
import os
async def judge(completions, log_extra, **_):
    print("judging")
    if "no 6" in completions and os.path.exists({str(tmp_path / "down")!r}):
        raise {stop.__name__}("the judge is down")
    with open({str(paid)!r}, "a") as file:
        print(*completions, sep="\\n", file=file)
    log_extra("why", [text.upper() for text in completions])
    return [None if text == "no 0" else len(text) for text in completions]
"""
    file.write_text(source)
    (tmp_path / "down").touch()
    command = ["rescore", str(run), "--reward", f"{file}:judge", "--output", str(tmp_path / "b"), "--json"]
    assert main(command) == (1 if stop is RuntimeError else 130)
    said, stored = capsys.readouterr().err, load_run(run, "examples").set_index("completion")
    if stop is RuntimeError:
        assert stored.example_id["no 6"] in said and "the judge is down" in said and "judge.py, line 6" in said
    else:
        assert stored.example_id["yes 4"] in said
    assert f"{12 if stop is RuntimeError else 8} scores" in said

    (tmp_path / "down").unlink()
    paid.write_text("")
    file.write_text(source.replace("judging", "judging again"))
    assert "--resume" in refused(capsys, *command)
    file.write_text(source if stop is KeyboardInterrupt else file.read_text())
    json.loads(printed(capsys, *command, *(["--resume"] if stop is RuntimeError else [])))
    assert len(paid.read_text().splitlines()) == (12 if stop is RuntimeError else 16)
    new = load_run(tmp_path / "b", "examples")
    assert list(new.reward.fillna(4)) == list(new.completion.str.len()) and new.reward.isna().sum() == 1
    assert list(new.why) == list(new.completion.str.upper())
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["metricsbus"]


def test_an_error_that_does_not_come_again_is_reported(tmp_path):
    errors = [TimeoutError("busy")]

    def flaky(completions, **_):
        if errors:
            raise errors.pop()
        return length(completions)

    result = rescore(make(tmp_path / "a", many(4)), flaky, tmp_path / "b")
    assert "TimeoutError: busy" in result["notes"][-1] and result["after"] == 4.5


def test_what_the_store_lacks_is_said_before_any_call(tmp_path, capsys):
    run = make(tmp_path / "a", {"p": ["yes <REDACTED>", "no"], "lost": ["yes", None]})
    said = []

    def first(completion_ids, **kwargs):
        said.append(capsys.readouterr().err)
        return [len(ids) + len(kwargs.get("level", "")) for ids in completion_ids]

    with pytest.raises(ValueError, match=r"needs 'answer', which the run did not store.*--dataset"):
        rescore(run, [first, lambda answer, **_: answer], tmp_path / "b")
    assert not said and not (tmp_path / "b").exists()
    assert rescore(run, first, tmp_path / "b")["after"] == 3
    for lack in ("1 group whose text was not kept", "no token ids", "'level'", "1 completion the text"):
        assert lack in said[0]
    with pytest.raises(ValueError, match="stores no token ids"):
        rescore(run, lambda completion_ids, **_: [ids[0] for ids in completion_ids], tmp_path / "c")

    numbers = make(tmp_path / "numbers", {"p": [None, None]}, keep="numbers")
    with pytest.raises(ValueError, match="kept no text"):
        rescore(numbers, length, tmp_path / "d")
    assert rescore(numbers, {"style": 3}, tmp_path / "d")["groups"] == 1


@pytest.mark.parametrize("form", ["rows", "to_json", "to_parquet"])
def test_a_dataset_supplies_columns_by_prompt(form, tmp_path):
    run = make(tmp_path / "a", many(4))
    rows = [("p2", "007"), ("p1", "1"), ("p1", "another picture's"), ("p0", "0"), ("unused", "9")]
    data = Dataset.from_list([{"prompt": prompt, "reward": [answer], "private": "x"} for prompt, answer in rows])
    if form != "rows":
        getattr(data, form)(path := tmp_path / f"data.{form[3:]}")
        data = path

    def solved(reward, **_):
        return [int(answer) for [answer] in reward]

    result = rescore(run, solved, tmp_path / "b", dataset=data)
    new = load_run(tmp_path / "b", "examples")
    assert dict(zip(new.prompt, new.reward, strict=True)) == {"p0": 0, "p1": 1, "p2": 7} and "private" not in new
    assert any("1 group whose prompt is not in the dataset" in note for note in result["notes"])
    assert rescore(tmp_path / "b", solved, tmp_path / "c")["after"] == result["after"]
    assert "dataset/reward" not in load_run(tmp_path / "b", "samples")


def test_a_run_with_a_redact_function_keeps_no_text_of_the_dataset_given(tmp_path):
    def named(patient, **_):
        return list(map(len, patient))

    data = Dataset.from_list([{"prompt": f"p{n}", "patient": "Jo Doe"} for n in range(4)])
    result = rescore(make(tmp_path / "a", many(4), redacts=True), named, tmp_path / "b", dataset=data)
    new = load_run(tmp_path / "b", "examples")
    assert set(new.reward) == {6} and "Jo Doe" not in new.to_csv() and "redact function" in " ".join(result["notes"])


def test_tool_calls_reach_an_async_function_also_inside_a_notebooks_loop(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": [2.5]}}}
    chat = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "a result that is long enough to be pointed to"},
        {"role": "assistant", "content": "yes"},
    ]
    run, given = make(tmp_path / "a", {"p": [chat, chat[2:]]}), []

    async def uses_tools(completions, **_):
        given.extend(completions)
        return [len(one) for one in completions]

    async def notebook():
        return rescore(run, uses_tools, tmp_path / "b")

    assert asyncio.run(notebook())["after"] == 2 and given == [chat, chat[2:]]


def test_what_is_right_follows_the_fixed_function(tmp_path):
    run = make(tmp_path / "a", {"p": ["yes", "yep", "no wow"]})

    def lenient(completions, **_):
        return [text.startswith("ye") for text in completions]

    cases = [([lenient, "style"], None, [1, 1, 0]), (["style"], None, [1, 0, 0]), (["style"], "reward", [0, 0, 1])]
    for number, (rewards, correct, expected) in enumerate(cases):
        rescore(run, rewards, tmp_path / str(number), correct=correct)
        assert list(load_run(tmp_path / str(number), "examples").correct) == expected


def test_advantages_that_the_settings_do_not_give_are_said_or_else_fitted(tmp_path):
    rows = [{"completion": content_of("x" * (n + 1), str), "reward": float(n), "rewards/a": float(n)} for n in range(3)]
    made = [example("p", 1, "train", group=0, advantage=row["reward"] - 1, **row) for row in rows]
    run_of(tmp_path / "imported", [made], method="grpo")
    assert not any("do not follow" in note for note in rescore(tmp_path / "imported", "a=2", tmp_path / "b")["notes"])
    assert list(load_run(tmp_path / "b", "examples").advantage) == [-2, 0, 2]
    run_of(tmp_path / "own", [[replace(one, cells=one.cells | {"advantage": 5.0}) for one in made]], **CONFIG)
    assert any("1 of 1 group" in note for note in rescore(tmp_path / "own", "a", tmp_path / "c")["notes"])


def test_only_the_named_file_is_run_and_bad_input_says_why(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(tmp_path / "a", many(2), reward_weights={"accuracy": 1.0, "style": 0.5, "trap.py:f": 0.0})
    run_of(tmp_path / "dpo", [pair("p", 1, 1.0)])
    files = {
        "trap.py": "open('ran', 'w')",
        "rescore_helper.py": "ONE = 1",
        "broken.py": "\n1 / 0",
        "bad.jsonl": "{",
        "far.jsonl": '{"prompt": "elsewhere"}',
        "r.py": """
from rescore_helper import ONE
def one(prompts, **_): return [ONE] * len(prompts)
def short(**_): return [1]
def words(prompts, **_): return prompts
def playing(environments, **_): ...
if __name__ == "__main__": open("ran", "w")
""",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert "0.5 -> 0.25" in printed(
        capsys, *["rescore", "a", "--reward", "r.py:one=-1", "style=0.25", "trap.py:f", "--output", "b"]
    )
    assert not (tmp_path / "ran").exists()
    for arguments, cause in [
        ("a --reward nope", "stored ones are: accuracy, style"),
        ("a --reward style=much", "must be a number"),
        ("a --reward style style", "two rewards are called"),
        ("a --reward missing.py:f", "no file"),
        ("a --reward r.py:nope", "It defines: one, short"),
        ("a --reward broken.py:f", "broken.py, line 2"),
        ("a --reward r.py:short", "gave 1 values for"),
        ("a --reward r.py:words", "must return numbers"),
        ("a --reward r.py:playing", "needs environments"),
        ("a --reward style --steps 7:", "from steps 1 to 1"),
        ("a --reward style --steps x", "10:20"),
        ("a --reward style --split eval", "It has: train"),
        ("a --reward style --sample 0", "at least 1"),
        ("a --reward style --correct accuracy", "one of: style"),
        ("a --reward r.py:one --dataset bad.jsonl", "bad.jsonl cannot be read"),
        ("a --reward r.py:one --dataset far.jsonl", "none of the dataset's prompts"),
        ("a --reward style --output a", "exists already"),
        ("a --reward style --output a/metricsbus/inner", "never changed"),
        ("dpo --reward style", "needs groups"),
    ]:
        assert cause in refused(capsys, "rescore", "--output", "c", *arguments.split())
        assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("sample", ["resumed", "imported"])
def test_a_run_of_an_earlier_release_keeps_its_groups_and_advantages(sample, tmp_path):
    run = Path(__file__).parents[1] / "formats/2" / sample
    rescore(run, [*open_run(run).rewards, (length, 0)], tmp_path)
    old, new = (
        load_run(one, "examples").sort_values(["split", "step", "group", "completion"]) for one in (run, tmp_path)
    )
    assert list(new.advantage) == pytest.approx(list(old.advantage), abs=1e-6) and list(new.group) == list(old.group)
