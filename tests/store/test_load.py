import json
import math
import shutil

import pytest

from metricsbus import load_run
from metricsbus.common.entry import Entry, Example, Key
from metricsbus.reader import open_run
from metricsbus.store.write_run import write_run
from tests.store.support import AWKWARD, example

ALERT = {"name": "kl_spike", "message": "KL rose to 9 at step 2."}


def exact(count, **metrics):
    return {"metrics": metrics, "counts": dict.fromkeys(metrics, count), "exactness": dict.fromkeys(metrics, "exact")}


@pytest.fixture(params=[1, 2], ids="format {}".format)
def record(request):
    """Writes logs, each given as `(step, split, fields)`, in one of the formats."""

    def write(folder, logs):
        entries = [Entry(step=step, split=split, time=1000.0 + n, **rest) for n, (step, split, rest) in enumerate(logs)]
        if request.param == 2:
            write_run(folder, {}, entries, [])
            return folder
        (folder / "metricsbus").mkdir(parents=True)
        with (
            (folder / "metricsbus/metrics.jsonl").open("w") as file,
            (folder / "metricsbus/samples.jsonl").open("w") as rows,
        ):
            for entry in entries:
                head = {"format": 1, "step": entry.step, "split": entry.split, "time": entry.time}
                body = {
                    name: getattr(entry, name) for name in ("metrics", "counts", "exactness", "histograms", "alerts")
                }
                file.write(json.dumps(head | body) + "\n")
                rows.writelines(json.dumps(head | row) + "\n" for row in entry.samples)
        return folder

    return write


@pytest.fixture
def small(record):
    view = {"completion": {"text": ["sure", " unsure"], "logprob": [-0.01, -9.0], "entropy": [5.0, None]}}
    rows = [
        {"prompt": "apple", "completion": "sure unsure", "reward": 10, "answer": 1, "tokens": view},
        {"prompt": "Banana", "completion": "b", "reward": 9.5, "answer": "x"},
        {"prompt": "cherry", "completion": "c", "reward": None},
    ]
    sliced = {"eval_a_reward/by_source/x": Key("eval_a", "reward", "source", "x")}
    logs = [
        (1, "train", exact(8, reward=0.25) | {"samples": [{"prompt": "early banana", "reward": -1}]}),
        (2, "train", exact(6, reward=0.5) | {"samples": rows, "alerts": [ALERT]}),
        (2, "train", {"metrics": {"note": "text", "mine": None, "stock/reward": 0.4, "epoch": 1.0}}),
        (2, "eval_a", exact(5, eval_a_reward=0.25) | {"samples": [{"prompt": "held out"}]}),
        (2, "eval_a", exact(2, **dict.fromkeys(sliced, 0.5)) | {"keys": sliced}),
        (2, "eval_b", exact(5, eval_b_reward=0.75, eval_reward=0.5) | {"keys": {"eval_reward": Key("eval", "reward")}}),
    ]
    return lambda folder: record(folder, logs)


def test_metrics_are_one_row_a_number_with_count_and_exactness(tmp_path, small):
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


def test_samples_and_alerts(tmp_path, small):
    samples = load_run(small(tmp_path), "samples")
    assert list(samples) == ["step", "split", "time", "prompt", "reward", "completion", "answer", "tokens"]
    assert samples.answer.tolist() == [None, 1, "x", None, None]
    assert samples.reward.sum() == 18.5 and samples.step.tolist() == [1, 2, 2, 2, 2]
    assert samples.tokens[1]["completion"]["logprob"] == [-0.01, -9.0]
    assert load_run(tmp_path, "alerts").to_dict("records") == [{"step": 2, "split": "train", "time": 1001} | ALERT]


def test_awkward_text_comes_back_unchanged(tmp_path, record):
    record(tmp_path, [(1, "train", {"samples": [{"prompt": AWKWARD, "\ud800": 1}]})])
    frame = load_run(tmp_path, "samples")
    assert frame.prompt.tolist() == [AWKWARD] and frame["\ud800"].sum() == 1


