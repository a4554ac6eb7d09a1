"""What goes into the store comes out again."""

import json
import math
import random
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from metricsbus import load_run
from metricsbus.reader import open_run
from metricsbus.reader.view import quoted
from metricsbus.store.write_run import write_run
from metricsbus.text.content import Content, content_of
from tests.store.support import AWKWARD, add, ask, entry, example, new_writer, query

FORMATS = Path(__file__).parent.parent / "formats"
CHAT = [
    {
        "role": "assistant",
        "reasoning_content": "I should look the otters up first.",
        "content": None,
        "tool_calls": [
            {"type": "function", "function": {"name": "lookup", "arguments": {"query": 'sea "otters" ' * 3}}}
        ],
    },
    {"role": "tool", "name": "lookup", "content": [{"type": "text", "text": "Otters hold hands 🦦 in their sleep."}]},
    {"role": "assistant", "content": "They hold hands, so as not to drift apart."},
]
NAMES = ["reward", "Reward", "group", "correct", "prompt", "slice", "rewards/a", "rewards/A", "rewards/b.c", "a", "A"]
NAMES += ["", " ", "it's", 'say "x"', "select", "é", "É", "*", "a/json", "hash", "stored", "structures", "t0", "$.a[0]"]
VALUES = [None, 0, -3, 2**62 + 1, 2**70, -(10**40), 0.5, 1e300, math.inf, -math.inf, True, False, "", "1", "null"]
VALUES += ['"', "é\0\\u0000'", Content("content"), Content("")]


@pytest.mark.parametrize("seed", range(8))
def test_any_columns_come_back_with_their_values(tmp_path, seed):
    choose, writer, given = random.Random(seed), new_writer(tmp_path / "it's [a] *run?=1"), []
    kinds = {name: choose.sample(VALUES, choose.randint(1, 3)) for name in NAMES}
    for step in range(10):
        names = choose.sample(NAMES, choose.randint(0, len(NAMES)))
        for _ in range(2):
            given.append({name: choose.choice(kinds[name]) for name in names})
            add(writer, example(step, from_dataset=choose.sample(NAMES, 5), **given[-1]))
        writer.checkpoint(step)
    writer.close()
    frame = load_run(tmp_path / "it's [a] *run?=1", "examples")
    for name in {name for cells in given for name in cells}:
        expected = [getattr(cells.get(name), "text", cells.get(name)) for cells in given]
        loaded = [None if pd.isna(value) else value for value in frame[name]]
        # Among floats, an integer is a float too.
        assert all(a == b or (type(a) is float and a == float(b)) for a, b in zip(loaded, expected, strict=True)), name
        assert [type(value) is bool for value in loaded] == [type(value) is bool for value in expected], name


def test_a_column_named_like_one_of_ours_gets_another_name_and_nan_is_not_null(tmp_path):
    cells = {"Reward": "theirs", "reward": math.nan, "example_id": 7, "STEP": 8, "mine": math.nan, "kl": None}
    examples = open_run(write_run(tmp_path, {}, [], [example(3, **cells)])).examples()
    columns = examples.columns.values()
    assert [column.name for column in columns] == ["Reward_2", "reward", "example_id_2", "STEP_2", "mine", "kl"]
    (row,) = ask(examples, f"SELECT step, {', '.join(quoted(column.name) for column in columns)} FROM examples")
    assert repr(row) == "(3, 'theirs', nan, 7, 8, nan, None)"
    assert load_run(tmp_path, "examples", columns=["step", "STEP", "example_id_2"]).values.tolist() == [[3, 8, 7]]


@pytest.mark.parametrize("column", ["prompt", "completion", "mine"])
def test_a_chat_comes_back_structured_and_its_text_is_stored_once(tmp_path, column):
    chat = content_of(CHAT, str, generated=True)
    chat = Content(chat.text, chat.messages, chat.environment, {"ab": b"jpeg"})
    run = open_run(write_run(tmp_path, {}, [], [example(**{column: chat}), example(**{column: Content("plain")})]))
    text, structure = query(tmp_path, f'SELECT {column}, "{column}/structure" FROM examples ORDER BY example_id')[0]
    assert run.content(text, structure) == chat and "hold hands" not in structure and "first" not in structure
    frame = load_run(tmp_path, "examples")
    assert frame[column].tolist() == [chat.text, "plain"] and frame[f"{column}_messages"].tolist() == [CHAT, None]
    ((start, stop),) = frame[f"{column}_environment"][0]
    assert chat.text[start:stop] == "tool (lookup): Otters hold hands 🦦 in their sleep."
    assert frame[f"{column}_images"].tolist() == [["ab"], None]
    with pytest.raises(KeyError):
        run.image("../\ud800")


