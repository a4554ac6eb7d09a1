"""Slice values and tool names are redacted before they become keys. Every name and secret here is made up."""

import json
import re
import secrets
import zlib

import pytest
from transformers import EarlyStoppingCallback

from metricsbus import load_run
from metricsbus.observations.online import Completions
from metricsbus.sinks.scrub import mirror_without_text
from metricsbus.text import labels
from metricsbus.text.labels import Labeler
from tests.promises.support import Keeping
from tests.promises.test_secrets import readable
from tests.support import stock
from tests.support.ranks import run_ranks
from tests.support.runs import collector_of, lines, windows

NAMES = ("JaneExample", "John Example/Jr")
TOKEN = "hf_" + "Zq" * 17
ROWS = [{"x": float(x), "labels": 0.0, "source": (*NAMES, "public")[x % 3]} for x in range(12)]
BUS = {"slice_by": "source", "redact": lambda text: re.sub("J.*Example(/Jr)?", "[name]", text)}


def slices(logs, key="x"):
    return {name.partition("/by_source/")[2]: x for name, x in logs.items() if name.startswith(f"{key}/by_source/")}


def assert_no_file_has(folder, *words):
    for path in folder.rglob("*"):
        assert not path.is_file() or not [word for word in words if word in readable(path)], path


def train(out, resume=None):
    def also(trainer, inputs):
        trainer.metrics.samples(score=inputs["x"])
        trainer.metrics.mean("given", inputs["x"], slice_by={"source": [NAMES[0]] * len(inputs["x"])})

    config = {"per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 3}
    trainer = stock.plain(out, BUS, ROWS, also=also, **config)
    trainer.train(resume)
    return windows(trainer)[-1]


@pytest.mark.trl_latest  # older Trainers cannot resume on several CPU ranks
def test_values_that_redact_alike_stay_apart_on_all_ranks_and_across_a_resume(tmp_path):
    whole = run_ranks(2, train_with_a_salt_of_its_own, tmp_path)
    resumed = run_ranks(2, train_with_a_salt_of_its_own, tmp_path, str(tmp_path / "checkpoint-3"))
    found = slices(whole[0])
    assert all(slices(logs) == found for logs in (*whole, *resumed))
    # The means of 0, 3, 6, 9 and of the two runs of numbers above those.
    assert sorted(found.values()) == [4.5, 5.5, 6.5] and found["public"] == 6.5
    assert [found[label] for label in slices(resumed[0], "given")] == [4.5]
    assert load_run(tmp_path, "examples").groupby("slice").score.mean().to_dict() == found
    assert_no_file_has(tmp_path, "JaneExample", "John")


def train_with_a_salt_of_its_own(*args):
    """Test ranks fork from one process, and so would share its salt by accident."""
    labels._SALT_OF_THIS_PROCESS = secrets.token_hex(16)
    return train(*args)


def test_a_label_cannot_be_worked_out_from_a_guess():
    one, other = Labeler(BUS["redact"]), Labeler(BUS["redact"])
    other.set_salt("another")
    assert re.fullmatch("name-[0-9a-f]{10}", one(NAMES[0])) and one(NAMES[0]) != other(NAMES[0])
    assert one(TOKEN) != one(TOKEN + "x") and one(TOKEN).startswith("REDACTED-")


def test_other_labels_are_spelled_as_they_were_and_a_redact_that_fails_withholds():
    values = ["math", 3, None, float("nan"), "two words"]
    expected = ["math", "3", "missing", "missing", f"two_words-{zlib.crc32(b'two words'):08x}"]
    assert list(map(Labeler(BUS["redact"]), values)) == expected
    assert Labeler(lambda text: 1 / 0)("math").startswith("REDACTED-")


@pytest.mark.parametrize(
    ("label", "best"), [(NAMES[0], 4.5), (f"John_Example/Jr-{zlib.crc32(NAMES[1].encode()):08x}", 5.5)]
)
def test_the_metric_for_the_best_model_may_name_a_redacted_value(tmp_path, label, best):
    config = {"metric_for_best_model": f"x/by_source/{label}", "load_best_model_at_end": True, "max_steps": 2}
    config |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    sink = Keeping()
    trainer = stock.plain(tmp_path, BUS | {"sinks": [sink]}, ROWS, callbacks=[EarlyStoppingCallback()], **config)
    trainer.train()
    assert trainer.state.best_metric == best
    logged = json.dumps([trainer.state.log_history, lines(tmp_path), [entry.metrics for entry in sink.entries]])
    assert "by_source/name-" in logged and "Example" not in logged


def test_a_secret_as_a_tools_name_is_in_no_key(tmp_path):
    def calling(name):
        return [
            {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": {}}}]}
        ]

    class Agent(stock.Recording):
        def also(self, inputs):
            chats = [calling(TOKEN), calling(NAMES[0])]
            seen = Completions(prompts=["p"] * 2, completions=chats, completion_ids=[[1]] * 2, truncated=[False] * 2)
            collector_of(self.metrics).observe(seen)

    trainer = stock.plain(tmp_path, BUS, ROWS, kind=Agent, max_steps=2, save_strategy="steps", save_steps=1)
    trainer.train()
    calls = {key: n for key, n in windows(trainer)[-1].items() if re.fullmatch("tools/[^/]+/calls", key)}
    assert {re.sub("-[0-9a-f]{10}", "", key): n for key, n in calls.items()} == {
        "tools/REDACTED/calls": 2,
        "tools/name/calls": 2,
    }
    assert_no_file_has(tmp_path, TOKEN, NAMES[0])


def test_the_salt_stays_out_of_an_upload(tmp_path):
    train(tmp_path / "out")
    name = "checkpoint-3/metricsbus_state.json"
    mirror_without_text(tmp_path / "out", [name], tmp_path / "mirror")
    saved, uploaded = (json.loads((tmp_path / folder / name).read_text()) for folder in ("out", "mirror"))
    assert saved.pop("salt") and uploaded == saved
