"""The report in real Chromium. Every test also fails on a script error or a request for anything but the file."""

import pytest
from playwright.sync_api import expect

from metricsbus.report import curves
from metricsbus.report.html import write_report
from tests.report.runs import ALERT, exact, record, small
from tests.support.readback import AWKWARD, AWKWARD_SHOWN, chromium

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def report(browser, tmp_path):
    page, faults, url = browser.new_page(viewport={"width": 1400, "height": 1000}), [], (tmp_path / "r.html").as_uri()
    page.on("request", lambda request: request.url == url or faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))

    def show(*runs):
        write_report(runs, tmp_path / "r.html")
        page.goto(url)
        page.wait_for_selector("body[data-ready]")
        return page

    yield show
    page.close()
    assert faults == []


def plot(page, chart):
    node = page.locator(f'[data-chart="{chart}"] .plot')
    node.scroll_into_view_if_needed()
    node.locator(".scatterlayer .trace").first.wait_for(state="attached")
    return node


def lines(page, chart):
    return plot(page, chart).evaluate("plot => Object.fromEntries(plot.data.map(t => [t.name, [t.x, t.y]]))")


def column(page, name):
    page.wait_for_selector('#rows[aria-busy="false"]')
    index = page.locator("#rows th").all_text_contents().index(name)
    return page.locator(f"#rows td:nth-child({index + 1})").all_text_contents()


def point_at(page, chart, index):
    box = plot(page, chart).locator(".scatterlayer .trace").first.locator(".point").nth(index).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_train_and_eval_share_a_chart_with_their_counts(report, tmp_path):
    page = report(small(tmp_path))
    assert lines(page, "reward") == {
        "train": [[1, 2], [0.25, 0.5]],
        "train · stock": [[2], [0.4]],
        "eval_a": [[2], [0.25]],
        "eval_b": [[2], [0.75]],
        "eval": [[2], [0.5]],
    }
    assert plot(page, "reward").evaluate("plot => plot.data.find(t => t.name == 'eval_b').error_y.array") == [0.125]
    page.mouse.move(*point_at(page, "reward", 0))
    expect(plot(page, "reward").locator(".hoverlayer")).to_contain_text("0.25 (n = 8, exact)")
    page.get_by_label("Plot counts").check()
    assert lines(page, "reward")["train"] == [[1, 2], [8, 6]]
    page.get_by_label("Filter charts").fill("MIN")
    assert page.locator(".card:visible h3 > :first-child").all_text_contents() == ["mine"]


def test_alerts_are_listed_and_marked_on_the_curves(report, tmp_path):
    page = report(small(tmp_path))
    expect(page.locator("#alerts")).to_contain_text(ALERT["message"])
    assert plot(page, "reward").evaluate("plot => plot.layout.shapes.map(shape => shape.x0)") == [2]
    plot(page, "reward").locator(".annotation-text-g").hover(force=True)
    expect(plot(page, "reward").locator(".hoverlayer")).to_contain_text("<b>lower</b>")


def test_runs_are_overlaid_and_can_be_hidden(report, tmp_path):
    page = report(small(tmp_path / "one"), small(tmp_path / "two", scale=2))
    drawn = lines(page, "reward")
    assert (drawn["one · train"][1], drawn["two · train"][1]) == ([0.25, 0.5], [0.5, 1])
    page.locator("#runs input").first.uncheck()
    assert {name.split()[0] for name in lines(page, "reward")} == {"two"}


def test_slices(report, tmp_path):
    page = report(small(tmp_path))
    page.get_by_role("tab", name="Slices").click()
    assert lines(page, "reward by source: eval_a") == {"x": [[2], [0]], "y": [[2], [0.5]]}


def test_samples_are_sorted_searched_and_chosen_by_split(report, tmp_path):
    page = report(small(tmp_path))
    page.get_by_role("tab", name="Samples").click()
    assert column(page, "prompt") == ["apple", "Banana", "cherry"]
    for expected in (["9.5", "10", ""], ["10", "9.5", ""]):
        page.locator("#rows").get_by_role("button", name="reward").click()
        assert column(page, "reward") == expected
    page.get_by_label("Search samples").fill("banana")
    assert (column(page, "step"), column(page, "prompt")) == (["2", "1"], ["Banana", "early banana"])
    page.get_by_label("Search samples").fill("")
    page.locator("#split").select_option("eval_a")
    assert column(page, "prompt") == ["held out"]


