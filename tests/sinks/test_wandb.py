import hashlib
import json

import pytest
from PIL import Image

from metricsbus.common.entry import Entry
from metricsbus.sinks.wandb import WandbSink, media_name
from tests.sinks.scenario import ALERT, HISTOGRAM, STEPS
from tests.support.readback import AWKWARD_SHOWN, Markup, WandbRun


@pytest.fixture(scope="module")
def run(played):
    return WandbRun(played[0])


def test_each_scalar_arrives_once(run, played):
    history = played[1]["history"]
    assert run.scalars["train/loss"] == [(log["step"], log["loss"]) for log in history if "loss" in log]
    assert len(run.scalars["train/loss"]) == STEPS
    assert run.scalars["eval/a_loss"] == [(STEPS, log["eval_a_loss"]) for log in history if "eval_a_loss" in log]


def test_all_600_rows_come_back_and_each_log_holds_only_its_own(run):
    assert run.tables["samples/train"] == [
        (step, [{"step": step, "prompt": f"train {step}.{i}", "reward": i / 4} for i in range(4)])
        for step in range(1, STEPS + 1)
    ]


def test_train_and_each_eval_set_have_their_own_table_at_one_step(run):
    last = {key: logs[-1] for key, logs in run.tables.items()}
    assert {step for step, _ in last.values()} == {STEPS}
    sizes = {split: len(last[f"samples/{split}"][1]) for split in ("train", "eval_a", "eval_b", "test")}
    assert sizes == {"train": 4, "eval_a": len(AWKWARD_SHOWN), "eval_b": 3, "test": 4}


def test_awkward_text_is_as_typed_and_tokens_are_no_column(run):
    ((_, rows),) = run.tables["samples/eval_a"]
    assert [row["prompt"] for row in rows] == AWKWARD_SHOWN
    assert list(rows[0]) == ["step", "prompt", "completion", "row"]


def test_only_a_mixed_column_becomes_text(run):
    ((_, rows),) = run.tables["samples/eval_b"]
    columns = {name: [row[name] for row in rows] for name in ("answer", "ok", "n")}
    assert columns == {"answer": ["1", "x", None], "ok": [True, None, None], "n": [None, 2, 0.5]}


def test_histograms_follow_the_trainers_names_and_axis(run):
    assert run.histograms["train/margin"] == [(step, HISTOGRAM) for step in range(1, STEPS + 1)]
    assert run.histograms["eval/b_margin"] == run.histograms["train/pictures_len>3 准"] == [(STEPS, HISTOGRAM)]


def test_pictures_go_with_their_rows_in_the_tables_artifact(played):
    """W&B's pages draw a table from its artifact, which an offline run keeps in a staging folder."""
    staged = [path for path in (played[0] / "staged").rglob("*") if path.is_file()]
    contents = {path.read_bytes() for path in staged}
    [table] = [json.loads(data) for data in contents if b'"images_"' in data]
    assert table["columns"] == ["step", "images", "images_"]
    by_hash = {hashlib.sha256(path.read_bytes()).hexdigest(): path for path in staged}

    def colour(cell):
        red, _, blue = Image.open(by_hash[cell["sha256"]]).getpixel((4, 4))
        return "red" if red > blue else "blue"

    shown = {own: [colour(cell) for cell in cells or ()] for _, own, cells in table["data"]}
    assert shown == {0: [], 1: ["red", "blue"], 2: ["red"]}


def test_an_alert_is_sent_once(run):
    assert run.alerts == [{"title": "kl_spike (train, step 3)", "text": ALERT["message"], "level": "WARN"}]


def test_the_token_view_is_logged_where_rows_have_one(run):
    assert list(run.html) == ["tokens/eval_a"]
    ((step, html),) = run.html["tokens/eval_a"]
    page = Markup(html)
    assert step == STEPS and all(text + "!" in page.text for text in AWKWARD_SHOWN)
    assert not {"script", "img", "link", "a", "think"} & {tag for tag, _ in page.tags}


def test_a_split_of_any_name_gets_a_table(run):
    ((_, rows),) = next(logs for key, logs in run.tables.items() if key.startswith("samples/eval_openai_gsm8k"))
    assert rows[0]["prompt"] == f"long {STEPS}.0"
    assert len({media_name(split) for split in ("eval_a/b", "eval_a b", "eval_a_b", "x" * 200, "x" * 201)}) == 5


def test_no_global_random_stream_is_touched(played):
    disturbed = played[1]["disturbed"]
    assert len(disturbed) > STEPS and not any(disturbed)


def test_rows_with_no_run_to_take_them_say_so():
    with pytest.raises(RuntimeError, match="no active W&B run"):
        WandbSink().write(Entry(step=1, split="train", time=0, samples=[{"prompt": "p"}]))
