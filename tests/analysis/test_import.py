import json
import math
import statistics

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from metricsbus.analysis.explain import explain
from metricsbus.reader import open_run
from metricsbus.text.content import prompt_id
from tests.analysis import sources
from tests.analysis.made import printed, refused
from tests.support import tiny

ROW = {"input": "p", "output": "c", "score": 1.0, "step": 1}


def examples(path):
    with open_run(path).examples() as stored:
        return stored.rows(f"FROM {stored.with_text()} ORDER BY step, example_id")


def logs(path):
    return {log.entry.step: log.entry.metrics for log in open_run(path).logs()}


def imported(tmp_path, capsys, rows, *options):
    folder = sources.verl_dump(tmp_path / "dump", [ROW | row for row in rows])
    screen = printed(capsys, "import", folder, "--output", tmp_path / "run", *options)
    return screen, open_run(tmp_path / "run").config, examples(tmp_path / "run")


@pytest.mark.trl_latest
@pytest.mark.parametrize("chat", [False, True])
def test_a_real_trl_run_gives_its_own_logs_again(chat, tmp_path, capsys):
    data = tiny.prompts(chat=chat)
    trainer = sources.trl_run(tmp_path / "trl", data=data, reward_weights=[2.0, 0.5], num_iterations=2)
    assert "Warning: in" in printed(capsys, "import", tmp_path / "trl", "--output", tmp_path / "unweighted")
    weights = ["--rewards", "accuracy=2", "brevity=0.5"]
    screen = printed(capsys, "import", tmp_path / "trl/completions", "--output", tmp_path / "run", *weights)
    assert "Warning" not in screen and "Left out 5 steps" in screen

    ours, theirs = logs(tmp_path / "run"), {log["step"]: log for log in trainer.state.log_history if "reward" in log}
    assert ours.keys() == theirs.keys()
    for step, log in theirs.items():
        keys = [key for key in log if "reward" in key and log[key] is not None]
        assert len(keys) >= 5
        assert {key: ours[step][key] for key in keys} == pytest.approx({key: log[key] for key in keys}, abs=1e-5)
    rows = examples(tmp_path / "run")
    assert sorted(row["prompt_id"] for row in rows) == sorted(list(map(prompt_id, data["prompt"])) * 4)
    assert all(row["correct"] == (row["rewards/accuracy"] > 0) for row in rows)
    assert sum(row["rewards/brevity"] is None for row in rows) == 4


@pytest.mark.trl_latest
def test_real_tool_calls_stay_structured(tmp_path, capsys):
    sources.trl_run_with_tools(tmp_path / "trl")
    printed(capsys, "import", tmp_path / "trl", "--output", tmp_path / "run")
    rows = examples(tmp_path / "run")[:4]
    counts = [(row["turns"], row["tool_calls"], row["tool_errors"]) for row in rows]
    assert counts == [(2, 1, 0), (2, 1, 1), (1, 0, 0), (1, 0, 0)]
    content = open_run(tmp_path / "run").content(rows[0]["completion"], rows[0]["completion/structure"])
    assert content.messages[0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    assert [content.text[start:stop] for start, stop in content.environment] == ["tool (add): 5"]


@pytest.mark.trl_latest
def test_one_prompt_twice_in_a_batch_makes_two_groups(tmp_path, capsys):
    def by_row(completion_ids, number, **_):
        return [len(ids) * 10.0**n for ids, n in zip(completion_ids, number, strict=True)]

    data = tiny.prompts(3).map(lambda _: {"prompt": "abc:"})
    sources.trl_run(tmp_path / "trl", [by_row], data=data, per_device_train_batch_size=12)
    screen = printed(capsys, "import", tmp_path / "trl", "--output", tmp_path / "run")
    assert "12 completions in 3 groups" in screen and "Warning" not in screen


def test_verls_groups_are_found_in_any_order_and_get_advantages(tmp_path, capsys):
    rows = [{"input": p, "score": s, "step": step} for step in (2, 10) for s in (0, 0.5, 2) for p in "pq"]
    screen, config, found = imported(tmp_path, capsys, [*rows, {"input": "alone", "step": 10}])
    assert "13 completions in 5 groups from 2 steps" in screen and config["reward_weights"] == {"score": 1}
    expected = [(score - 2.5 / 3) / statistics.stdev([0, 0.5, 2]) for score in (0, 0.5, 2)]
    assert [row["advantage"] for row in found] == pytest.approx(expected * 4 + [0], abs=1e-5)
    assert [row["group"] for row in found] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4]
    assert list(logs(tmp_path / "run")) == [2, 10]


