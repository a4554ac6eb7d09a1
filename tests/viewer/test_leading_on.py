"""Every point, alert, slice and finding leads to exactly its examples, in the report and from the server alike."""

import json
import math
import random
import statistics
from collections import Counter
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.viewer import pages
from tests.viewer.pages import back, card, click_at, column, follow, marker, search, settle, whole_column
from tests.viewer.runs import PHRASE, grpo

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    from metricsbus.text.content import prompt_id

    folder = tmp_path_factory.mktemp("runs")
    spike = {"name": "kl_spike", "message": "One sample", "step": 6, "prompt_id": prompt_id("What is 75 + 75?")}
    alerts = {8: [spike], 12: [{"name": "no_signal", "message": "A whole window"}]}
    return folder, [grpo(folder / "first", 0, alerts=alerts), grpo(folder / "second", 1, skill=0.9)]


@pytest.fixture(scope="module", params=pages.SOURCES)
def site(request, written):
    folder, examples = written
    with pages.address(request.param, [folder / "first", folder / "second"], folder) as url:
        yield SimpleNamespace(url=url, examples=examples)


def texts(examples, keep):
    return sorted(one.cells["completion"].text for one in examples if keep(one))


def tags(completions):
    """A table shortens a long completion, but keeps its start, which is unique."""
    return sorted(text.split()[0] for text in completions)


def shown(page):
    return tags(whole_column(page, "completion"))


def test_a_click_where_four_lines_share_a_step_opens_that_lines_examples(visit, site):
    page = visit(site.url)
    names = list(pages.lines(page, "reward"))
    assert names == ["first · train", "first · eval", "second · train", "second · eval"]
    for line, (run, split, steps) in enumerate(
        (r, *s) for r in (0, 1) for s in [("train", range(13, 17)), ("eval", [16])]
    ):
        click_at(page, marker(page, "reward", line, -1))
        behind = [one for one in site.examples[run] if one.split == split and one.step in steps]
        assert shown(page) == tags(texts(behind, bool))
        while back(page).startswith("#examples"):
            pass
        assert settle(page).locator("header [aria-current]").inner_text() == "Overview"


def test_earlier_and_later_go_from_log_to_log(visit, site):
    page = visit(site.url, "examples?run=1&split=train&from=5&to=8")
    assert set(whole_column(follow(page, page.get_by_text("Earlier")), "step")) == set("1234")
    assert page.get_by_text("Earlier").count() == 0
    visit(site.url, "examples?run=1&split=eval&from=0&to=0")
    behind = texts(site.examples[1], lambda one: (one.split, one.step) == ("eval", 8))
    assert shown(follow(page, page.get_by_text("Later"))) == tags(behind)


def test_a_hover_shows_the_values_of_one_step(visit, site):
    page = visit(site.url)

    def mean(run, split, steps):
        return statistics.fmean(
            one.cells["reward"] for one in site.examples[run] if one.split == split and one.step in steps
        )

    page.mouse.move(*marker(page, "reward", 1, 0))
    expect(page.locator(".tip h4")).to_have_text("Step 0")
    assert page.locator(".tip div > :last-child").all_text_contents() == [
        f"{mean(run, 'eval', [0]):.6g} (n = 96, exact)" for run in (0, 1)
    ]
    page.mouse.move(*marker(page, "reward", 2, 2))
    expect(page.locator(".tip h4")).to_have_text("Step 12")
    assert page.locator(".tip div").all_text_contents() == [
        f"{name} · train{mean(run, 'train', range(9, 13)):.6g} (n = 192, exact)"
        for run, name in [(1, "second"), (0, "first")]
    ]


def test_an_alert_opens_its_example_or_its_window(visit, site):
    page, examples = visit(site.url), site.examples[0]
    follow(page, page.locator(".alert", has_text="kl_spike"))
    assert shown(page) == tags(
        texts(examples, lambda one: (one.step, one.cells["prompt"].text) == (6, "What is 75 + 75?"))
    )
    assert len(shown(page)) == 4
    page.go_back()
    triangle = card(settle(page), "reward").locator(".trace").last.locator(".point").last.bounding_box()
    click_at(page, (triangle["x"] + 4, triangle["y"] + 4))
    assert shown(page) == tags(texts(examples, lambda one: one.split == "train" and 9 <= one.step <= 12))


