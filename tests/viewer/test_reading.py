"""Tables and conversations, in real Chromium."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from metricsbus.text.content import Content
from metricsbus.viewer import packs
from tests.support.readback import AWKWARD, AWKWARD_SHOWN
from tests.viewer import pages, runs
from tests.viewer.pages import click_at, column, follow, marker, search, settle
from tests.viewer.runs import exact, example, record, small

pytestmark = pytest.mark.slow
either_source = pytest.mark.parametrize("source", pages.SOURCES)


def open_row(page, index=0):
    return follow(page, settle(page).locator(".sheet tbody tr").nth(index).get_by_role("link"))


@either_source
def test_sampled_rows_are_sorted_searched_coloured_and_said_to_be_samples(visit, url_of, source, tmp_path):
    url = url_of(source, small(tmp_path))
    page = visit(url, "examples?split=train&from=2&to=2")
    expect(page.locator(".note")).to_contain_text("only the rows sampled")
    assert column(page, "prompt") == ["apple", "Banana", "cherry"]
    for expected in (["9.5", "10", "None or NaN"], ["10", "9.5", "None or NaN"]):
        assert column(follow(page, page.locator("th a", has_text="reward")), "reward") == expected
    for expected in (["1", "x", ""], ["x", "1", ""]):
        assert column(follow(page, page.locator("th a", has_text="answer")), "answer") == expected
    assert column(search(page, "banana"), "prompt") == ["early banana", "Banana"]
    open_row(search(page, "re un"))

    def coloured():
        colours = (
            settle(page)
            .locator(".tokens > span")
            .evaluate_all("all => all.map((one) => getComputedStyle(one).backgroundColor)")
        )
        return [not colour.endswith(", 0)") for colour in colours]

    assert coloured() == [False, True] and page.locator(".tokens mark").all_text_contents() == ["re", " un"]
    assert page.locator(".tokens > span").first.get_attribute("title") == "log-prob -0.01\nentropy 5"
    page.get_by_label("Colour tokens by").select_option("entropy")
    assert coloured() == [True, False]


@either_source
def test_a_run_from_the_last_release_opens_and_says_what_it_lacks(visit, url_of, source, tmp_path):
    run = Path(__file__).parents[1] / "formats/1"
    rows = [json.loads(line) for line in (run / "metricsbus/samples.jsonl").read_text().splitlines()]
    url = url_of(source, run)
    page = visit(url)
    expect(page.locator(".note").first).to_contain_text("earlier release")
    click_at(page, marker(page, page.locator("[data-chart]").first.get_attribute("data-chart"), 0, 0))
    assert column(page, "prompt") == [row["prompt"] for row in rows if row["split"] == "train"]
    assert open_row(page).locator(".prose").all_text_contents() == [rows[0]["prompt"], rows[0]["completion"]]


@either_source
def test_markup_stays_text_wherever_it_appears(visit, url_of, source, tmp_path):
    tag = "<a href='x'>%{y}\"</a>"
    alerts = [{"name": tag, "message": text} for text in AWKWARD]
    samples = [
        {"prompt": text, "completion": text, "group": 0, "tokens": {"completion": {"text": [text], "logprob": [-1]}}}
        for text in AWKWARD
    ]
    fields = exact(1, **{f"{tag}_reward": 1.0, f"{tag}_<i>": 1.0}) | {"samples": samples, "alerts": alerts}
    cells = {tag: 1, "constructor": "c", "__proto__": "p", "group": 0, "correct": True}
    examples = [example(1, tag, prompt=text, completion=text, **cells) for text in AWKWARD]
    url = url_of(source, record(tmp_path / "<img src=x>", [(1, tag, fields)], examples))
    page = visit(url)

    def has_no_markup():
        return page.locator('a[href="x"], main img, header img, main script, think').count() == 0

    assert page.locator(".alert span").all_text_contents() == AWKWARD_SHOWN
    page.mouse.move(*marker(page, "reward", 0, 0))
    expect(page.locator(".tip")).to_contain_text(tag)
    assert has_no_markup()
    click_at(page, marker(page, "reward", 0, 0))
    assert column(page, "prompt") == column(page, "completion") == AWKWARD_SHOWN
    assert [set(column(page, name)) for name in (tag, "__proto__")] == [{"1"}, {"p"}]
    assert len(column(follow(page, page.locator("th a", has_text=tag)), tag)) == len(AWKWARD) and has_no_markup()
    assert column(search(page, "**bold** _"), "prompt") == [AWKWARD[6]]
    follow(open_row(page), page.get_by_role("link", name="Its group"))
    assert page.locator(".tokens").all_text_contents() == AWKWARD_SHOWN and has_no_markup()
    assert follow(page, page.get_by_role("link", name="Prompts")).locator(".prompt").count() == len(AWKWARD)
    assert has_no_markup() and page.title() == "<img src=x> · metricsbus"


@either_source
def test_an_example_is_read_at_the_pages_width_with_who_wrote_what(visit, url_of, source, tmp_path):
    picture = {"type": "image", "image": Image.new("RGB", (40, 30), "red")}
    prompt = [{"role": "user", "content": [picture, {"type": "text", "text": "What is this?"}]}]
    call = {"type": "function", "function": {"name": "lookup", "arguments": {"query": "otters", "type": "video"}}}
    chat = [
        {"role": "assistant", "reasoning_content": "I should look it up.", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "lookup", "content": "{'error': 'offline'}"},
        {"role": "assistant", "content": "I cannot tell."},
    ]
    long = Content("\U0001f600 mine, theirs, <think>hm</think> " + "word " * 500, environment=((8, 14),))
    run = record(tmp_path, [], [example(1, prompt=prompt, completion=chat), example(1, prompt="p", completion=long)])
    url = url_of(source, run)
    page = open_row(visit(url, "examples"))
    turns = page.locator(".turn").evaluate_all("all => all.map((turn) => [turn.dataset.role, turn.classList[1]])")
    assert turns == [["user", "given"], ["assistant", "own"], ["tool", "failed"], ["assistant", "own"]]
    expect(page.locator(".turn img")).to_have_js_property("naturalWidth", 40)
    expect(page.locator("div.reasoning .prose")).to_have_text("I should look it up.")
    assert page.locator(".call :is(b, dt, dd)").all_text_contents() == [
        "lookup",
        "query",
        "otters",
        "type",
        "video",
    ]

    follow(page, page.get_by_role("link", name="Next"))
    assert page.locator(".environment, .reasoning").all_text_contents() == ["theirs", "<think>hm</think>"]
    box = page.locator('[data-column="completion"] .prose').bounding_box()
    assert box["width"] > 1250 and box["height"] < 500


@pytest.mark.skipif(not runs.TAU_BENCH.exists(), reason="set METRICSBUS_TAU_BENCH to tau-bench's airline conversations")
def test_the_longest_conversation_of_tau_bench_is_whole_and_a_match_deep_in_it_is_in_view(visit, url_of, tmp_path):
    rows = runs.tau_bench(tmp_path)
    longest = max(rows, key=lambda row: sum(message["role"] == "assistant" for message in row["messages"]))["messages"]
    url = url_of("server", tmp_path)
    page = open_row(visit(url, "examples?sort=turns&order=descending"))
    assert len(longest) == 62
    assert page.locator(".speaker b").all_text_contents() == [message["role"] for message in longest]
    calls = [call["function"] for message in longest for call in message.get("tool_calls") or ()]
    assert page.locator(".call b").all_text_contents() == [call["name"] for call in calls]
    assert page.locator(".call dt").all_text_contents() == [
        name for call in calls for name in json.loads(call["arguments"])
    ]
    page.locator(".outline button").last.click()
    expect(page.locator(".turn").last).to_be_in_viewport()

    open_row(search(visit(url, "examples"), "Error: payment amount"))
    expect(page.locator(".turn.failed mark").first).to_be_in_viewport()


def test_a_thinned_report_keeps_an_alerts_step_and_says_what_a_search_did_not_cover(
    visit, url_of, tmp_path, monkeypatch
):
    monkeypatch.setattr(packs, "ROW_BUDGET", 60_000)
    rng, alert = random.Random(0), {"name": "truncation", "message": "Cut off."}
    logs = [(step, "train", exact(1, kl=1.0) | {"alerts": [alert] * (step == 300)}) for step in range(1, 1001)]
    examples = [example(step, prompt=f"step {step}", completion=rng.randbytes(1000).hex()) for step in range(1, 1001)]
    url = url_of("file", record(tmp_path, logs, examples))
    page = visit(url)
    expect(page.locator(".note").first).to_contain_text("of 1,000 examples")
    assert column(follow(page, page.locator(".alert")), "prompt") == ["step 300"]
    held = int(search(page, "step").locator("main [role=status]").text_content().split()[0])
    expect(page.locator(".note")).to_contain_text(f"did not cover the other {1000 - held}")
    visit(url, "examples?split=train&from=302&to=302")
    expect(page.locator(".note")).to_contain_text("holds 0 of the 1 example of step 302")
    assert column(follow(page, page.get_by_role("link", name="Go to step 300")), "prompt") == ["step 300"]
