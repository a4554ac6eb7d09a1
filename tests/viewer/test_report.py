import base64
import gzip
import json
import math
import random
import re
import subprocess
import sys
from itertools import pairwise

import pytest

from metricsbus.text.content import cut
from metricsbus.viewer import curves, logs, packs
from metricsbus.viewer.report import write_report
from tests.viewer.runs import exact, example, record, small


class Report:
    def __init__(self, runs, output):
        self.text = write_report(runs, output).read_text("utf-8")
        packed = dict(re.findall(r'<script type="text/plain" id="(\w+)">([^<]*)', self.text))
        self.parts = {name: json.loads(gzip.decompress(base64.b64decode(text))) for name, text in packed.items()}
        self.packs = sorted(self.parts["contents"]["packs"], key=lambda pack: pack["step"])

    def answers(self, question):
        return [self.parts[part] for name, _, part in self.parts["contents"]["answers"] if name == question]


def test_runs_are_named_by_the_least_that_tells_them_apart(tmp_path):
    runs = [small(tmp_path / name) for name in ("a/out", "b/out", "c/base")]
    report = Report([*runs, runs[0] / "metricsbus"], tmp_path / "new/report.html")
    assert [run["name"] for run in report.answers("summary")] == ["a/out", "b/out", "base"]
    assert tmp_path.name not in report.text + json.dumps(report.parts)


def test_a_comparison_does_not_give_away_paths(tmp_path):
    def run(name):
        args = {"output_dir": str(tmp_path / name), "resume_from_checkpoint": str(tmp_path / name / "checkpoint-1")}
        return record(tmp_path / name, [], [example(0, "eval", prompt="p", reward=1.0)], args=args, model=f"org/{name}")

    report = Report([run("a"), run("b")], tmp_path / "report.html")
    assert [(row["a"], row["b"]) for row in report.answers("comparison")[-1]["config"]] == [
        (".../a/checkpoint-1", ".../b/checkpoint-1"),
        ("org/a", "org/b"),
    ]


def test_a_long_curve_keeps_its_ends_spikes_gaps_and_alerts_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 50)
    monkeypatch.setattr(logs, "MAX_HISTOGRAMS", 20)
    odd, alert = {333: 99.0, 334: -99.0, 335: math.nan}, {"name": "truncation", "message": "Cut off."}

    def fields(step):
        histograms = {"hist/length": {"edges": [0, step], "counts": [1]}}
        return exact(1, kl=odd.get(step, step % 3)) | {"alerts": [alert] * (step == 700), "histograms": histograms}

    report = Report([record(tmp_path, [(step, "train", fields(step)) for step in range(1, 1001)])], tmp_path / "r.html")
    [[line]], [histograms] = report.answers("curves"), report.answers("histograms")
    points = dict(zip(line["x"], line["y"], strict=True))
    assert len(points) <= 50 and points.items() >= {1: 1, 333: 99, 334: -99, 335: None, 700: 1, 1000: 1}.items()
    assert "thinned" in line["note"]
    assert [log["edges"][1] for log in histograms["logs"]] == [*range(1, 1001, 64), 1000]
    assert "17 of 1,000" in histograms["notes"][0]


def test_samples_over_the_budget_are_thinned_evenly_and_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "ROW_BUDGET", 30_000)
    monkeypatch.setattr(packs, "TOKEN_BUDGET", 10_000)
    rng = random.Random(0)

    def table(step):
        text = rng.randbytes(1000).hex()
        return {"samples": [{"prompt": f"{step} {text}", "tokens": {"completion": {"text": [str(step), text]}}}]}

    record(tmp_path, [(0, "eval", table(0)), *((step, "train", table(step)) for step in range(100))])
    report = Report([tmp_path], tmp_path / "r.html")
    train = [pack for pack in report.packs if pack["split"] == "train"]
    steps, coloured = [pack["step"] for pack in train], [pack for pack in train if pack["tokens"]]
    assert len(report.packs) == len(train) + 1 and 12 <= len(train) <= 20
    assert (steps[0], steps[-1]) == (0, 99) and max(b - a for a, b in pairwise(steps)) <= 8
    assert {pack["step"] for pack in coloured} >= {0, 32, 64, 99} and len(coloured) < 9
    for pack in coloured:
        assert report.parts[pack["rows"]][0]["cells"]["prompt"].startswith(f"{pack['step']} ")
        assert report.parts[pack["tokens"]][0]["completion"]["text"][0] == str(pack["step"])
    notes = " ".join(report.answers("summary")[0]["notes"])
    assert f"{len(report.packs)} of 101 sampled rows" in notes and "token colours of" in notes


def test_an_example_gets_the_token_view_of_its_own_sampled_row(tmp_path):
    long = "".join(map(str, range(300)))
    cells = [("a", "same", 0), ("b", "same", 1), ("a", "same", 2), ("a", long, 3), ("a", "not sampled", 3)]
    examples = [example(1, prompt=prompt, completion=text, group=group) for prompt, text, group in cells]
    samples = [
        {"prompt": prompt, "completion": cut(text, 100), "group": group, "tokens": {"completion": {"text": [str(n)]}}}
        for n, (prompt, text, group) in enumerate(cells[:-1])
    ]
    report = Report(
        [record(tmp_path, [(4, "train", exact(5, kl=0) | {"samples": samples[::-1]})], examples)], tmp_path / "r.html"
    )
    [pack] = report.packs
    assert [views and views["completion"]["text"][0] for views in report.parts[pack["tokens"]]] == [*"0123", None]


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


def test_writing_a_report_needs_no_training_library(tmp_path):
    run = record(
        tmp_path, [(1, "train", exact(1, kl=0))], [example(1, prompt="p", completion="c", reward=1.0, group=0)]
    )
    program = "import sys; from metricsbus.cli import main; main(); print({'torch', 'transformers'} & set(sys.modules))"
    command = [sys.executable, "-c", program, "report", str(run), "-o", str(tmp_path / "r.html")]
    assert subprocess.check_output(command, text=True).splitlines() == [str(tmp_path / "r.html"), "set()"]
