import pytest

from metricsbus.common.entry import Entry
from metricsbus.sinks.choose import from_trainer
from tests.sinks.scenario import HISTOGRAM, LONG_LINES, ODD_KEYS, STEPS, trainer_for
from tests.support.ranks import run_ranks
from tests.support.readback import AWKWARD_SHOWN, Markup, chromium, tensorboard


@pytest.fixture(scope="module", params=[True, False], ids=["rust-loader", "python-loader"])
def board(played, request):
    with tensorboard(played[0] / "runs", fast=request.param) as board:
        yield board


@pytest.fixture(scope="module")
def tables(board):
    return board.tables()


def test_everything_is_in_the_trainers_one_run_and_each_scalar_arrives_once(board, played):
    assert len(board.runs()) == 1
    logged = [(log["step"], pytest.approx(log["loss"])) for log in played[1]["history"] if "loss" in log]
    assert len(logged) == STEPS and board.scalars()["train/loss"] == logged


def test_all_600_rows_come_back_with_their_step(tables):
    assert tables["samples/train"] == [
        (step, [{"prompt": f"train {step}.{i}", "reward": text} for i, text in enumerate(["0", "0.25", "0.5", "0.75"])])
        for step in range(1, STEPS + 1)
    ]


def test_each_split_has_its_own_table_even_after_the_trainer_closed_its_writer(board, tables):
    sizes = {
        split: [(s, len(rows)) for s, rows in tables[f"samples/{split}"]] for split in ("eval_a", "eval_b", "test")
    }
    assert sizes == {"eval_a": [(STEPS, len(AWKWARD_SHOWN))], "eval_b": [(STEPS, 3)], "test": [(STEPS, 4)]}
    assert board.scalars()["train/aux_loss"] == [(STEPS, 4.0)]


def test_awkward_text_is_as_typed_in_its_own_cell(board, tables):
    ((_, rows),) = tables["samples/eval_a"]
    assert rows == [{"prompt": text, "completion": text + "!", "row": str(i)} for i, text in enumerate(AWKWARD_SHOWN)]
    ((_, html),) = board.text()["samples/eval_a"]
    assert {tag for tag, _ in Markup(html).tags} == {"table", "thead", "tbody", "tr", "th", "td", "pre", "br"}


def test_long_lines_are_folded_and_lose_nothing(board, tables):
    assert tables["samples/wide"] == [(STEPS, [{"prompt": LONG_LINES}])]
    ((_, html),) = board.text()["samples/wide"]
    assert max(map(len, Markup(html[html.index("<pre>") :].partition("</pre>")[0]).text.split("\n"))) == 72


def test_mixed_and_missing_cells(tables):
    ((_, rows),) = tables["samples/eval_b"]
    assert [list(row.values()) for row in rows] == [["p", "1", "True", ""], ["p", "x", "", "2"], ["", "", "", "0.5"]]


def test_histograms_keep_their_bins(board):
    histograms = board.histograms()
    assert histograms["train/margin"] == [(step, HISTOGRAM) for step in range(1, STEPS + 1)]
    assert histograms["eval/a_margin"] == histograms["train/pictures_len>3 准"] == [(STEPS, HISTOGRAM)]


def test_the_layout_puts_train_beside_every_eval_set(board):
    assert board.charts() == {
        "loss": {"train/loss", "train/stock/loss", "eval/a_loss", "eval/b_loss"},
        "aux_loss": {"train/aux_loss"},
        "grad_norm": {"train/grad_norm"},
        "learning_rate": {"train/learning_rate"},
        "reward/by_source": {"train/reward/by_source/x", "train/reward/by_source/y/z.1"},
        **{key: {f"train/{key}"} for key in ODD_KEYS[:-1]},
        "test_pass_rate": {"test/pass_rate"},  # where the Trainer's reporter files it
    }


def predict_only(folder):
    trainer = trainer_for(folder, report_to="tensorboard")
    (sink,) = from_trainer(trainer)
    metrics = trainer.predict(trainer.train_dataset).metrics
    sink.write(Entry(step=0, split="test", time=0, metrics=metrics, samples=[{"prompt": "p"}]))
    sink.close()
    reporter = next(callback for callback in trainer.callback_handler.callbacks if hasattr(callback, "tb_writer"))
    return reporter.tb_writer, getattr(reporter, "logging_dir", None)


def test_predict_without_train_writes_under_the_output_dir_and_leaves_the_reporter_alone(tmp_path):
    assert run_ranks(1, predict_only, tmp_path) == [(None, None)]
    with tensorboard(tmp_path / "runs") as board:
        assert board.tables() == {"samples/test": [(0, [{"prompt": "p"}])]}


@pytest.mark.slow
def test_a_browser_shows_awkward_text_as_typed(board):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{board.url}/#text&tagFilter=samples/eval_a")
        table = page.locator("tf-markdown-view table table").first
        table.wait_for()
        assert table.locator(":scope > tbody > tr > td:first-child > pre").all_inner_texts() == AWKWARD_SHOWN
        assert table.locator("a, img, script, strong, em, code").count() == 0
        assert page.title() != "ran"
