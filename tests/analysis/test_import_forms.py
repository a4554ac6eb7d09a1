"""Files of other programs than TRL, written here as their sources write them, and files of no known form."""

import csv
import json
import random
import statistics
import uuid

import pandas as pd
import pytest

from metricsbus import load_run
from metricsbus.analysis.importing import step_log
from metricsbus.reader import open_run
from tests.analysis.made import printed, refused
from tests.analysis.test_import import examples, logs

ROWS = [
    {"step": step, "prompt": f'{n}, "é"?\nWhy', "completion": f"{copy}", "reward": (n + copy * step) % 3 / 2}
    for step in (1, 2)
    for n in range(3)
    for copy in range(4)
]


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def imported(source, capsys, *options):
    screen = printed(capsys, "import", source, "--output", run := source.parent / "run", *options)
    return screen, examples(run)


def advantages(rewards):
    return [(one - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for one in rewards]


def as_excel_saves_it(frame, path):
    frame.rename(columns=str.title).to_csv(
        path, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n", index=False
    )
    with path.open("a", newline="") as file:
        file.write(";" * (len(frame.columns) - 1) + "\r\n")


WRITERS = {
    "v2.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "list.json": lambda frame, path: path.write_text(
        frame.to_json(orient="records", indent=2), "utf-8-sig", newline="\r\n"
    ),
    "columns.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
    "rows.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=5),
    "[a]*.csv": lambda frame, path: frame.to_csv(path, index=False),
    "quoted.tsv": lambda frame, path: frame.to_csv(path, sep="\t", quoting=csv.QUOTE_ALL, index=False),
    "excel.csv": as_excel_saves_it,
}


@pytest.mark.parametrize("name", WRITERS)
def test_usual_names_need_no_options_in_any_kind_of_file_and_any_order(name, tmp_path, capsys):
    rows = [row | {"example_id": n, "generation_ms": 900.5 + n} for n, row in enumerate(ROWS)]
    random.Random(0).shuffle(rows)
    WRITERS[name](pd.DataFrame(rows), tmp_path / name)
    screen, found = imported(tmp_path / name, capsys)
    assert "24 completions in 6 groups from 2 steps" in screen
    assert sorted(tuple(row[key] for key in ROWS[0]) for row in found) == sorted(tuple(row.values()) for row in ROWS)
    assert len({(row["step"], row["prompt"], row["group"]) for row in found}) == 6
    assert "generation_ms" in {column.lower() for column in found[0]}


def test_other_names_are_given_and_rows_with_no_step_are_one_evaluation(tmp_path, capsys):
    rows = [{"q": row["prompt"], "a": row["completion"], "set": row["step"], "score": row["reward"]} for row in ROWS]
    source = jsonl(tmp_path / "gpt4.jsonl", rows)
    assert "name it with --prompt. It has: q, a, set, score" in refused(capsys, "import", source, "-o", tmp_path / "r")
    assert "has no column 'b'" in refused(capsys, "import", source, "-o", tmp_path / "r", "--completion", "b")
    screen, found = imported(source, capsys, "--prompt", "q", "--completion", "a", "--group", "set")
    assert "in 2 groups" in screen and {(row["split"], row["step"]) for row in found} == {("eval", 0)}
    assert [row["prompt"] for row in found] == [row["prompt"] for row in ROWS]
    assert [one.split for one in open_run(tmp_path / "run").evaluations.values()] == ["eval"]


def test_an_unclear_reward_stops_and_lists_the_candidates(tmp_path, capsys):
    source = jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "completion": "c", "judge": 1, "words": 30}])
    assert "it could be: judge, words" in refused(capsys, "import", source, "-o", tmp_path / "run")
    assert imported(source, capsys, "--rewards", "judge")[1][0]["reward"] == 1


