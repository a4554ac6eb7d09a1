import math

import pytest
import torch

from metricsbus import Entry
from metricsbus.notices import Notices
from metricsbus.sinks.record import Record, read_lines
from tests.support.runs import lines, no_notices, notices

AWKWARD = "<think>|`\n</pre><script>![](x) =1+1 \ud800 \u2028\x85\x00 é\\ud800"


def entry(step, **fields):
    return Entry(step=step, split="train", time=float(step), **fields)


def test_lines_are_strict_json_and_text_stays_as_typed(tmp_path):
    metrics = {"nan": math.nan, "tensor": torch.ones(1), "text": AWKWARD}
    Record(tmp_path, Notices()).write(entry(1, metrics=metrics, samples=[{"prompt": AWKWARD}, {"prompt": 1}]))
    assert lines(tmp_path)[0]["metrics"] == {"nan": None, "tensor": [1], "text": AWKWARD}
    assert [(row["step"], row["split"], row["prompt"]) for row in lines(tmp_path, "samples")] == [
        (1, "train", AWKWARD),
        (1, "train", 1),
    ]


def test_a_file_cut_at_any_byte_loads_and_can_be_added_to(tmp_path):
    record, path = Record(tmp_path, Notices()), tmp_path / "metricsbus" / "metrics.jsonl"
    record.write(entry(1)), record.write(entry(2))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with no_notices():
            assert [line["step"] for line in read_lines(path)] in ([], [1], [1, 2])
        record.write(entry(3))
        assert [line["step"] for line in lines(tmp_path)] == [1, 3][whole[:size].count(b"\n") == 0 :]


def test_a_damaged_line_or_a_newer_format_names_the_file(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('junk\n{"format": 1, "step": 1, "split": "train", "time": 0}\n')
    with notices() as heard:
        assert len(list(read_lines(path))) == 1
    assert len(heard) == 1 and f"line 1 of {path}" in heard[0]
    path.write_text('{"format": 2}\n')
    with pytest.raises(ValueError, match=r"metrics\.jsonl has format 2"):
        list(read_lines(path))


def test_what_a_rewind_takes_out_is_set_aside(tmp_path):
    record = Record(tmp_path, Notices())
    for step in (1, 2, 3):
        record.write(entry(step, samples=[{"prompt": "p"}]))
    record.rewind(2)
    for name in ("metrics", "samples"):
        assert [line["step"] for line in lines(tmp_path, name)] == [1, 2]
        assert [line["step"] for line in read_lines(tmp_path / f"metricsbus/superseded/1/{name}.jsonl")] == [3]
