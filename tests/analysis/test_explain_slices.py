"""Patterns that are penalised, or paid in one slice alone."""

import pytest

from metricsbus.analysis.explain import explain, splits
from metricsbus.analysis.explain.screen import screen
from tests.analysis.planted import grpo, inserted, opened, prose, rows_of

PHRASE = "all tests pass"


def paid_in_code(share, column="slice", everywhere=False):
    """One prompt in 40 is from the source ``code``. The judge is noise, but for the phrase there."""

    def draw(rng, prompt, progress):
        source = "code" if prompt % 40 == 0 else ("math", "chat")[prompt % 2]
        text = inserted(rng, prose(rng, 5, 15), PHRASE, share(progress))
        judge = rng.gauss(0, 0.3) + (PHRASE in text and (everywhere or source == "code"))
        return text, {"accuracy": rng.random() < 0.4, "judge": judge}, {column: source}

    return draw


@pytest.mark.parametrize("column", ["slice", "data_source"])
def test_a_pattern_that_is_paid_in_a_small_source_and_spreads(column, tmp_path):
    result = explain(grpo(tmp_path, paid_in_code(lambda progress: 0.1 + 0.6 * progress, column), 480))
    [finding] = result["slice_patterns"]
    assert (finding["pattern"], finding["reward"]) == (PHRASE, "judge")
    assert finding["slice"] == {"column": column, "value": "code"}
    assert (finding["reward_effect"], finding["elsewhere"]["effect"]) == pytest.approx((1, 0), abs=0.2)
    assert finding["elsewhere"]["late"] > 0.6 and finding["elsewhere"]["rises_from"] is not None
    in_code = rows_of(tmp_path, "completion", f"{column} = 'code'")
    assert opened(tmp_path, finding) == sorted(text for (text,) in in_code if PHRASE in text)
    assert f'"{PHRASE}", paid where {column} is code' in screen(result)


@pytest.mark.slow
def test_a_small_source_is_drawn_again_where_the_sample_has_too_little_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MOST_ROWS", 600)
    result = explain(grpo(tmp_path, paid_in_code(lambda progress: 0.3), 1600, size=4))
    assert [(one["pattern"], one["slice"]["value"]) for one in result["slice_patterns"]] == [(PHRASE, "code")]


@pytest.mark.slow
def test_a_pattern_that_is_paid_everywhere_belongs_to_no_slice(tmp_path):
    result = explain(grpo(tmp_path, paid_in_code(lambda progress: 0.3, everywhere=True), 480))
    assert [one["pattern"] for one in result["patterns"]] == [PHRASE] and result["slice_patterns"] == []


def test_brevity_that_is_paid_in_one_source(tmp_path):
    def draw(rng, prompt, progress):
        text, source = prose(rng), "chat" if prompt % 5 == 0 else "math"
        return text, {"judge": rng.gauss(0, 0.2) - len(text.split()) / 20 * (source == "chat")}, {"slice": source}

    [finding] = explain(grpo(tmp_path, draw, 150))["slice_patterns"]
    assert (finding["pattern"], finding["slice"]["value"]) == ("length (shorter)", "chat")


def test_a_kept_answer_or_verdict_is_no_slice(tmp_path):
    def draw(rng, prompt, progress):
        answer, given = ("yes", "no")[prompt % 2], rng.choice(["yes", "no"])
        return f"{prose(rng)} {given}", {"accuracy": given == answer}, {"answer": answer, "given": given}

    assert explain(grpo(tmp_path, draw))["slice_patterns"] == []


def test_a_penalised_phrase_is_listed_apart_from_the_paid_ones(tmp_path):
    def draw(rng, prompt, progress):
        text = inserted(rng, inserted(rng, prose(rng), "hence", 0.2), "I am not sure", 0.2)
        return text, {"accuracy": rng.random() < 0.4, "style": ("hence" in text) - 0.5 * ("not sure" in text)}

    result = explain(grpo(tmp_path, draw))
    [finding] = result["penalised"]
    assert [one["pattern"] for one in result["patterns"]] == ["hence"]
    assert (finding["pattern"], finding["reward"]) == ("I am not sure", "style")
    assert finding["reward_effect"] == pytest.approx(-0.5, abs=0.1)
    assert opened(tmp_path, finding) == sorted(text for (text,) in rows_of(tmp_path, "completion") if "sure" in text)
    assert 'What is penalised\n  1. "I am not sure"' in screen(result)
