import json

import pytest
from datasets import Dataset

from metricsbus.cli import main
from metricsbus.demo import task
from metricsbus.demo.data import read

ROWS = [{"prompt": 'Say "é", then\nstop', "answer": "007"}, {"prompt": "2024-01-02", "answer": "NA"}]
CSV = 'prompt,answer\n"Say ""é"", then\nstop",007\n2024-01-02,NA\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.JSONL", ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-16")),
        ("a [1].csv", CSV.encode()),
        ("a.csv", 'answer, prompt\n007, "Say ""é"", then\nstop"\nNA, 2024-01-02\n'.encode()),
        (
            "a.csv",
            ("My data\n\n" + CSV.replace("prompt,answer", " Prompt ,ANSWER,") + ",,\n")
            .replace("\n", "\r\n")
            .encode("utf-8-sig"),
        ),
        ("a.csv", 'sep=;\nprompt;answer\n"Say ""é"", then\nstop";007\n2024-01-02;NA'.encode()),
        ("a.tsv", 'answer\tprompt\n007\t"Say ""é"", then\nstop"\nNA\t2024-01-02\n'.encode("utf-16")),
    ],
)
def test_text_stays_text_however_the_file_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name, "grpo") == ROWS


def test_parquet_saved_folders_and_whole_conversations(tmp_path):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", "grpo") == ROWS
    chats = [{side: [{"role": "user", "content": side}] for side in ("chosen", "rejected")}] * 2
    Dataset.from_list(chats).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", "dpo") == chats


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("gone.jsonl", None, "there is no file"),
        ("a.jsonl", b'{"prompt": "a", "good": "b"}\n' * 2, "no column 'answer'; its columns are prompt, good"),
        ("a.jsonl", JSONL.encode() + b'{"prompt": \n', "line 4"),
        ("a.jsonl", JSONL.encode() + b'{"prompt": "a"}', "row 3: 'answer' is empty"),
        ("a.jsonl", JSONL.encode() + b'{"prompt": {}, "answer": 1}', "row 3: 'prompt' is neither text"),
        ("a.jsonl", JSONL.encode() + b'{"prompt": [{"role": "u", "content": ""}], "answer": 1}', "must be text"),
        ("a.jsonl", b"", "has 0 rows"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", CSV.encode() + b"a,b,c\n", "line 5 has more cells"),
        ("a.parquet", b"junk", "cannot read"),
        ("a.xlsx", b"junk", "expected a .jsonl"),
    ],
)
def test_the_error_names_the_file_and_the_cause(name, content, says, tmp_path, capsys):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["demo", "grpo", "--data", str(tmp_path / name), "--output-dir", str(tmp_path / "out")]) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert says in error and name in error and not (tmp_path / "out").exists()


def test_other_mistakes_on_the_command_line(tmp_path, capsys):
    for arguments, says in (
        (["demo", "--data", "a.csv"], "which method"),
        (["demo", "dpo", "--model", str(tmp_path)], "cannot load the model"),
        (["report", str(tmp_path)], str(tmp_path / "metricsbus")),
        (["dashboard", "wandb", "no-slash"], "ENTITY/PROJECT"),
    ):
        assert main(arguments) == 1 and says in capsys.readouterr().err


def test_a_completion_is_correct_if_it_ends_with_the_whole_answer():
    completions = ["cde", "bcde", "So 18.", "118", "1.18", [{"role": "assistant", "content": "18\n"}]]
    assert task.correct(completions, ["cde", "cde", "9 + 9\n#### 18", "18", "18", "18"]) == [1, 0, 1, 0, 0, 1]