def test_a_long_table_is_paged(report, tmp_path):
    page = report(record(tmp_path, [(1, "train", {"samples": [{"n": n} for n in range(60)]})]))
    page.get_by_role("tab", name="Samples").click()
    page.get_by_role("button", name="Next").click()
    assert column(page, "n") == [str(n) for n in range(50, 60)]
    expect(page.locator("#found")).to_have_text("Rows 51 to 60 of 60")


def test_a_click_on_a_curve_opens_that_steps_samples(report, tmp_path):
    page = report(small(tmp_path))
    page.mouse.move(*point_at(page, "reward", 0))
    expect(plot(page, "reward").locator(".hoverlayer")).to_contain_text("n = 8")
    page.mouse.click(*point_at(page, "reward", 0))
    expect(page.locator("#samples")).to_be_visible()
    assert column(page, "prompt") == ["early banana"]


def test_tokens_are_coloured_by_the_chosen_score(report, tmp_path):
    page = report(small(tmp_path))
    page.get_by_role("tab", name="Samples").click()
    spans = page.locator("#rows td span")

    def coloured():
        assert column(page, "completion")[0] == "sure unsure"
        colours = spans.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)")
        return [not colour.endswith(", 0)") for colour in colours]

    assert coloured() == [False, True]
    assert spans.first.get_attribute("title") == "log-prob -0.01\nentropy 5"
    page.locator("#score").select_option("entropy")
    assert coloured() == [True, False]


def test_markup_stays_text_wherever_it_appears(report, tmp_path):
    tag = "<a href='x'>%{y}</a>"
    rows = [
        {"prompt": text, "completion": text, tag: 1, "constructor": "c", "tokens": {"completion": {"text": [text]}}}
        for text in AWKWARD
    ]
    alerts = [{"name": tag, "message": text} for text in AWKWARD]
    fields = exact(1, **{f"{tag}_reward": 1.0, f"{tag}_<i>": 1.0}) | {"samples": rows, "alerts": alerts}
    page = report(record(tmp_path / "<img src=x>", [(1, tag, fields)]))
    assert page.locator("#alerts li").all_text_contents() == [f"▼ {tag}{text}" for text in AWKWARD_SHOWN]
    page.mouse.move(*point_at(page, "reward", 0))
    expect(plot(page, "reward").locator(".hoverlayer")).to_contain_text(tag)
    assert page.locator("header a, main a, header img, main img, main script, think").count() == 0
    page.get_by_role("tab", name="Samples").click()
    assert column(page, "prompt") == column(page, "completion") == AWKWARD_SHOWN
    assert set(column(page, tag)) == {"1"}
    assert page.locator("#rows a, #rows img, #rows script, think").count() == 0
    assert page.title() == "<img src=x> · metricsbus report"


def test_a_killed_run_and_an_empty_one(report, tmp_path):
    for file in (small(tmp_path / "killed") / "metricsbus").iterdir():
        file.write_bytes(file.read_bytes()[:-20])
    assert set(lines(report(tmp_path / "killed"), "reward")) == {"train", "train · stock", "eval_a"}
    page = report(record(tmp_path / "empty", [(0, "train", {})]))
    expect(page.locator("#curves")).to_have_text("No metrics have been logged yet.")
    expect(page.locator("#found")).to_have_text("This run has logged no samples.")


def test_thinning_is_stated_on_the_page(report, tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 50)
    page = report(record(tmp_path, [(step, "train", exact(1, kl=step % 2)) for step in range(100)]))
    assert "thinned" in page.locator("#notes").inner_text()
    page.get_by_label("Smoothing").fill("0.9")
    raw, smooth = plot(page, "kl").evaluate("plot => plot.data.map(trace => trace.y.at(-1))")
    assert raw == 1 and 0.4 < smooth < 0.7


def test_a_double_click_resets_the_zoom_and_stays_on_the_curves(report, tmp_path):
    page = report(small(tmp_path))
    node, (x, y) = plot(page, "reward"), point_at(page, "reward", 0)
    page.mouse.move(x - 10, y)
    page.mouse.down()
    page.mouse.move(x + 100, y, steps=5)
    page.mouse.up()
    page.wait_for_function("plot => plot.layout.xaxis.range[1] < 2", arg=node.element_handle())
    page.wait_for_timeout(600)
    page.mouse.move(*point_at(page, "reward", 0))
    page.mouse.dblclick(*point_at(page, "reward", 0))
    page.wait_for_function("plot => plot.layout.xaxis.range[1] > 2", arg=node.element_handle())
    page.wait_for_timeout(600)
    assert page.locator("#curves").is_visible()
