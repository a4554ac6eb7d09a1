import random

from rich.cells import cell_len

from metricsbus.analysis import text


def test_control_codes_are_spelled_out_and_other_text_is_kept():
    assert text.safe("a\x1b[2J\n\tb\u202e\x9b\ud800 é准") == "a\\x1b[2J b\\u202e\\x9b\\ud800 é准"


def test_an_excerpt_keeps_both_ends():
    assert text.excerpt("start " + "x" * 99 + " answer", 23) == "start  ... xxxxx answer"


def test_tables_align_and_fit_whatever_they_hold():
    rng = random.Random(0)
    for _ in range(50):
        rows = [["".join(rng.choices("ab 准é\x1b\n", k=rng.randrange(200))) + "z", "|", "准" * 99] for _ in range(4)]
        lines = text.table(rows)
        assert len({cell_len(line.split("|")[0]) for line in lines}) == 1
        assert all(line.isprintable() and cell_len(line) <= text.WIDTH for line in lines)


def test_numbers():
    values = [0.37926, 12345.678, 2.5e-5, 0, None, float("nan")]
    assert [text.number(value) for value in values] == ["0.379", "12,345.678", "2.5e-05", "0.000", "-", "nan"]
