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


def test_prompts_that_share_a_template_show_what_sets_them_apart():
    rng = random.Random(0)

    def filler():
        return "".join(rng.choices("abcdef 准", k=rng.randrange(150, 900)))

    for _ in range(30):
        templates = [(filler(), filler(), filler()) for _ in range(rng.randint(1, 3))]
        slots = [(template, f"X{x}", f"Y{y}") for template in templates for x in range(3) for y in range(2)]
        prompts = [f"{start}{x}{middle}{y}{end}" for (start, middle, end), x, y in slots]
        shown = text.distinct_excerpts(prompts, 100)
        assert all(x in line and y in line for line, (_, x, y) in zip(shown, slots, strict=True))
        assert max(map(cell_len, shown)) <= 100
        assert text.distinct_excerpts(prompts[:1], 100, among=prompts) == shown[:1]


def test_texts_that_fit_or_share_nothing_are_plain_excerpts():
    texts = ["a" * 50 + "1", "a" * 50 + "2", "b" * 200, "b" * 200, ""]
    assert text.distinct_excerpts(texts, 60) == [text.excerpt(one, 60) for one in texts]
