import math
import shutil

import pytest

from metricsbus.report.load import load_run
from tests.report.runs import ALERT, record, small
from tests.support.readback import AWKWARD


def test_metrics_are_one_row_a_number_with_count_and_exactness(tmp_path):
    frame = load_run(small(tmp_path))
    assert list(frame) == ["step", "split", "key", "value", "count", "exactness", "time"]
    assert frame[frame.key == "reward"].drop(columns="key").values.tolist() == [
        [1, "train", 0.25, 8, "exact", 1000],
        [2, "train", 0.5, 6, "exact", 1001],
        [2, "eval_a", 0.25, 5, "exact", 1003],
        [2, "eval_b", 0.75, 5, "exact", 1005],
        [2, "eval", 0.5, 5, "exact", 1005],
    ]
    (mine,) = frame[frame.key == "mine"].to_dict("records")
    assert math.isnan(mine["value"]) and math.isnan(mine["count"]) and mine["exactness"] == "trainer"
    assert "note" not in set(frame.key)


def test_samples_and_alerts(tmp_path):
    samples = load_run(small(tmp_path), "samples")
    assert list(samples) == ["step", "split", "time", "prompt", "reward", "completion", "answer", "tokens"]
    assert samples.answer.tolist() == [None, 1, "x", None, None]
    assert samples.reward.sum() == 18.5 and samples.step.tolist() == [1, 2, 2, 2, 2]
    assert samples.tokens[1]["completion"]["logprob"] == [-0.01, -9.0]
    assert load_run(tmp_path, "alerts").to_dict("records") == [{"step": 2, "split": "train", "time": 1001} | ALERT]


def test_awkward_text_comes_back_unchanged(tmp_path):
    record(tmp_path, [(1, "train", {"samples": [{"prompt": text, "\ud800": 1} for text in AWKWARD]})])
    frame = load_run(tmp_path, "samples")
    assert frame.prompt.tolist() == AWKWARD and frame["\ud800"].sum() == len(AWKWARD)


def test_the_record_is_found_by_its_own_folder_or_a_copy(tmp_path):
    whole = load_run(small(tmp_path / "run"))
    shutil.copytree(tmp_path / "run/metricsbus", tmp_path / "copy")
    assert whole.equals(load_run(str(tmp_path / "run/metricsbus"))) and whole.equals(load_run(tmp_path / "copy"))


def test_a_killed_run_loads_up_to_its_last_whole_line(tmp_path):
    file = small(tmp_path) / "metricsbus/metrics.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    assert set(load_run(tmp_path).split) == {"train", "eval_a"}


@pytest.mark.parametrize("table", ["metrics", "samples", "alerts"])
def test_an_empty_table_keeps_its_columns(tmp_path, table):
    frame = load_run(record(tmp_path, [(0, "train", {})]), table)
    assert frame.empty and {"step", "split", "time"} <= set(frame) and frame.step.dtype == "int64"


def test_no_record_says_where_it_looked(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        load_run(tmp_path)
    assert str(tmp_path / "metricsbus/metrics.jsonl") in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*damaged")
def test_another_tools_file_is_no_record(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n')
    with pytest.raises(FileNotFoundError, match="no metricsbus record"):
        load_run(tmp_path)


def test_an_unknown_table_lists_the_known_ones(tmp_path):
    with pytest.raises(ValueError, match="metrics, samples, alerts; got 'rows'"):
        load_run(small(tmp_path), "rows")