PARTS = [(acc, form, extra) for acc in (False, True) for form in (0, 1) for extra in (0, -0.25, -0.75)]


@pytest.mark.parametrize(
    ("row", "total", "weights"),
    [
        (lambda a, f, x: {"score": a + f, "acc": a, "format": f}, "score", {"acc": 1, "format": 1}),
        (lambda a, f, x: {"score": 0.9 * a + 0.1 * f, "acc": a, "format": f}, "score", {"acc": 0.9, "format": 0.1}),
        (lambda a, f, x: {"score": 2 * a - 1, "n": f, "acc": a, "gts": 7, "pred": 5}, "score", {"n": 0, "acc": 2}),
        (lambda a, f, x: {"score": a + f, "acc": a}, "score", {"score": 1, "acc": 0}),
        (lambda a, f, x: {"score": float(a), "reward": float(a), "acc": a}, "reward", {"acc": 1}),
        (
            lambda a, f, x: {"score": 2 * a - 1, "reward": 2 * a - 1 + x, "acc": a, "late": x, "long": x < 0},
            "reward",
            {"acc": 2, "late": 1, "long": 0, "score": 0},
        ),
    ],
)
def test_verls_total_is_never_added_to_its_parts(row, total, weights, tmp_path, capsys):
    rows = [row(*parts) for parts in PARTS]
    _, config, found = imported(tmp_path, capsys, rows)
    assert config["reward_weights"] == weights
    assert [one["reward"] for one in found] == [one[total] for one in rows]
    assert [one["correct"] for one in found] == [one["acc"] for one in rows]


def test_shares_follow_their_definition(tmp_path, capsys):
    imported(tmp_path, capsys, [{"score": 3 * a + f + 1, "acc": a, "format": f, "flat": 1} for a, f, _ in PARTS])
    # The parts are independent and vary alike, so their shares go as their weights squared.
    shares = [logs(tmp_path / "run")[1][f"rewards/{name}/share"] for name in ("acc", "format", "flat")]
    assert shares == pytest.approx([0.9, 0.1, 0])


def test_the_logged_shares_are_explains_where_a_reward_is_missing(tmp_path, capsys):
    rows = [{"first": first, "second": second} for first, second in [(0, 5), (1, None), (3, 4), (0, 7)]]
    imported(tmp_path, capsys, rows, "--rewards", "first", "second")
    # The totals are 5, 1, 7 and 7 about a mean of 5; "first" has a mean of 1, and "second" of 16/3 where it is given.
    first, second = 2 * 2 - 1 * 2, (4 - 16 / 3) * 2 + (7 - 16 / 3) * 2
    shares = {one["name"]: one["share"] for one in explain(tmp_path / "run")["rewards"]}
    assert shares["first"] == pytest.approx(first / (first + second))
    assert logs(tmp_path / "run")[1]["rewards/first/share"] == pytest.approx(shares["first"])


def test_named_rewards_and_other_columns(tmp_path, capsys):
    rows = [{"judge": 0.5, "passed": n == 0, "words": 9, "group": "mine", "info": {"a": [1]}} for n in range(2)]
    _, config, found = imported(tmp_path, capsys, rows, "--rewards", "judge=4", "passed", "--correct", "passed")
    assert config["reward_weights"] == {"judge": 4, "passed": 1}
    assert [(row["reward"], row["correct"]) for row in found] == [(3, True), (2, False)]
    assert {"words": 9, "score": 1, "imported/group": "mine", "info": '{"a": [1]}'}.items() <= found[0].items()


