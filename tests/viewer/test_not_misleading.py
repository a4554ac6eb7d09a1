"""The verdict on the curves, a habit's own curve, and the places where the page could give a wrong impression."""

import json
import random
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from metricsbus import check
from tests.viewer import pages
from tests.viewer.pages import card, click_at, column, follow, marker, search, settle, traces
from tests.viewer.runs import exact, example, grpo, record

pytestmark = pytest.mark.slow

ARGUMENTS = '{"flights":[{"number":"HAT136","seats":[1,2]}],"city":"Montr\\u00e9al","note":"window\\naisle"}'


def sick(folder):
    """From step 21 on, completions loop and are cut off. Step 1 has a NaN reward and a tool call."""
    rng, examples, logs = random.Random(0), [], []
    for step in range(1, 41):
        for n in range(8 * step, 8 * step + 8):
            for right in (True, False, rng.random() < 0.5, False):
                words = [*rng.choices("we add two parts and carry one".split(), k=8), *["hold on"] * (step > 20)]  # noqa: SIM905
                cells = {"prompt": f"Sum {n}", "completion": " ".join(words), "group": n, "correct": right}
                cells |= {"reward": float(right), "rewards/right": float(right), "length": 64 if step > 20 else 8}
                examples.append(example(step, **cells, finish_reason="length" if step > 20 else "stop"))
        metrics = {"reward": 0.4, "kl": 0.01, "completions/clipped_ratio": float(step > 20)}
        logs.append((step, "train", exact(32, **metrics)))
    call = {"type": "function", "function": {"name": "book", "arguments": ARGUMENTS}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    examples.insert(0, example(1, prompt="Book it", completion=turns, group=0, reward=None, **{"rewards/right": None}))
    logs[4][2]["alerts"] = [{"name": "entropy_collapse", "message": "Try `metricsbus explain`."}]
    logs.insert(0, (0, "train", exact(1, warm_up=7.0)))
    config = {"method": "grpo", "reward_weights": {"right": 1.0}, "args": {"max_completion_length": 64}}
    return record(folder, logs, examples, **config)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    grpo(folder / "first", 0), grpo(folder / "second", 1)
    return [sick(folder / "sick"), folder / "first", folder / "second"]


@pytest.fixture(scope="module", params=pages.SOURCES)
def url(request, runs):
    with pages.address(request.param, runs, runs[0].parent) as url:
        yield url


def total(page):
    return page.locator("main [role=status]").text_content()


def test_a_problem_opens_the_overview_marks_its_steps_and_leads_to_its_examples(visit, url, runs):
    problem = next(one for one in check(runs[0])["problems"] if one["name"] == "truncation")
    page = visit(url, "overview?hide=1,2")
    expect(page.locator(".problem", has_text="truncation")).to_contain_text(problem["message"])
    assert page.locator(".problem").first.bounding_box()["y"] < card(page, "reward").bounding_box()["y"]
    shaded = "() => document.querySelector('[data-chart=kl] .canvas').layout?.shapes.find((one) => one.type === 'rect')"
    for view in ("curves", "overview"):
        card(visit(url, f"{view}?hide=1,2"), "kl")
        shape = page.wait_for_function(shaded).json_value()
        assert (shape["x0"], shape["x1"]) == (problem["step"], 40) == (21, 40)
    follow(page, page.locator(".problem", has_text="truncation").get_by_text("All examples of these steps"))
    assert total(page) == "640 examples" and set(column(page, "finish_reason")) == {"length"}


def test_a_change_in_habits_has_its_own_curve(visit, url):
    page = visit(url, "overview?hide=1,2")
    chart = page.locator(".habit", has_text="hold").get_attribute("data-chart")
    [[steps, shares]] = traces(page, chart)
    assert shares == [int(step > 20) for step in steps]
    click_at(page, marker(page, chart, 0, -1))
    assert set(map(int, column(page, "step"))) <= set(range(steps[-2] + 1, 41))
    assert total(page) == f"{32 * (40 - steps[-2])} examples" and page.locator(".sheet mark").count() >= 32


def test_no_view_speaks_of_commands_or_flags(visit, url):
    page = visit(url)
    expect(page.locator(".findings[data-drawn]")).to_have_count(3)
    expect(page.locator(".alert")).to_contain_text("entropy_collapse")
    for view in ("overview", "curves", "slices", "examples", "prompts", "compare", "compare?a=1&b=1&step_a=5"):
        assert not re.findall(r"`|\s--[a-z]|metricsbus [a-z]", visit(url, view).locator("main").text_content()), view


def test_a_setting_stays_in_its_view(visit, url):
    page = visit(url, "curves?hide=1,2")
    page.get_by_label("Plot counts").check()
    page.get_by_label("Filter charts").fill("reward")
    expect(page.locator('[data-chart="reward"] .legend b')).to_have_text("32")
    follow(page, page.get_by_role("link", name="Overview"))
    assert page.url.endswith("#overview?hide=1%2C2") and set(traces(page, "reward")[0][1]) == {0.4}
    assert not [link for link in page.locator("a").evaluate_all("all => all.map((a) => a.hash)") if "counts" in link]
    page.go_back()
    expect(page.get_by_label("Plot counts")).to_be_checked()
    expect(page.get_by_label("Filter charts")).to_have_value("reward")


def test_back_returns_to_the_place_in_a_view_whose_parts_come_late(visit, url):
    page = visit(url)
    page.set_viewport_size({"width": 900, "height": 500})
    expect(page.locator(".findings[data-drawn]")).to_have_count(3)
    link = page.locator("a.finding:visible").last
    link.scroll_into_view_if_needed()
    page.wait_for_timeout(500)  # the charts in view are drawn
    top = page.evaluate("scrollY")
    follow(page, link)
    row = page.locator(".sheet tbody tr").nth(30).locator("td").last
    card(page, "matches")
    row.scroll_into_view_if_needed()
    place = row.bounding_box()
    follow(page, row).go_back()
    card_is_drawn = "() => document.querySelector('[data-chart=matches]')"
    settle(page).wait_for_function(card_is_drawn)
    assert row.bounding_box() == pytest.approx(place, abs=2) and page.evaluate("scrollY") > 500
    page.go_back()
    settle(page).wait_for_function(f"() => Math.abs(scrollY - {top}) < 2")
    assert top > 1000


def test_filters_take_the_words_that_the_page_shows(visit, url):
    def filtered(*where):
        return visit(url, "examples?" + urlencode({"run": 0, "where": json.dumps([where])}))

    counts = {word: int(total(filtered("correct", "=", word)).split()[0]) for word in ("wrong", "right", "False")}
    assert counts["wrong"] == counts["False"] == 1280 - counts["right"] > 640
    assert set(column(filtered("correct", "=", "wrong"), "correct")) == {"wrong"}
    for name in ("reward", "rewards/right"):
        assert column(filtered(name, "is not finite", None), "prompt") == ["Book it"]


def test_a_search_finds_a_tools_json_as_it_is_copied_from_the_page(visit, url):
    page = visit(url, "examples?run=0&q=HAT136")
    follow(page, page.get_by_role("link", name="Open this row"))
    fields = page.locator(".call dl")
    copied = [*fields.locator("dd").all_inner_texts(), fields.inner_text(), ARGUMENTS]
    assert copied[:3] == ['[{"number": "HAT136", "seats": [1, 2]}]', "Montréal", "window\naisle"]
    for text in copied:
        search(visit(url, "examples?run=0"), text.replace("\n", " "))  # as a browser pastes it
        assert total(page) == "1 example" and page.locator(".sheet mark").count(), text
    assert total(search(page, "HAT 136")) == total(search(page, "[2, 1]")) == "0 examples"


def test_a_step_can_be_typed(visit, url):
    page = visit(url, "examples?run=0")
    page.get_by_label("Step", exact=True).fill("17")
    page.keyboard.press("Enter")
    assert column(page, "step") == ["17"] * 32


def test_legends_tell_the_runs_apart_and_show_no_stale_value(visit, url):
    page = visit(url, "slices")
    key = page.locator(".key-to-runs > span")
    assert key.all_text_contents() == ["first", "second"]
    assert [one.locator("line").get_attribute("stroke-dasharray") for one in key.all()] == ["none", "6,4"]
    expect(card(visit(url, "curves"), "warm_up").locator(".legend")).to_have_text("sick · trainno value after step 0")
