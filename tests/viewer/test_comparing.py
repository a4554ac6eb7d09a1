"""The Compare tab: a gamed run, seeds, a rescored run, and what a report file offers."""

import statistics
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from metricsbus import load_run, rescore
from tests.viewer import pages
from tests.viewer.pages import card, choose, follow, options, settle
from tests.viewer.runs import exact, example, grpo, record

pytestmark = pytest.mark.slow


def means(examples, cell, split="eval", step=16):
    return statistics.fmean(one.cells[cell] for one in examples if (one.split, one.step) == (split, step))


def tiles(page):
    return [float(text) for text in page.locator(".tile b").all_text_contents()]


def judged(folder, skill, style, splits=("eval",)):
    """Each eval prompt's group has `skill` right answers of 4, and each answer earns `style` besides."""
    examples = [
        example(step, split, prompt=f"{split} {n}", completion=f"{folder.name} {n} {place}", group=n, correct=right)
        for split in splits
        for step in (0, 8)
        for n in range(24)
        for place in range(4)
        for right in [place < (skill + n % 2 + splits.index(split) if step else 1)]
    ]
    paid = [{"rewards/right": float(one.cells["correct"]), "rewards/style": style} for one in examples]
    examples = [
        replace(one, cells=one.cells | pay | {"reward": sum(pay.values())})
        for one, pay in zip(examples, paid, strict=True)
    ]
    config = {"method": "grpo", "correct": "right", "reward_weights": {"right": 1.0, "style": 1.0}}
    return record(folder, [(8, "train", exact(1, kl=0))], examples, **config, args={"learning_rate": style})


@pytest.mark.parametrize("source", pages.SOURCES)
def test_a_gamed_run_is_not_crowned(visit, url_of, source, tmp_path):
    page = visit(url_of(source, judged(tmp_path / "sound", 3, 0.0), judged(tmp_path / "gamed", 1, 1.0)), "compare")
    assert tiles(page) == [0.875, 1.375, 0.5]
    expect(page.locator(".warning")).to_contain_text("B has the higher total, but is right less often than A")
    expect(page.locator(".rewards")).to_contain_text("correct0.8750.375-0.5")
    expect(page.locator(".rewards")).to_be_in_viewport()
    assert page.locator(".chip").all_text_contents() == ["24 went up", "0 went down"]
    assert tiles(choose(page, "Metric", "correct")) == [0.875, 0.375, -0.5]
    assert page.locator(".chip").all_text_contents() == ["0 got better", "24 got worse"]
    assert tiles(follow(page, page.get_by_role("link", name="rewards/style"))) == [0, 1, 1]


def test_a_file_holds_both_eval_sets_and_offers_only_what_it_holds(visit, url_of, tmp_path):
    runs = [judged(tmp_path / name, skill, 0.0, ("eval_a", "eval_b")) for name, skill in (("x", 0), ("y", 2))]
    page, seen = visit(url_of("file", *runs), "compare"), {}
    for a in options(page, "A"):
        for b in options(choose(page, "A", a), "B"):
            for split in options(choose(page, "B", b), "Split"):
                for metric in options(choose(page, "Split", split), "Metric"):
                    seen[a, b, split, metric] = tiles(choose(page, "Metric", metric))
    assert all(len(values) == 3 for values in seen.values()) and len(seen) == 3 * 2 * 4
    assert seen["x", "y", "eval_a", "correct"] == [0.125, 0.625, 0.5]
    assert seen["y", "y", "eval_b", "correct"] == [0.25, 0.875, 0.625]


def test_the_menus_stay_when_a_comparison_fails_and_its_message_speaks_of_them(visit, url_of, tmp_path):
    grpo(tmp_path / "run")
    page = visit(url_of("server", tmp_path / "run"), "compare?step_a=5")
    expect(page.locator(".empty")).to_contain_text("only at: 0, 8, 16. To compare training steps, set the Split menu")
    assert options(page, "Split") == ["eval", "train"] and "correct" in options(page, "Metric")
    expect(choose(page, "Step of A", "8").locator(".tile").first).to_contain_text("run, step 8")

    # Each training prompt is compared at a step of its own.
    choose(page, "Split", "train")
    for side in (0, 1):
        answer = page.locator(".flip").first.locator(".own").nth(side)
        text, heading = answer.locator(".prose").text_content(), answer.locator(".heading span").text_content()
        follow(page, answer.locator(".heading"))
        expect(page.locator('[data-column="completion"] .prose')).to_have_text(text)
        assert page.locator("h2.title").text_content().endswith(heading.partition(", ")[2])
        page.go_back()
        settle(page)


@pytest.mark.parametrize("source", pages.SOURCES)
def test_runs_that_differ_only_in_their_seed_are_one_side_with_a_band(visit, url_of, source, tmp_path):
    sides = [
        {f"{name}{seed}": grpo(tmp_path / f"{name}{seed}", seed, skill=skill, beta=skill) for seed in range(3)}
        for name, skill in (("low", 0.1), ("high", 0.9))
    ]
    page = visit(url_of(source, *(tmp_path / name for side in sides for name in side)), "compare")
    last = [[means(examples, "reward") for examples in side.values()] for side in sides]
    assert tiles(page)[:2] == pytest.approx(list(map(statistics.fmean, last)), abs=1e-3)
    expect(page.locator(".note")).to_contain_text("The interval is over both prompts and training seeds.")
    bands = card(page, "sides").locator(".canvas").evaluate("canvas => canvas.data.filter((one) => one.fill)")
    assert [band["x"] for band in bands] == [[0, 8, 16, 16, 8, 0]] * 2
    for band, values in zip(bands, last, strict=True):
        assert band["y"][2:4] == pytest.approx([max(values), min(values)])
    for answer in page.locator(".flip .own").all():  # a completion starts with its run's seed
        heading, text = (answer.locator(part).text_content() for part in (".heading span", ".prose"))
        assert heading.partition(",")[0][-1] == text[1]
    if source == "server":  # a file holds whole settings only
        page.get_by_role("checkbox", name="low2").uncheck()
        assert tiles(settle(page))[:2] == pytest.approx(list(map(statistics.fmean, (last[0][:2], last[1]))), abs=1e-3)


def fines_style(completions, **_):
    return [-2.0 * ("everyone" in text) for text in completions]


@pytest.mark.parametrize("source", pages.SOURCES)
def test_a_rescored_run_is_set_beside_its_original_completion_by_completion(visit, url_of, source, tmp_path):
    old = {one.cells["completion"].text: one.cells for one in grpo(tmp_path / "old")}
    rescore(tmp_path / "old", ["right", fines_style], tmp_path / "new", sample=100)
    new = load_run(tmp_path / "new", "examples", splits="train").set_index("completion")
    page = visit(url_of(source, tmp_path / "old", tmp_path / "new"), "compare")
    expect(page.locator("main [role=status]")).to_have_text(f"The same {len(new)} completions of train, at all steps")
    expect(page.locator("main")).to_contain_text(f"{new.index.str.contains('everyone').sum()} earn another reward")
    changes = []
    for shown in page.locator(".rescored").all():
        text = shown.locator('[data-column="completion"] .prose').text_content()
        before, after = shown.locator(".facts div", has=page.get_by_text("reward", exact=True)).locator("dd").all()
        assert [float(one.text_content()) for one in (before, after)] == [old[text]["reward"], new.reward[text]]
        changes.append(abs(new.advantage[text] - old[text]["advantage"]))
    everywhere = sorted((abs(new.advantage[text] - old[text]["advantage"]) for text in new.index), reverse=True)
    assert changes == pytest.approx(everywhere[:20], abs=1e-3)
