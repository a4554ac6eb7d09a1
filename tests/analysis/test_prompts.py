import json
import math
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

import metricsbus
from metricsbus.analysis.prompts import prompt_table
from metricsbus.text.content import Content, prompt_id
from tests.analysis.made import example, group, pair, printed, refused, run_of

ROOT = Path(__file__).parents[2]
OUTCOMES = {
    "never": [[0, 0], [0, 0], [0, 0]],
    "always": [[1, 1], [1, 1], [1, 1]],
    "newly": [[0, 0], [0, 0], [0, 1]],
    "no-longer": [[0, 0], [1, 1], [0, 0]],
    "sometimes": [[1, 0], [0, 0], [1, 1]],
    "unscored": [[None, None], [math.nan, None]],
}


def groups(spelled=str):
    return [group(spelled(name), n, rewards) for name, all in OUTCOMES.items() for n, rewards in enumerate(all, 1)]


def by_prompt(run):
    return {(row["split"], row["prompt"]): row for row in prompt_table(run).to_pylist()}


def test_each_status_with_its_attempts(tmp_path):
    rows = by_prompt(run_of(tmp_path, [*groups(), group("never", 3, [2.0], "eval")]))
    assert [row["status"] for row in rows.values()] == [*OUTCOMES, "always"]
    expected = {"attempts": 6, "right": 3, "mean_reward": 0.5, "first_step": 1, "last_step": 3}
    assert expected.items() <= rows["train", "sometimes"].items()
    assert {"attempts": 4, "right": 0, "mean_reward": None}.items() <= rows["train", "unscored"].items()


def test_random_histories_against_a_count(tmp_path):
    rng = random.Random(0)
    histories = {
        str(n): [rng.choices([0, 1, None], [3, 2, 1], k=2) for _ in range(rng.randint(1, 4))] for n in range(300)
    }
    made = [group(prompt, 9 + step, one) for prompt, all in histories.items() for step, one in enumerate(all)]
    rng.shuffle(made)
    rows = by_prompt(run_of(tmp_path, made))
    for prompt, history in histories.items():
        rounds = [kept for one in history if (kept := [value for value in one if value is not None])]
        solved, every = [any(one) for one in rounds], [value for one in rounds for value in one]
        holds = {
            "unscored": not every,
            "never": bool(every) and not any(every),
            "always": bool(every) and all(every),
            "newly": any(solved) and not solved[0] and solved[-1],
            "no-longer": any(solved) and not solved[-1],
            "sometimes": any(solved) and solved[0] and solved[-1] and not all(every),
        }
        row = rows["train", prompt]
        assert [row["status"]] == [status for status, held in holds.items() if held]
        assert (row["attempts"], row["right"]) == (2 * len(history), sum(every))


def test_a_group_over_two_steps_is_one_round_and_two_evaluations_at_a_step_are_two(tmp_path):
    made = [group("p", [1, 2], [1, 0]), group("p", 2, [0], "eval", "z"), group("p", 2, [1], "eval", "a")]
    assert [row["status"] for row in by_prompt(run_of(tmp_path, made)).values()] == ["sometimes", "newly"]


def test_the_screen_shows_the_attempts_and_no_control_codes(tmp_path, capsys):
    run_of(tmp_path, groups(lambda name: f"{name}\x1b[2J'; --"), correct="accuracy")
    screen = printed(capsys, "prompts", tmp_path)
    assert "\x1b" not in screen and "accuracy is above 0" in screen
    assert re.search(r"train +6 +34 +40.0% +1 +1 +1 +1 +1 +1\n", screen)
    lost = re.search(r"No longer solved in train: 1 prompt\n.*\n  (\w+) +2/6  1:0/2 2:2/2 3:0/2  no-longer", screen)
    attempts = printed(capsys, "prompts", tmp_path, "--prompt", lost[1])
    assert (
        re.findall(r"(yes|no) +paid \d at (\d)", attempts) == [("no", "1")] * 2 + [("yes", "2")] * 2 + [("no", "3")] * 2
    )


def test_pairs_rank_by_their_last_margin_and_pairs_of_one_prompt_stay_apart(tmp_path, capsys):
    made = [pair("recovered", 1, -9.0), pair("recovered", 2, 1.0), pair("mild", 1, 3.0), pair("mild", 2, -0.5)]
    made += [pair("shared", 1, -2.0, chosen="mislabelled"), pair("shared", 2, 4.0), pair("broken", 2, -math.inf)]
    run_of(tmp_path, made)
    screen = printed(capsys, "prompts", tmp_path, "--limit", 1, "--output", tmp_path / "list.json")
    assert "1 of 2 pairs" in screen and "margin -2.000 at step 1" in screen and "mislabelled" in screen
    assert json.loads((tmp_path / "list.json").read_text())["prompt_ids"] == [prompt_id("shared")]
    assert re.findall(r"prompt +(\w+)\n", printed(capsys, "prompts", tmp_path)) == ["shared", "mild"]


