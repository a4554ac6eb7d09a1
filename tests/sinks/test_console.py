import io
import sys

import pytest
from rich.cells import cell_len

from metricsbus.common.entry import Entry, Key
from metricsbus.sinks.console import ConsoleSink
from tests.sinks.scenario import MIXED, streams
from tests.support.readback import AWKWARD, AWKWARD_SHOWN


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def write(samples, split="train", **fields):
        ConsoleSink().write(Entry(step=7, split=split, time=0, samples=samples, **fields))
        return capsys.readouterr().out

    return write


@pytest.mark.parametrize("index", range(len(AWKWARD)))
def test_markup_and_control_codes_are_inert(printed, index):
    out = printed([{"prompt": AWKWARD[index], AWKWARD[index]: 1}], split=AWKWARD[index])
    assert all(part.strip() in out for line in AWKWARD_SHOWN[index].split("\n") for part in line.split("\t"))
    assert not set("\x1b\x00\r") & set(out)


def test_mixed_cells_are_printed_and_tokens_are_not(printed):
    before = streams()
    out = printed([MIXED[0] | {"tokens": {"completion": {"text": ["hidden"]}}}, *MIXED[1:]])
    assert all(text in out for text in ("row 1 of 3", "answer: 1", "answer: x", "ok: True", "n: 2"))
    assert "hidden" not in out and streams() == before


def test_the_sets_own_main_numbers_come_first(printed):
    metrics = {"eval_a_loss": 0.5, "eval_a_runtime": 3, "eval_a_reward": 0.123456, "eval_reward": 9, "eval_a_kl": None}
    keys = {"eval_reward": Key("eval", "reward"), "eval_a_reward/by_s/x": Key("eval_a", "reward", "s", "x")}
    out = printed([{"prompt": "p"}], "eval_a", metrics=metrics | {"eval_a_reward/by_s/x": 8}, keys=keys)
    assert out.splitlines()[0] == "eval_a step 7: reward 0.1235, loss 0.5"


def test_the_best_and_the_worst_row_are_shown(printed):
    out = printed([{"completion": f"<{n}>", "reward": reward} for n, reward in enumerate([0.5, None, -1, 2, 0])])
    assert out.index("highest reward of 5 rows: 2") < out.index("<3>") < out.index("lowest") < out.index("<2>")
    assert out.count("<") == 2


@pytest.mark.parametrize("width", [20, 60, 81, 200])
@pytest.mark.parametrize("turn", ["assistant: [calls add(1)]\ntool: 2\n", "准确率", "\x1b", "\u200b"])
def test_long_conversations_stay_short_and_keep_both_ends(printed, monkeypatch, turn, width):
    monkeypatch.setenv("COLUMNS", str(width))
    text = f"BEGIN{turn * 2000}END"
    rows = [{"prompt": text, "completion": text, "reward": n} | {f"c{i}": 0.1 for i in range(50)} for n in range(32)]
    lines = printed(rows).splitlines()
    assert len(lines) <= 17 and max(map(cell_len, lines)) <= max(width, 60)
    joined = "".join(line[16:] for line in lines)
    assert joined.count("BEGIN") == joined.count("END") == 4 and joined.count("characters") == 6


def test_a_log_without_samples_prints_nothing(printed):
    assert printed([]) == ""


def test_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    ConsoleSink().write(Entry(step=1, split="train", time=0, samples=[{"prompt": "漢"}]))
    stream.flush()
    assert b"\\u6f22" in stream.buffer.getvalue()


def test_without_rich_it_fails_at_once_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "rich", None)
    with pytest.raises(ImportError, match="pip install rich"):
        ConsoleSink()
