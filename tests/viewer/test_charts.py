"""The charts, in real Chromium."""

import math
import re

import pytest
from playwright.sync_api import expect

from metricsbus.viewer import curves
from metricsbus.viewer.report import write_report
from tests.viewer.pages import card, click_at, column, follow, lines, marker, settle, traces
from tests.viewer.runs import ALERT, exact, example, grpo, record, small

pytestmark = pytest.mark.slow


@pytest.fixture
def report(visit, tmp_path):
    return lambda *runs, view="overview": visit(write_report(runs, tmp_path / f"{runs[0].name}.html").as_uri(), view)


def titles(page):
    return settle(page).locator(".chart h3 > :first-child").all_text_contents()


def test_train_and_eval_share_a_chart_with_their_counts_and_alerts(report, tmp_path):
    page = report(small(tmp_path))
    assert lines(page, "reward") == {
        "train": [[1, 2], [0.25, 0.5]],
        "train · stock": [[2], [0.4]],
        "eval": [[2], [0.5]],
        "eval_a": [[2], [0.25]],
        "eval_b": [[2], [0.75]],
    }
    canvas = card(page, "reward").locator(".canvas")
    assert canvas.evaluate("canvas => canvas.data.flatMap((trace) => trace.error_y?.array ?? [])") == [0.125]
    assert canvas.evaluate("canvas => canvas.layout.shapes.map((shape) => shape.x0)") == [2]
    assert card(page, "reward").locator(".badge").all_text_contents() == ["exact"]
    expect(page.locator(".alert")).to_contain_text(ALERT["message"])
    canvas.locator(".trace").last.locator(".point").hover(force=True)
    expect(page.locator(".tip")).to_contain_text("<b>lower</b>")

    follow(page, page.get_by_role("link", name="Curves"))
    page.get_by_label("Plot counts").check()
    assert lines(page, "reward")["train"] == [[1, 2], [8, 6]]
    card(page, "reward").locator(".legend button").first.click()
    assert "train" not in lines(page, "reward")
    for typed, found in [("MIN", ["mine"]), ("eval_reward", ["reward"]), ("eval/a_reward", ["reward"]), ("none", [])]:
        page.get_by_label("Filter charts").fill(typed)
        assert titles(page) == found


def test_unticking_a_run_leaves_no_empty_frames(report, tmp_path):
    other = record(tmp_path / "two", [(1, "train", exact(1, reward=12345.678, margin=1.0))])
    page = report(small(tmp_path / "one"), other, view="curves")
    assert titles(page) == ["reward", "margin", "mine"]
    assert card(page, "reward").locator(".legend b").last.text_content() == "12,345.68"
    page.locator(".runs input").first.uncheck()
    assert titles(page) == ["reward", "margin"] and lines(page, "reward") == {"two · train": [[1], [12345.678]]}
    page.go_back()
    assert titles(page) == ["reward", "margin", "mine"]


def test_eight_long_named_runs_can_be_told_apart(report, tmp_path):
    names = [f"qwen2.5-7b-grpo-lr{n}e-6-beta0.04-seed{n}" for n in range(8)]
    page = report(
        *(
            record(tmp_path / name, [(1, "train", exact(1, kl=n)), (1, "eval", exact(1, eval_kl=n + 0.5))])
            for n, name in enumerate(names)
        )
    )
    assert list(lines(page, "kl")) == [f"{name} · {split}" for name in names for split in ("train", "eval")]
    looks = (
        card(page, "kl").locator(".canvas").evaluate("canvas => canvas.data.map(({ line }) => line.color + line.dash)")
    )
    assert len(set(looks)) == 16
    is_cut = "node => node.scrollHeight > node.clientHeight + 1 || node.scrollWidth > node.clientWidth + 1"
    page.mouse.move(*marker(page, "kl", 14, 0))
    expect(page.locator(".tip .taken")).to_have_text(f"{names[7]} · train7 (n = 1, exact)")
    assert not page.locator(".legend").evaluate(is_cut) and not page.locator(".tip").evaluate(is_cut)


def test_sixty_slices_are_ranked_and_each_can_be_picked_out_and_every_view_fits_a_phone(report, tmp_path):
    last = [
        one for one in grpo(tmp_path / ("long-name-" * 5), slices=60, steps=8) if (one.split, one.step) == ("eval", 8)
    ]
    page = report(tmp_path / ("long-name-" * 5), view="slices?split=eval")
    means = {
        f"topic_{n:02}": sum(e.cells["reward"] for e in last if e.cells["slice"] == f"topic_{n:02}") / 4
        for n in range(60)
    }
    canvas = card(page, "reward by source").locator(".canvas")
    rows = [row.split("\n")[1:] for row in page.locator(".ranking a").all_inner_texts()]
    assert rows == [[name, f"{means[name]:g}", "n = 4"] for name in sorted(means, key=lambda name: -means[name])]
    assert len(set(canvas.evaluate("canvas => canvas.data.map((trace) => trace.line.color)"))) == 60
    page.locator(".ranking a", has_text="topic_37").hover()
    expect(canvas.locator(".scatterlayer .trace:not(.faded)")).to_have_class(re.compile("traceline37x"))

    page.set_viewport_size({"width": 390, "height": 800})
    clicks = [
        "Overview",
        "Curves",
        "Slices",
        "Prompts",
        "Compare",
        "Examples",
        "Open this row",
        "Its group",
        "Prompt history",
    ]
    for name in clicks:
        follow(page, page.get_by_role("link", name=name, exact=True).first)
        assert page.locator("html").evaluate("html => html.scrollWidth - html.clientWidth") == 0, name


