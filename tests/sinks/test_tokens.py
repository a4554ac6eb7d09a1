import pytest

from metricsbus.sinks.tokens import MAX_TOKENS, page
from tests.support.readback import AWKWARD, AWKWARD_SHOWN, Markup, chromium


def test_rows_without_tokens_give_no_page():
    assert page([{"prompt": "p"}], "train") is None


def test_a_page_is_bounded_and_says_how_many_rows_it_holds():
    size = MAX_TOKENS // 4
    row = {"tokens": {side: {"text": ["a"] * size, "logprob": [-1.0] * size} for side in ("chosen", "rejected")}}
    markup = Markup(page([row] * 5, "train"))
    assert "2 of 5 rows" in markup.text
    assert sum(attributes.get("title") == "log-prob -1" for _, attributes in markup.tags) == MAX_TOKENS


def test_what_the_model_did_not_write_is_marked_and_not_coloured():
    view = {"text": ["call", "result", " [cut]"], "logprob": [-5.0, -5.0, None], "environment": [False, True, None]}
    markup = Markup(page([{"tokens": {"completion": view}}], "train"))
    spans = [(attributes["class"], attributes["title"]) for _, attributes in markup.tags if "title" in attributes]
    assert spans == [("logprob0", "log-prob -5"), ("environment", "written by a tool or the environment"), ("", "")]
    assert "callresult" in markup.text and "written by a tool" in markup.text
    assert "written by" not in page([{"tokens": {"completion": {"text": ["a"], "logprob": [-1.0]}}}], "train")


@pytest.mark.slow
def test_a_browser_colours_tokens_by_the_chosen_score_with_no_script():
    view = {"text": ["sure", "unsure", "unknown"], "logprob": [-0.01, -9, None], "logratio": [3, 0, None]}
    awkward = {"text": AWKWARD, "logprob": [-1] * len(AWKWARD)}
    with chromium() as browser:
        tab = browser.new_page(java_script_enabled=False)
        tab.set_content(page([{"prompt": "p", "tokens": {"chosen": view, "rejected": awkward}}], "train"))
        spans = tab.locator("pre span")

        def coloured():
            colours = spans.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)")
            return [not colour.endswith(", 0)") for colour in colours[:3]]

        assert spans.all_text_contents()[3:] == AWKWARD_SHOWN
        assert coloured() == [False, True, False]
        tab.get_by_label("log-ratio").check()
        assert coloured() == [True, False, False]
        assert tab.get_by_label("entropy").count() == 0