def test_a_penalty_for_being_incorrect_does_not_decide_what_is_right(tmp_path, capsys):
    rows = [{"prompt": "p", "completion": "c", "solved": n, "incorrect_penalty": n - 1} for n in (0, 1)]
    _, found = imported(jsonl(tmp_path / "a.jsonl", rows), capsys, "--rewards", "solved", "incorrect_penalty")
    assert [row["correct"] for row in found] == [False, True]


def scored_batch(step):
    rng = random.Random(step)
    right, style = ([rng.random() for _ in range(8)] for _ in range(2))
    totals = [a + b for a, b in zip(right, style, strict=True)]
    texts = {"prompt": list("ppppqqqq"), "completion": [f"c{n}" for n in range(8)]}
    return texts | {"right": right, "style": style}, totals, advantages(totals[:4]) + advantages(totals[4:])


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_ms_swifts_advantages_are_advantages(suffix, tmp_path, capsys):
    batches = [scored_batch(step) for step in (1, 2)]
    tables = [
        {"step": [str(step)] * 8, **columns, "advantages": given, "entropy": [0.5] * 8}
        for step, (columns, _, given) in enumerate(batches, 1)
    ]
    (folder := tmp_path / "output").mkdir()
    if suffix == ".jsonl":
        jsonl(folder / "completions.jsonl", [*tables, tables[1] | {"step": ["3"] * 8}])
        jsonl(folder / "logging.jsonl", [{"loss": 1.0}])
    else:
        pd.concat(map(pd.DataFrame, tables)).to_parquet(folder / "all.parquet")
    screen, found = imported(folder, capsys)
    assert "2 steps of ms-swift" in screen and "Warning" not in screen
    assert [row["reward"] for row in found] == pytest.approx(batches[0][1] + batches[1][1])
    assert [row["advantage"] for row in found] == batches[0][2] + batches[1][2]


def test_a_wandb_table_of_trls_form_keeps_a_number_that_its_advantages_rule_out_as_a_column(tmp_path, capsys):
    wandb = pytest.importorskip("wandb")
    columns, totals, given = scored_batch(1)
    frame = pd.DataFrame({"step": 4, **columns, "words": range(8), "advantage": given})
    with wandb.init(dir=tmp_path, mode="offline") as run:
        run.log({"completions": wandb.Table(dataframe=frame)})
    [table] = tmp_path.glob("wandb/offline-run-*/files/media/table/*.table.json")
    screen, found = imported(table, capsys)
    assert "these are no rewards, so they are columns: words" in screen and "Warning" not in screen
    assert [row["reward"] for row in found] == pytest.approx(totals)
    assert [(row["step"], row["words"]) for row in found] == [(4, n) for n in range(8)]