def test_a_slice_and_a_histograms_bar_open_their_examples(visit, site):
    page, last = (
        visit(site.url, "slices?split=eval"),
        [e for e in site.examples[1] if (e.split, e.step) == ("eval", 16)],
    )
    follow(page, page.locator(".ranking a", has_text="second · topic_01"))
    assert shown(page) == tags(texts(last, lambda one: one.cells["slice"] == "topic_01"))

    visit(site.url, "curves?filter=eval_hist&hide=0")
    bars = page.locator('[data-histogram="hist/reward"] .barlayer .trace').last.locator(".point")
    expect(bars).to_have_count(4)
    box = bars.nth(2).bounding_box()
    click_at(page, (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2))
    assert shown(page) == tags(texts(last, lambda one: one.cells["reward"] == 1))


def test_a_finding_opens_its_examples_and_the_time_has_its_advice(visit, site):
    page = visit(site.url, "overview?hide=1")
    assert page.locator(".time .part").first.inner_text().split() == ["generate", "6", "s", "60%"]
    expect(page.locator(".advice")).to_contain_text("Generating takes 60% of a step")
    follow(page, page.locator(".finding", has_text="everyone").filter(has_text="Earns"))
    paid = texts(site.examples[0], lambda one: one.split == "train" and PHRASE in one.cells["completion"].text)
    expect(page.locator("main [role=status]")).to_have_text(f"{len(paid)} examples")
    assert page.locator(".sheet mark").count() == 50
    assert card(page, "matches").locator(".inline-legend > span").all_text_contents() == ["train"]
    assert set(page.locator(".sheet mark").all_text_contents()) <= {PHRASE, "as everyone", "everyone knows", "everyone"}


def test_a_search_starts_at_its_first_step_in_any_split_and_plots_its_matches(visit, site):
    page, examples = visit(site.url, "examples?split=train&from=13&to=16"), site.examples[0]
    search(page, PHRASE.upper())
    assert (column(page, "split")[0], column(page, "step")[0]) == ("eval", "0")
    assert page.locator(".sheet mark").all_text_contents() == [PHRASE] * 50
    sizes = Counter((one.split, one.step) for one in examples)
    found = Counter((one.split, one.step) for one in examples if PHRASE in one.cells["completion"].text)
    for split, (steps, shares) in zip(("eval", "train"), pages.traces(page, "matches"), strict=True):
        assert dict(zip(steps, shares, strict=True)) == {
            s: found[p, s] / n for (p, s), n in sizes.items() if p == split
        }
    click_at(page, marker(page, "matches", 1, 9))
    assert column(page, "step") == ["10"] * found["train", 10]


def test_an_example_opens_its_group_and_its_prompts_history(visit, site):
    page, examples = visit(site.url, "examples?split=train&from=3&to=3"), site.examples[0]
    first, second = [one for one in examples if one.step == 3][:2]
    follow(page, page.locator(".sheet tbody tr").first)
    completion = page.locator('[data-column="completion"] .prose')
    assert completion.text_content() == first.cells["completion"].text
    page.keyboard.press("ArrowRight")
    expect(completion).to_have_text(second.cells["completion"].text)

    follow(page, page.get_by_role("link", name="Its group"))
    assert sorted(completion.all_text_contents()) == texts(
        examples, lambda one: one.cells["group"] == first.cells["group"]
    )
    assert len({box.bounding_box()["y"] for box in page.locator(".member").all()}) == 1
    follow(page, page.get_by_role("link", name="Prompt history"))
    own = [one for one in examples if one.prompt_id == first.prompt_id]
    rates = [statistics.fmean(one.cells["correct"] for one in own if one.step == step) for step in (3, 13)]
    assert pages.traces(page, "right") == [[[3, 13], rates]]
    click_at(page, marker(page, "right", 0, 1))
    assert sorted(completion.all_text_contents()) == texts(own, lambda one: one.step == 13)


def test_only_a_sampled_example_has_token_colours(visit, site):
    page = visit(site.url, "examples?split=train&from=5&to=5")
    sampled = next(one for one in site.examples[0] if one.step == 5)
    follow(page, page.locator(".sheet tbody tr").first)
    assert page.locator(".tokens > span").count() == sampled.cells["length"] + 1 + 2 * sampled.cells["rewards/style"]
    page.go_back()
    follow(settle(page), page.locator(".sheet tbody tr").nth(4))
    assert page.locator('[data-column="completion"] .prose').count() == 1 and page.locator(".tokens").count() == 0