def test_a_value_that_was_not_measured_is_a_gap_that_leads_to_its_examples(report, tmp_path):
    unmeasured = {"metrics": {"reward": 0.0}, "counts": {"reward": 0}, "exactness": {"reward": "trainer"}}
    entries = [(1, "train", exact(3, reward=1.0)), (2, "train", unmeasured), (3, "train", exact(3, reward=math.inf))]
    rewards = [math.nan, math.inf, -math.inf, None, 12345.678]
    page = report(record(tmp_path, entries, [example(3, prompt="p", reward=reward) for reward in rewards]))
    assert lines(page, "reward") == {"train": [[1, 2, 3], [1, None, None]]}
    click_at(page, marker(page, "reward", 0, 1, "gaps"))
    assert column(page, "reward") == ["NaN", "inf", "-inf", "None or NaN", "12,345.68"]


def test_of_two_evaluations_at_one_step_the_point_opens_the_one_that_it_shows(report, tmp_path):
    logs = [(4, "eval", exact(1, eval_reward=n) | {"samples": [{"prompt": f"round {n}"}]}) for n in (1, 2)]
    pooled = [
        (8, split, exact(1, **{f"{split}_reward": 3}) | {"samples": [{"prompt": split}]})
        for split in ("eval_a", "eval_b")
    ]
    page = report(record(tmp_path / "twice", logs))
    assert column(click_at(page, marker(page, "reward", 0, 0)), "prompt") == ["round 2"]
    page = report(record(tmp_path / "pooled", [*pooled, (8, "eval", exact(2, eval_reward=9))]))
    assert column(click_at(page, marker(page, "reward", 0, 0)), "prompt") == ["eval_a", "eval_b"]


def test_an_evaluation_can_be_clicked_where_a_dense_training_line_runs_through_it(report, tmp_path):
    logs = [(step, "train", exact(1, kl=0.5 + math.sin(step) / 100)) for step in range(1, 3001)]
    logs += [(step, "eval", exact(1, eval_kl=value)) for step, value in ((0, 0), (1500, 0.5), (3000, 1))]
    page = report(record(tmp_path, logs, [example(1500, split, prompt=split) for split in ("train", "eval")]))
    x, y = marker(page, "kl", 1, 1)
    assert column(click_at(page, (x + 1, y + 1)), "prompt") == ["eval"]


def test_thinning_is_stated_on_the_chart(report, tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 50)
    page = report(record(tmp_path, [(step, "train", exact(1, kl=step % 2)) for step in range(100)]), view="curves")
    assert "thinned" in card(page, "kl").locator(".note").inner_text()
    page.get_by_label("Smoothing").fill("0.9")
    raw, smooth = card(page, "kl").locator(".canvas").evaluate("canvas => canvas.data.map((trace) => trace.y.at(-1))")
    assert raw == 1 and 0.4 < smooth < 0.7


def test_a_zoom_outlasts_a_visit_to_the_examples_and_a_double_click_resets_it(report, tmp_path):
    page = report(small(tmp_path))
    x, y = marker(page, "reward", 0, 0)
    page.mouse.move(x - 5, y)
    page.mouse.down()
    page.mouse.move(x + 100, y, steps=5)
    page.mouse.up()

    def last_step():
        return card(page, "reward").locator(".canvas").evaluate("canvas => canvas.layout.xaxis.range[1]")

    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    assert column(click_at(page, marker(page, "reward", 0, 0)), "prompt") == ["early banana"]
    page.go_back()
    assert last_step() < 2
    page.mouse.dblclick(*marker(page, "reward", 0, 0))
    page.wait_for_timeout(600)
    assert last_step() > 2 and "#examples" not in page.url


def test_a_killed_run_and_an_empty_one(report, tmp_path):
    for file in (small(tmp_path / "killed") / "metricsbus").glob("*.jsonl"):
        file.write_bytes(file.read_bytes()[:-20])
    assert len(traces(report(tmp_path / "killed"), "reward")) == 3
    page = report(record(tmp_path / "empty", [(0, "train", {})]))
    expect(page.locator("main")).to_contain_text("No metrics have been logged yet.")
    for tab, text in [
        ("Slices", "No slices"),
        ("Examples", "no examples"),
        ("Prompts", "needs every"),
        ("Compare", "needs every"),
    ]:
        expect(follow(page, page.get_by_role("link", name=tab)).locator(".empty")).to_contain_text(text)


def test_a_chart_that_waited_for_plotly_can_be_clicked(visit, url_of, tmp_path):
    url = url_of("server", record(tmp_path, [(7, "train", exact(1, kl=58.5))], [example(7, prompt="behind")]))
    page, held = visit(url), []
    page.route("**/plotly.js*", lambda route: held.append(route))
    page.reload(wait_until="domcontentloaded")
    expect(page.locator(".legend")).to_contain_text("58.5")
    settle(page)
    held[0].continue_()
    assert column(click_at(page, marker(page, "kl", 0, 0)), "prompt") == ["behind"]
