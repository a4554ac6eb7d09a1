"""The checkpoints and records in tests/formats resume to the values of a run that was never interrupted.

Each sample is what `train` below left, without the Trainer's own files. Release 0.1.0 made those of format 1.
"""

import json
import shutil
from pathlib import Path

import pytest

from metricsbus import load_run
from tests.formats import make
from tests.support import stock, tiny
from tests.support.runs import assert_has, lines, no_notices, notices, windows

FORMATS = Path(__file__).parent.parent / "formats"
STATE = "checkpoint-3/metricsbus_state.json"
UNREPEATABLE = ("throughput/", "time/", "step_time", "loss", "grad_norm")

pytestmark = pytest.mark.trl_latest


def length(completion_ids, **_):
    return [len(ids) % 3 / 2 for ids in completion_ids]


def train(method, out, resume=None):
    """The checkpoint at step 3 falls after one log, and in the middle of the next one's window."""
    config = {"max_steps": 4, "logging_steps": 2, "save_strategy": "steps", "save_steps": 3}
    bus = {"slice_by": "source", "max_samples": 4}
    if method == "grpo":
        config |= {"per_device_train_batch_size": 4, "beta": 0.05}
        trainer = stock.grpo(out, bus, [stock.by_number, length], tiny.prompts(8), **config)
    else:
        trainer = stock.dpo(out, bus, tiny.pairs(12), per_device_train_batch_size=3, **config)
    with no_notices():
        trainer.train(resume)
    return {key: value for key, value in windows(trainer)[-1].items() if not key.startswith(UNREPEATABLE)}


@pytest.fixture(scope="module", params=["grpo", "dpo"])
def whole(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    return request.param, out, train(request.param, out)


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_a_sample_resumes_to_the_values_of_a_whole_run(whole, version, tmp_path):
    (method, source, expected), sample = whole, FORMATS / version / whole[0]
    shutil.copytree(source / "checkpoint-3", tmp_path / "checkpoint-3")
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    found = train(method, tmp_path, str(tmp_path / "checkpoint-3"))
    (before, then, _), (first, second, _) = lines(sample), lines(tmp_path)
    # A metric that the sample's release did not have can cover only the steps since the resume.
    known = {key: value for key, value in then["metrics"].items() if not key.startswith(UNREPEATABLE)}
    assert found.keys() == expected.keys() and first == before
    assert_has(found, known)
    assert_has(expected, known)
    assert all(second["counts"][key] == then["counts"][key] for key in known if key.startswith(("reward", "entropy")))
    assert {key: one["counts"] for key, one in second["histograms"].items()} == {
        key: one["counts"] for key, one in then["histograms"].items()
    }
    shown, whole_table = (list(load_run(run, "samples", steps=4).prompt) for run in (tmp_path, source))
    if (version, method) == ("1", "grpo"):  # its rows have no KL, so the highest is that since the resume
        window = load_run(source, "examples", steps=[3, 4])
        assert set(shown) == {
            window.prompt[window.reward.idxmax()],
            window.prompt[window.query("step == 4").kl.idxmax()],
        }
    else:
        assert shown == whole_table
    with notices() as heard:
        steps = list(load_run(tmp_path, "examples").step)
    kept = [step for step in load_run(source, "examples").step if version != "1" or step == 4]
    assert steps == kept and ["earlier release" in message for message in heard] == [True] * (version == "1")


@pytest.mark.parametrize("method", ["grpo", "dpo"])
@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_a_sample_opens_with_every_number_and_row(version, method):
    sample = FORMATS / version / method
    logged = [(log["step"], *item) for log in lines(sample) for item in log["metrics"].items()]
    loaded = load_run(sample, columns=["step", "key", "value"])
    assert list(map(tuple, loaded.values)) == logged and any("/by_source/" in key for _, key, _ in logged)
    assert list(load_run(sample, "samples").prompt) == [row["prompt"] for row in lines(sample, "samples")] != []


@pytest.mark.parametrize(
    "sample", sorted(FORMATS.glob("*/*/tables.json")), ids=lambda path: "/".join(path.parts[-3:-1])
)
def test_a_sample_gives_every_table_as_the_release_that_wrote_it_did(sample):
    found = make.tables(sample.parent)
    for name, then in json.loads(sample.read_text()).items():
        columns = [found[name]["columns"].index(column) for column in then["columns"]]
        assert [[row[column] for column in columns] for row in found[name]["data"]] == then["data"], name