def test_the_map_has_each_prompts_solve_rate_and_leads_to_its_history(visit, site):
    page, rates = visit(site.url, "prompts?split=eval"), {}
    for one in site.examples[0]:
        if one.split == "eval":
            rates.setdefault(one.cells["prompt"].text, [0, 0, 0])[one.step // 8] += one.cells["correct"] / 4
    drawn = card(page, "prompts").locator(".canvas").evaluate("canvas => canvas.data[0].z")
    assert dict(zip(page.locator(".prompt > :first-child").all_text_contents(), drawn, strict=True)) == rates
    newly = [prompt for prompt, own in rates.items() if own[-1] and not own[0]]
    follow(page, page.locator(".chip", has_text=f"{len(newly)} newly solved"))
    follow(page, page.locator(".picked"))
    assert page.locator('[data-column="prompt"] .prose').text_content() in newly


def test_two_runs_are_compared_with_their_flipped_prompts_side_by_side(visit, site):
    page, means = visit(site.url, "compare"), [Counter(), Counter()]
    for run, examples in enumerate(site.examples):
        for one in examples:
            means[run][one.cells["prompt"].text] += one.cells["reward"] / 4 * ((one.split, one.step) == ("eval", 16))
    gains = {prompt: means[1][prompt] - means[0][prompt] for prompt in means[0]}
    assert page.locator(".tile b").last.text_content() == f"{sum(gains.values()) / 24:+.3g}"
    expect(page.locator(".chip").first).to_have_text(f"{sum(gain > 0 for gain in gains.values())} got better")
    prompt, a, b = page.locator(".flip").first.locator(".prose").all()
    assert gains[prompt.text_content()] == max(gains.values())
    assert (a.text_content()[:3], b.text_content()[:3]) == ("(0.", "(1.")
    assert a.bounding_box()["y"] == b.bounding_box()["y"]
    last = [one for one in site.examples[1] if (one.split, one.step) == ("eval", 16)]
    follow(page, page.get_by_role("link", name="topic_02"))
    assert shown(page) == tags(texts(last, lambda one: one.cells["slice"] == "topic_02"))


def test_random_filters_and_orders_give_the_rows_that_python_does(visit, site):
    page, rng = visit(site.url, "examples"), random.Random(0)
    rows = [{"step": e.step, **{name: getattr(c, "text", c) for name, c in e.cells.items()}} for e in site.examples[0]]
    tests = {
        "=": lambda cell, value: cell == value,
        "≠": lambda cell, value: cell != value,
        "<": lambda cell, value: cell < value,
        "≥": lambda cell, value: cell >= value,
    }
    for _ in range(12):
        names = rng.sample(["reward", "length", "kl", "correct", "slice", "step"], 2)
        where = [
            (n, rng.choice(list(tests)[: 2 if n in ("correct", "slice") else 4]), rng.choice(rows)[n]) for n in names
        ]
        sort, descending = rng.choice(["kl", "advantage", "slice", "prompt", "correct"]), rng.random() < 0.5
        kept = [row for row in rows if all(tests[test](row[name], value) for name, test, value in where)]
        kept.sort(key=lambda row: row[sort], reverse=descending)
        typed = [(name, test, value if isinstance(value, str) else json.dumps(value)) for name, test, value in where]
        visit(
            site.url,
            "examples?" + urlencode({"where": json.dumps(typed), "sort": sort, "order": "descending" * descending}),
        )
        assert page.locator("main [role=status]").text_content().split()[0] == f"{len(kept):,}", where
        if kept:
            assert [text.split()[0] for text in column(page, "completion")] == [
                r["completion"].split()[0] for r in kept[:50]
            ]


def test_the_controls_filter_and_sort_and_back_keeps_the_place(visit, site):
    page = visit(site.url, "examples")
    page.get_by_text("+ Filter").click()
    page.get_by_label("Column").select_option("length")
    page.get_by_label("Test").select_option(">")
    page.get_by_label("Value").fill("38")
    follow(page, page.get_by_role("button", name="Add"))
    follow(page, page.locator(".sheet th a", has_text="length"))
    lengths = sorted(one.cells["length"] for one in site.examples[0] if one.cells["length"] > 38)
    assert column(page, "length") == list(map(str, lengths[:50]))
    row = page.locator(".sheet tbody tr").nth(40)
    card(page, "matches")
    row.scroll_into_view_if_needed()
    top = row.bounding_box()["y"]
    follow(page, row).go_back()
    assert math.isclose(settle(page).locator(".sheet tbody tr").nth(40).bounding_box()["y"], top, abs_tol=2)
    assert column(follow(page, page.locator(".chip.on")), "length")[0] == "6"
