import base64
import gzip
import json
import random
import re
import sys

import pytest

from metricsbus.report import curves, samples
from metricsbus.report.html import write_report
from tests.report.runs import exact, record, small


def unpacked(report, name="data"):
    text = re.search(f'id="{name}">([^<]*)', report.read_text("utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(text)))


def test_runs_are_named_by_the_least_that_tells_them_apart(tmp_path):
    runs = [small(tmp_path / name) for name in ("a/out", "b/out", "c/base")]
    report = write_report([*runs, runs[0] / "metricsbus"], tmp_path / "new/report.html")
    assert [run["name"] for run in unpacked(report)["runs"]] == ["a/out", "b/out", "base"]
    assert tmp_path.name not in report.read_text("utf-8") + json.dumps(unpacked(report))


def test_a_long_curve_keeps_its_ends_spikes_and_gaps_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 50)
    odd = {333: 99.0, 334: -99.0, 335: float("nan")}
    record(tmp_path, [(step, "train", exact(1, kl=odd.get(step, step % 3))) for step in range(1, 1001)])
    (run,) = unpacked(write_report([tmp_path], tmp_path / "r.html"))["runs"]
    points = dict(zip(run["series"][0]["x"], run["series"][0]["y"], strict=True))
    assert len(points) <= 50 and points.items() >= {1: 1, 333: 99, 334: -99, 335: None, 1000: 1}.items()
    assert "thinned" in run["notes"][0]


def test_samples_over_the_budget_are_thinned_evenly_and_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "ROW_BUDGET", 30_000)
    monkeypatch.setattr(samples, "TOKEN_BUDGET", 10_000)
    rng = random.Random(0)

    def table(step):
        text = rng.randbytes(1000).hex()
        return {"samples": [{"prompt": f"{step} {text}", "tokens": {"completion": {"text": [str(step), text]}}}]}

    record(tmp_path, [(0, "eval", table(0)), *((step, "train", table(step)) for step in range(100))])
    report = write_report([tmp_path], tmp_path / "r.html")
    (run,) = unpacked(report)["runs"]
    train = [table for table in run["tables"] if table["split"] == "train"]
    assert len(run["tables"]) == len(train) + 1
    assert [table["step"] for table in train] == [*range(0, 100, 8), 99]
    assert [table["step"] for table in train if table["tokens"]] == [0, 32, 64, 96, 99]
    assert unpacked(report, train[4]["rows"])[0]["prompt"].startswith("32 ")
    assert unpacked(report, train[4]["tokens"])[0]["completion"]["text"][0] == "32"
    assert "train samples of 14 of 100 logs" in run["notes"][0] and "token views of 5 of 100" in run["notes"][1]


def test_bad_input_is_named_and_nothing_is_written(tmp_path, monkeypatch):
    run, output = small(tmp_path / "run"), tmp_path / "r.html"
    for runs, target, error, message in [
        ([], output, ValueError, "at least one run"),
        (str(run), output, TypeError, "a list of folders"),
        ([run, tmp_path / "nowhere"], output, FileNotFoundError, "nowhere/metricsbus/metrics.jsonl"),
        ([run], tmp_path, IsADirectoryError, "is a folder"),
        ([run], run / "metricsbus/metrics.jsonl", ValueError, "the run's record"),
    ]:
        with pytest.raises(error, match=message):
            write_report(runs, target)
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(ImportError, match="pip install plotly"):
        write_report([run], output)
    assert not output.exists()