def test_the_record_is_found_by_its_own_folder_or_a_copy(tmp_path, small):
    whole = load_run(small(tmp_path / "run"))
    shutil.copytree(tmp_path / "run/metricsbus", tmp_path / "copy")
    assert whole.equals(load_run(str(tmp_path / "run/metricsbus"))) and whole.equals(load_run(tmp_path / "copy"))


def test_a_killed_run_loads_up_to_its_last_whole_line(tmp_path, small):
    file = small(tmp_path) / "metricsbus/metrics.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    assert set(load_run(tmp_path).split) == {"train", "eval_a"}


@pytest.mark.parametrize("table", ["metrics", "samples", "alerts"])
def test_an_empty_table_keeps_its_columns(tmp_path, record, table):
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


def test_an_unknown_table_lists_the_known_ones(tmp_path, small):
    with pytest.raises(ValueError, match="metrics, examples, prompts, samples, alerts; got 'rows'"):
        load_run(small(tmp_path), "rows")


def test_points_and_logs_tell_each_keys_split_and_slice(tmp_path, small):
    run = open_run(small(tmp_path))
    points = [point for point in run.points().to_pylist() if point["name"] == "reward" and point["split"] != "train"]
    assert [(point["split"], point["slice_column"], point["slice_value"]) for point in points] == [
        ("eval_a", "", ""),
        ("eval_a", "source", "x"),
        ("eval_b", "", ""),
        ("eval", "", ""),
    ]
    logs = list(run.logs())
    assert [point["log"] for point in points] == [logs[n].id for n in (3, 4, 5, 5)]
    assert [table.log for table in run.samples()] == [logs[n].id for n in (0, 1, 3)]
    assert logs[5].entry.key("eval_reward") == Key("eval", "reward") and run.name == tmp_path.name


@pytest.mark.parametrize("table", ["metrics", "samples", "examples"])
@pytest.mark.parametrize("steps", [None, 2, [], [5, 1], range(2, 5), range(5, 0, -2), range(10**12)], ids=str)
def test_part_of_a_table_is_what_filtering_the_whole_gives(tmp_path, table, steps):
    logs = [(step, split) for step in range(6) for split in ("train", "eval")]
    entries = [Entry(step=step, split=split, time=0, metrics={"x": 1}, samples=[{"x": 1}]) for step, split in logs]
    write_run(tmp_path, {}, entries, [example(step, split) for step, split in logs])
    part = load_run(tmp_path, table, steps=steps, splits="eval", columns=["split", "step"])
    wanted = range(6) if steps is None else [steps] if isinstance(steps, int) else steps
    assert part.values.tolist() == [["eval", step] for step in range(6) if step in wanted]


@pytest.mark.parametrize("table", ["metrics", "samples", "examples", "alerts"])
def test_asking_for_a_split_that_the_run_lacks_names_those_that_it_has(tmp_path, table):
    entries = [Entry(step=1, split=split, time=0, metrics={"x": 1}) for split in ("train", "eval_a")]
    write_run(tmp_path, {}, entries, [example(1, "train"), example(1, "eval_a")])
    with pytest.warns(UserWarning, match=r"no rows in \['eval'\]; it has logged \['train', 'eval_a'\]"):
        assert load_run(tmp_path, table, splits="eval").empty


def test_prompts_count_the_attempts(tmp_path):
    cells = [{"prompt": "p", "reward": float(right), "correct": right} for right in (True, False, True)]
    examples = [Example(step=1, split=split, prompt_id="a", cells=row) for split in ("train", "eval") for row in cells]
    write_run(tmp_path, {"method": "grpo"}, [], examples)
    frame = load_run(tmp_path, "prompts", splits="eval", columns=["split", "attempts", "right"])
    assert frame.values.tolist() == [["eval", 3, 2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": "1"}, "steps takes one int or several; got '1'"),
        ({"splits": [1]}, "splits takes one str"),
        ({"columns": "rewards"}, "there is no column 'rewards'; the columns are .*'reward'"),
        ({"table": "prompts", "steps": 1}, "takes no steps"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, arguments, message):
    write_run(tmp_path, {}, [], [example(reward=1.0)])
    with pytest.raises((TypeError, ValueError), match=message):
        load_run(tmp_path, **{"table": "examples"} | arguments)
