import io
import sys

import pytest

from metricsbus.entry import Entry
from metricsbus.sinks.console import ConsoleSink
from tests.sinks.scenario import MIXED, streams
from tests.support.readback import AWKWARD, AWKWARD_SHOWN


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def write(samples, split="train"):
        ConsoleSink().write(Entry(step=7, split=split, time=0, metrics={"loss": 1.0}, samples=samples))
        return capsys.readouterr().out

    return write


@pytest.mark.parametrize("index", range(len(AWKWARD)))
def test_markup_and_control_codes_are_inert(printed, index):
    out = printed([{"prompt": AWKWARD[index], AWKWARD[index]: 1}], split=AWKWARD[index])
    assert all(part.strip() in out for line in AWKWARD_SHOWN[index].split("\n") for part in line.split("\t"))
    assert not set("\x1b\x00\r") & set(out)


def test_mixed_cells_are_printed_and_tokens_are_not(printed):
    before = streams()
    out = printed([*MIXED, {"prompt": "q", "tokens": {"completion": {"text": ["hidden"]}}}])
    assert all(text in out for text in ("train samples at step 7", "answer: 1", "answer: x", "ok: True", "n: 0.5"))
    assert "hidden" not in out and streams() == before


def test_what_is_left_out_is_marked(printed):
    out = printed([{"completion": "a\n" * 500}] * 20)
    assert "8 of 20 rows" in out and out.count("[... 400 characters cut ...]") == 8


def test_a_log_without_samples_prints_nothing(printed):
    assert printed([]) == ""


def test_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    ConsoleSink().write(Entry(step=1, split="train", time=0, samples=[{"prompt": "漢"}]))
    assert b"\\u6f22" in stream.buffer.getvalue()


def test_without_rich_it_fails_at_once_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "rich", None)
    with pytest.raises(ImportError, match="pip install rich"):
        ConsoleSink()