def test_a_lone_surrogate_is_spelled_out_and_spans_move_with_it(tmp_path):
    spelled = AWKWARD.replace("\ud800", "\\ud800")
    chat = content_of([{"role": "assistant", "content": AWKWARD}, {"role": "tool", "content": "\udfff"}], str, True)
    write_run(tmp_path, {}, [], [example(1, "\ud800", completion=chat, prompt=Content(AWKWARD), **{AWKWARD: AWKWARD})])
    (row,) = load_run(tmp_path, "examples", splits="\ud800").to_dict("records")
    assert row["prompt"] == row[spelled.replace("\0", "\\x00")] == row["completion_messages"][0]["content"] == spelled
    assert row["completion"][slice(*row["completion_environment"][0])] == "tool: \\udfff"


@pytest.mark.slow
def test_real_tool_conversations_come_back_whole(tmp_path):
    source = FORMATS.parents[2] / "shared/data/tau-bench/airline.jsonl"
    if not source.exists():
        pytest.skip("needs ../shared/data/tau-bench")
    chats = [json.loads(line)["messages"] for line in source.read_text().splitlines()]
    write_run(tmp_path, {}, [], (example(completion=content_of(chat, str, generated=True)) for chat in chats))
    assert len(chats) == 200 and load_run(tmp_path, "examples").completion_messages.tolist() == chats


def test_a_write_that_fails_leaves_nothing_and_an_existing_run_is_not_touched(tmp_path):
    def failing():
        yield from [example()] * 1500
        raise ValueError("bad row")

    with pytest.raises(ValueError, match="bad row"):
        write_run(tmp_path / "new/run", {}, [], failing())
    assert not list(tmp_path.iterdir())
    write_run(tmp_path, {}, [], [example()] * 1500)
    with pytest.raises(FileExistsError):
        write_run(tmp_path, {}, [], [])
    assert query(tmp_path, "SELECT count(DISTINCT example_id) FROM examples") == [(1500,)]


def test_a_connection_that_is_dropped_leaves_no_file_open(tmp_path):
    run = open_run(write_run(tmp_path, {}, [], [example(prompt=Content("p"))]))
    counts = []
    for _ in range(4):
        query(run.folder, "FROM examples")
        counts.append(len(list(Path("/dev/fd").iterdir())))
    assert counts[-1] <= counts[0]


def test_the_manuals_own_queries_run(tmp_path, monkeypatch):
    cells = {"prompt": Content("p"), "completion": Content("c"), "reward": 1.0, "answer": 4}
    write_run(tmp_path / "out", {}, [], [example(100, **cells)])
    monkeypatch.chdir(tmp_path)
    names = {}
    page = (FORMATS.parents[1] / "docs/reference/store.md").read_text()
    for block in re.findall("```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert names["worst"].values.tolist() == [[100, "p", "c", 1.0, "4"]]
    assert len(names["numbers"]) == len(names["examples"]) == 1


def test_a_damaged_file_is_named(tmp_path):
    (file,) = (write_run(tmp_path, {}, [], [example()]) / "examples").iterdir()
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.warns(UserWarning, match=f"{file.name} is damaged"):
        load_run(tmp_path, "examples")


@pytest.mark.parametrize("table", ["examples", "prompts"])
def test_a_run_without_examples_says_why(tmp_path, table):
    write_run(tmp_path, {"keep": None}, [entry(1)], [])
    for path, reason in ((FORMATS / "1", "an earlier release"), (tmp_path, 'keep="text"')):
        with pytest.warns(UserWarning, match=f"kept no examples.*{reason}"):
            frame = load_run(path, table)
        assert frame.empty and {"split", "prompt_id"} <= set(frame)


def test_the_sample_of_format_2_opens_whole():
    run = open_run(FORMATS / "2")
    assert run.gaps() == [] and run.config["method"] == "grpo"
    points = [(point["step"], point["split"], point["key"], point["value"]) for point in run.points().to_pylist()]
    assert points == [
        (step, split, key, step / 4)
        for step, split in [(1, "train"), (2, "train"), (2, "eval"), (3, "train")]
        for key in ("reward", "reward/by_source/a")
    ]
    assert [table.rows for table in run.samples()] == [[{"completion": "é"}]] * 4
    frame = load_run(FORMATS / "2", "examples")
    assert frame.step.tolist() == [1, 2, 2, 3] and frame.answer.tolist() == [1, "two", "two", 2**70]
    assert frame.completion_messages.tolist() == [CHAT] * 4 and frame["rewards/f"].tolist() == [0.25, 0.5, 0.5, 0.75]
    assert set(frame.prompt) == {"user: [image 1x1]\nWhat is it?"}
    assert run.image(frame.prompt_images[0][0]).startswith(b"\xff\xd8")


def test_reading_needs_no_torch_and_a_record_alone_no_arrow():
    program = f"""
import sys, metricsbus.store.record, metricsbus.store.writer
print(sorted({{"pyarrow", "duckdb", "pandas"}} & sys.modules.keys()))
for table in ("metrics", "samples", "alerts", "examples", "prompts"):
    metricsbus.load_run({str(FORMATS / "2")!r}, table)
print(sorted({{"torch", "transformers", "trl"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["[]", "[]"]