def test_missing_and_broken_rewards_are_kept_and_left_out_of_the_means(tmp_path, capsys):
    rows = [{"score": score, "judge": score or "timeout"} for score in (1, 0, None, math.nan, math.inf)]
    screen, _, found = imported(tmp_path, capsys, rows)
    assert "No finite reward was found for 3" in screen and "line 2: 'judge' must be a number, not 'timeout'" in screen
    assert [row["correct"] for row in found] == [True, False, None, None, None]
    assert {"reward": 0.5, "nonfinite/reward": 2}.items() <= logs(tmp_path / "run")[1].items()


def test_no_secret_is_written_and_the_prompt_keeps_its_id(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DEMO_API_KEY", secret := "made-up-value")
    row = {"input": f"use {secret}", "output": "hf_" + "a" * 34, "gts": {"key": secret}, "pred": secret}
    _, _, found = imported(tmp_path, capsys, [row])
    written = json.dumps(found) + (tmp_path / "run/metricsbus/samples.jsonl").read_text()
    assert secret not in written and "hf_a" not in written and written.count("<REDACTED>") == 8
    assert found[0]["prompt_id"] == prompt_id(row["input"])


def test_a_file_as_an_editor_saves_it(tmp_path, capsys):
    lines = [json.dumps(ROW | {"output": "a\u2028b"}, ensure_ascii=False), "", json.dumps(ROW | {"output": "\ud800"})]
    (tmp_path / "1.JSONL").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "._1.jsonl").write_bytes(b"\0\5")
    printed(capsys, "import", tmp_path, "--output", tmp_path / "run")
    assert [row["completion"] for row in examples(tmp_path / "run")] == ["a\u2028b", "\\ud800"]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b'{"input": "p", "outp', [], "2.jsonl, line 1 is cut off"),
        (b"[1]", [], "not a JSON object"),
        ("{}".encode("utf-16"), [], "not UTF-8"),
        ({"input": None}, [], "'input' must be text"),
        (b'{"question": "p"}', [], "no column 'input'"),
        ({"score": "high"}, [], "2.jsonl, line 1: 'score' must be a number, not 'high'"),
        ({"step": 1.5}, [], "whole number"),
        ({"step": 1}, [], "step 1 is in both"),
        ({}, ["--rewards", "nope"], "Those that there are: score"),
        ({}, ["--correct", "nope"], "one of the rewards: score"),
        ({}, ["--split", "a b"], "split's name"),
    ],
)
def test_a_bad_file_names_the_cause_and_leaves_nothing(content, options, cause, tmp_path, capsys):
    folder = sources.verl_dump(tmp_path / "dump", [ROW])
    data = content if isinstance(content, bytes) else json.dumps(ROW | {"step": 2} | content).encode()
    (folder / "2.jsonl").write_bytes(data)
    assert cause in refused(capsys, "import", folder, "--output", tmp_path / "new/run", *options)
    assert list(tmp_path.iterdir()) == [folder]


def test_bad_folders_and_parquet_files(tmp_path, capsys):
    def cause():
        return refused(capsys, "import", tmp_path, "--output", tmp_path / "run")

    assert "found no .parquet or .jsonl" in cause()
    file = tmp_path / "completions_00001.parquet"
    pq.write_table(pa.table({"prompt": ["p"], "completion": ["c"], "advantage": [0.0]}), file)
    assert "no column of numbers" in cause()
    file.write_bytes(file.read_bytes()[:-9])
    assert f"{file} cannot be read as Parquet" in cause()
    (tmp_path / "1.jsonl").touch()
    assert "both .parquet and .jsonl" in cause()
    file.unlink()
    assert "no rows" in cause() and not (tmp_path / "run").exists()


def test_a_run_is_never_overwritten(tmp_path, capsys):
    _, _, before = imported(tmp_path, capsys, [{}])
    for output in ("run", "run/metricsbus"):
        assert "holds a run already" in refused(capsys, "import", tmp_path / "dump", "--output", tmp_path / output)
    assert examples(tmp_path / "run") == before
