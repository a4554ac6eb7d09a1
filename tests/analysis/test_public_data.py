"""Real answers and real conversations, written in verl's and TRL's forms. The figures are counts of the data."""

import json
import os
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import metricsbus
from metricsbus.analysis.compare import compare
from metricsbus.analysis.prompts import prompt_table
from metricsbus.reader import open_run
from tests.analysis import sources
from tests.analysis.made import printed
from tests.store import support
from tests.support import gsm8k

pytestmark = pytest.mark.slow
#: GPT-4o's airline trajectories from tau-bench (Sierra, 2024, MIT licence), which are not part of this repository.
AIRLINE = Path(os.environ.get("METRICSBUS_TAU_BENCH", gsm8k.PATH.parents[1] / "tau-bench/airline.jsonl"))


def answers(*models):
    return [
        {
            "input": row["question"],
            "output": row[model]["solution"],
            "score": float(row[model]["is_correct"]),
            "step": 1,
        }
        for row in gsm8k.questions()
        for model in models
    ]


def as_trl(folder, rows):
    folder.mkdir()
    table = Dataset.from_list(rows, on_mixed_types="use_json").data.table
    pq.write_table(table, folder / "completions_00001.parquet")
    return folder


def groups_by_right(run):
    return sorted(Counter(prompt_table(open_run(run))["right"].to_pylist()).items())


def works_with_the_other_commands(capsys, run):
    assert "rewards" in json.loads(printed(capsys, "explain", run, "--json"))
    printed(capsys, "report", run, "--output", run / "report.html")
    assert len(metricsbus.load_run(run, "samples")) == 32


@gsm8k.needed
def test_gsm8k_groups(tmp_path, capsys):
    dump, run = sources.verl_dump(tmp_path / "dump", answers(*gsm8k.SOURCES), shuffle=True), tmp_path / "run"
    printed(capsys, "import", dump, "--output", run, "--split", "eval")
    assert groups_by_right(run) == list(enumerate([432, 290, 236, 205, 156]))
    (log,) = open_run(run).logs()
    rates = [log.entry.metrics[f"eval_pass_at_{k}"] for k in (1, 2, 4)]
    assert rates == pytest.approx([0.379265, 0.532727, 0.672479], abs=1e-6)
    printed(capsys, "prompts", run, "--output", tmp_path / "skip.json")
    dataset = Dataset.from_list([{"prompt": row["question"]} for row in gsm8k.questions()])
    assert len(metricsbus.drop_prompts(dataset, tmp_path / "skip.json")) == 731
    works_with_the_other_commands(capsys, run)


@gsm8k.needed
def test_gsm8k_models_compared_across_the_two_forms(tmp_path, capsys):
    a = sources.verl_dump(tmp_path / "verl", answers("175b_finetuning"), shuffle=True)
    rows = [{"prompt": r["input"], "completion": r["output"], "right": r["score"]} for r in answers("6b_verification")]
    for source, name in ((a, "a"), (as_trl(tmp_path / "trl", rows), "b")):
        printed(capsys, "import", source, "--output", tmp_path / name, "--split", "eval")
    result = compare(tmp_path / "a", tmp_path / "b")
    expected = {"prompts": 1319, "difference": 0.043215, "stderr": 0.014361, "better": 209, "worse": 152}
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.skipif(not AIRLINE.exists(), reason="set METRICSBUS_TAU_BENCH to tau-bench's airline trajectories")
def test_tau_bench_conversations(tmp_path, capsys):
    rows = [
        {
            # The simulated customer opens each trial in other words, so the task stands in for a shared prompt.
            "prompt": [trial["messages"][0], {"role": "user", "content": f"Task {trial['task_id']}"}],
            "completion": trial["messages"][1:],
            "solved": trial["reward"],
        }
        for trial in map(json.loads, AIRLINE.read_text().splitlines())
    ]
    run = tmp_path / "run"
    printed(capsys, "import", as_trl(tmp_path / "trl", rows), "--output", run)
    assert groups_by_right(run) == list(enumerate([14, 12, 10, 4, 10]))
    query = "SELECT sum(turns), sum(tool_calls), sum(tool_errors) FROM examples"
    assert support.query(run, query) == [(2454, 1164, 73)]
    works_with_the_other_commands(capsys, run)