def test_what_cannot_be_answered_says_why(tmp_path, capsys):
    run_of(tmp_path / "grpo", groups())
    run_of(tmp_path / "sft", [[example("p", 1, "train", loss=1.0)]])
    assert "earlier release" in refused(capsys, "prompts", ROOT / "tests/formats/1")
    assert "It has: train" in refused(capsys, "prompts", tmp_path / "grpo", "--split", "eval")
    assert "no prompt with the id" in refused(capsys, "prompts", tmp_path / "grpo", "--prompt", "'")
    assert "right or wrong" in refused(capsys, "prompts", tmp_path / "sft")


def documented_line():
    (line,) = re.findall(r"^dataset = metricsbus\.drop_prompts\(dataset, \"skip.json\"\)$", _docs(), re.MULTILINE)
    return line


def _docs():
    return (ROOT / "docs/reference/commands.md").read_text()


def filtered(dataset):
    scope = {"metricsbus": metricsbus, "dataset": dataset}
    exec(documented_line(), scope)
    return scope["dataset"]


def chat(name):
    # Arrow gives every other message this one's "name", as None.
    return [{"role": "user", "content": name} | ({"name": "Ann"} if name == "newly" else {})]


def with_texts(made, text):
    def changed(cells):
        kept = {name: cell for name, cell in cells.items() if not isinstance(cell, Content)}
        return kept | ({} if text is None else {"prompt": Content(text)})

    return [[replace(one, cells=changed(one.cells)) for one in some] for some in made]


@pytest.mark.parametrize(("spelled", "stored"), [(str, "whole"), (chat, "whole"), (str, "<REDACTED>"), (chat, None)])
def test_the_documented_line_filters_a_dataset(spelled, stored, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_of("run", groups(spelled) if stored == "whole" else with_texts(groups(spelled), stored))
    assert documented_line().replace('"', "'") in printed(capsys, "prompts", "run", "--output", "skip.json")
    names = [*OUTCOMES, "unseen", "never"]
    dataset = Dataset.from_dict({"prompt": list(map(spelled, names)), "name": names}).shuffle(seed=0)
    expected = [name for name in dataset["name"] if name not in ("never", "always")]
    assert list(filtered(dataset)["name"]) == expected
    assert [row["name"] for row in filtered(dataset.to_iterable_dataset())] == expected
    halves = filtered(DatasetDict(a=dataset.select(range(4)), b=dataset.select(range(4, 8))))
    assert [*halves["a"]["name"], *halves["b"]["name"]] == expected


def test_a_rewritten_list_is_not_answered_from_the_cache(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_of("run", groups())
    Dataset.from_dict({"prompt": list(OUTCOMES)}).save_to_disk("data")
    for status in ("newly", "no-longer"):
        printed(capsys, "prompts", "run", "--status", status, "--output", "skip.json")
        assert set(OUTCOMES) - set(filtered(Dataset.load_from_disk("data"))["prompt"]) == {status}


def test_a_stored_list_ids_and_the_inverse():
    dataset = Dataset.from_dict({"prompt": ["What is 2 + 3?", "other"]})
    stored = ROOT / "tests/formats/prompt_list_1.json"
    assert list(metricsbus.drop_prompts(dataset, stored)["prompt"]) == ["other"]
    assert list(metricsbus.drop_prompts(dataset, [prompt_id("other")], invert=True)["prompt"]) == ["other"]
    with pytest.warns(UserWarning, match="none of the 1 listed prompts"):
        metricsbus.drop_prompts(dataset.select([1]), stored)
    with pytest.raises(ValueError, match="needs a 'prompt' column"):
        metricsbus.drop_prompts(dataset.rename_column("prompt", "question"), stored)
    with pytest.raises(ValueError, match="is not a list"):
        metricsbus.drop_prompts(dataset, ROOT / "README.md")


@pytest.mark.parametrize(
    ("edited", "cause"),
    [
        ('{"format": 1, "prompt_ids": ["ID",]}', "not JSON: .* line 1"),
        ('["ID"]', "no whole number called 'format'"),
        ('{"format": 2, "prompt_ids": ["ID"]}', "upgrade metricsbus"),
        ('{"format": 1, "prompt_ids": "ID"}', "no list called 'prompt_ids'"),
        ('{"format": 1, "prompt_ids": ["ID", " ID"]}', "holds ' [0-9a-f]+', but a prompt_id is 16 digits"),
        ('{"format": 1, "prompt_ids": ["ID", null]}', "holds None"),
    ],
)
def test_a_list_that_was_edited_wrongly_says_how(edited, cause, tmp_path):
    (tmp_path / "skip.json").write_text(edited.replace("ID", prompt_id("a")))
    with pytest.raises(ValueError, match=cause):
        metricsbus.drop_prompts(Dataset.from_dict({"prompt": ["a"]}), tmp_path / "skip.json")


def test_the_commands_import_no_torch(tmp_path):
    row = {"input": "p", "output": "c", "score": 1, "step": 1}
    (tmp_path / "1.jsonl").write_text(json.dumps(row) + "\n" + json.dumps(row | {"input": "q"}))
    program = """
import sys
from metricsbus.cli import main
codes = [main(line.split()) for line in ("import 1.jsonl -o run", "prompts run", "compare run run")]
print(codes, {"torch", "transformers", "trl"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=tmp_path)
    assert output.splitlines()[-1] == "[0, 0, 0] set()"