def test_verifiers_results_keep_their_tool_calls_tasks_and_weights(tmp_path, capsys):
    call = {"id": "1", "name": "add", "arguments": '{"a": 2}'}
    chat = [
        {"role": "assistant", "content": "", "tool_calls": [json.dumps(call)]},
        {"role": "tool", "content": "Error: b", "tool_call_id": "1"},
    ]
    rows = []
    for n in range(8):
        metrics = {"correct_answer": n % 2, "format": n % 3 / 2, "num_turns": 1 + n // 5}
        row = {
            "example_id": n // 4,
            "prompt": [{"role": "user", "content": "Play."}],
            "completion": chat if n else None,
        }
        row |= {"reward": n % 2 + 0.2 * metrics["format"], "is_truncated": n == 7, "timing": {"total": 5.0}}
        rows.append(row | {"metrics": metrics} | metrics)
    (folder := tmp_path / "eval").mkdir()
    jsonl(folder / "results.jsonl", rows)
    (folder / "metadata.json").write_text("{}")
    _, found = imported(folder, capsys)
    weights = {name: one.weight for name, one in open_run(tmp_path / "run").rewards.items()}
    assert weights == {"correct_answer": 1, "format": 0.2, "num_turns": 0}
    assert [row["correct"] for row in found] == [False, True] * 4 and found[7]["finish_reason"] == "length"
    assert (found[1]["tool_calls"], found[1]["tool_errors"]) == (1, 1)
    assert load_run(tmp_path / "run", "examples")["completion_messages"][1][0]["tool_calls"] == [call]
    assert len({row["prompt_id"] for row in found}) == len({row["group"] for row in found}) == 2


@pytest.mark.parametrize("write", [json.dumps, str])
def test_a_whole_chat_in_one_column_of_a_csv_is_cut_at_the_models_first_turn(write, tmp_path, capsys):
    chat = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    pd.DataFrame([{"messages": write(chat), "reward": 1}]).to_csv(tmp_path / "a.csv", index=False)
    [row] = imported(tmp_path / "a.csv", capsys)[1]
    assert row["prompt"] == "system: system\nuser: user" and row["turns"] == 2


def test_verls_uid_gives_its_groups_and_its_padding_is_left_out(tmp_path, capsys):
    scores = {"7": [1, 1, 0, 0, 0], "9": [1, 0, 0, 1, 0]}
    rows = [
        {"input": "How many?", "output": "n", "gts": answer, "score": score, "step": 1, "uid": f"{uid}_{n}_0"}
        for (answer, own), uid in zip(scores.items(), (uuid.uuid4(), uuid.uuid4()), strict=True)
        for n, score in enumerate(own)
    ]
    pad = f"pad{uuid.uuid4().hex}"
    padding = [rows[0] | {"input": "", "output": "", "score": 0, "uid": f"{pad}_{n}_0"} for n in range(18)]
    screen, found = imported(jsonl(tmp_path / "1.jsonl", rows + padding), capsys)
    assert "10 completions in 2 groups" in screen and "18 rows that only padded" in screen
    assert logs(tmp_path / "run")[1]["reward"] == 0.4 and len({row["prompt_id"] for row in found}) == 2


@pytest.mark.parametrize(("split", "expected"), [("train", [1, 1, -1]), ("eval", [1, -1])])
def test_a_verl_session_is_ranked_by_its_last_output(split, expected, tmp_path, capsys):
    scores = {"u_0_0": 0, "u_0_1": 1, "u_1_0": 0}
    rows = [{"input": uid, "output": "o", "score": score, "step": 1, "uid": uid} for uid, score in scores.items()]
    _, found = imported(jsonl(tmp_path / "1.jsonl", rows), capsys, "--split", split)
    assert [row["advantage"] * 2**0.5 for row in found] == pytest.approx(expected, abs=1e-4)


def test_a_step_that_is_measured_in_parts_gives_the_same_log(tmp_path, capsys, monkeypatch):
    rng = random.Random(0)
    rows = [{"prompt": f"{n // 4}", "completion": "c", "reward": rng.gauss(0, 1)} for n in range(200)]
    source = jsonl(tmp_path / "a.jsonl", rows)
    printed(capsys, "import", source, "-o", tmp_path / "whole")
    monkeypatch.setattr(step_log, "ROWS_PER_PART", 30)
    printed(capsys, "import", source, "-o", tmp_path / "parts")
    assert logs(tmp_path / "parts")[0] == pytest.approx(logs(tmp_path / "whole")[0])
    assert logs(tmp_path / "parts")[0]["eval_reward_std"] == pytest.approx(statistics.stdev(r["reward"] for r in rows))


def test_a_csvs_answers_stay_text_and_check_says_why_it_reads_no_evaluation(tmp_path, capsys):
    pd.DataFrame([{"prompt": "p", "completion": "7", "reward": 1, "Answer": 7}]).to_csv(tmp_path / "a.csv", index=False)
    screen, [row] = imported(tmp_path / "a.csv", capsys)
    assert row["Answer"] == "7" and "--split train" in screen
    assert "only evaluations" in " ".join(printed(capsys, "check", tmp_path / "run").split())
