"""The viewer on real runs: while one trains, after its rewards have broken, and with preference pairs."""

import json
import math
import shutil

import pytest
from playwright.sync_api import expect
from transformers import TrainerCallback

from metricsbus import load_run
from tests.support import stock
from tests.viewer import pages
from tests.viewer.pages import click_at, column, follow, lines, marker, settle, traces

pytestmark = pytest.mark.slow


class BeforeSteps(TrainerCallback):
    """Holds training still while the test reads the page. ``actions`` are by the number of steps done."""

    def __init__(self, actions):
        self.actions = actions

    def on_step_begin(self, args, state, control, **_):
        if action := self.actions.pop(state.global_step, None):
            action()


def by_step(trainer_state, completions, **_):
    """Step 3 pays 3 and 3.5."""
    return [trainer_state.global_step + 1 + place % 2 / 2 for place in range(len(completions))]


def test_the_page_follows_a_run_and_keeps_the_readers_place(visit, url_of, tmp_path):
    page = None

    def wait_for(step, state="live"):
        expect(page.locator("header .runs small")).to_have_text(f"step {step}, {state}")

    def open_the_curves():
        nonlocal page
        page = visit(url_of("server", tmp_path), "curves")
        assert lines(page, "reward") == {"train": [[1, 2], [1.25, 2.25]]}
        page.evaluate("scrollTo(0, 60)")

    def see_them_grow_and_open_a_table():
        wait_for(4)
        expect(page.locator('[data-chart="reward"] .legend b')).to_have_text("4.25")
        assert page.evaluate("scrollY") == 60
        assert column(click_at(page, marker(page, "reward", 0, 2)), "reward") == ["3", "3.5"]
        follow(page, page.get_by_role("link", name="Examples", exact=True))
        assert column(page, "step") == list("44332211")

    def ask_for_the_new_rows_and_open_one():
        expect(page.locator(".fresh")).to_have_text("4 new: refresh")
        assert column(page, "step") == list("44332211")
        assert column(follow(page, page.locator(".fresh")), "step") == list("665544332211")
        follow(page, page.get_by_role("link", name="Open this row").first)
        page.evaluate("getSelection().selectAllChildren(document.querySelector('.prose'))")

    # A checkpoint waits for the examples to be written, which otherwise takes up to a minute.
    trainer = stock.grpo(tmp_path, rewards=by_step, max_steps=8, logging_steps=1, save_strategy="steps", save_steps=2)
    actions = {2: open_the_curves, 4: see_them_grow_and_open_a_table, 6: ask_for_the_new_rows_and_open_one}
    trainer.add_callback(BeforeSteps(actions))
    trainer.train()
    wait_for(8, "finished")
    assert not actions
    assert settle(page).evaluate("getSelection().toString()") == load_run(tmp_path, "examples", steps=6).prompt.iloc[0]
    follow(page, page.get_by_role("link", name="Next"))
    expect(page.locator(".pager")).to_contain_text("2 of 12")
    page.evaluate("history.go(-2)")
    expect(page.locator(".fresh")).to_have_text("4 new: refresh")
    assert column(page, "step") == list("665544332211")


def test_each_view_fills_when_its_data_comes_and_says_why_it_is_empty(browser, visit, url_of, tmp_path):
    filled = {
        "examples?split=train&from=2&to=2": ".sheet",
        "prompts": "a.prompt",
        "compare": "select",
        "slices": ".ranking a",
        "overview": ".chart[data-drawn]",
    }
    run, killed, tabs = tmp_path / "run", tmp_path / "killed", {view: browser.new_page() for view in filled}

    def open_every_view():
        url = url_of("server", run)
        for view, tab in tabs.items():
            tab.goto(f"{url}#{view}")
            expect(settle(tab).locator(".empty")).to_be_visible()

    def click_the_newest_point():
        page = tabs["overview"]
        expect(page.locator('[data-chart="reward"] .legend b')).to_have_text("5.25")
        click_at(page, marker(page, "reward", 0, -1))
        expect(page.locator(".empty")).to_contain_text("The run has not yet written its examples past step 4.")
        shutil.copytree(run / "metricsbus", killed / "metricsbus")

    def see_them_filled():
        for view, part in filled.items():
            expect(tabs[view].locator(part).first).to_be_visible()

    settings = {"max_steps": 6, "logging_steps": 1, "save_strategy": "steps", "save_steps": 4}
    trainer = stock.grpo(run, {"slice_by": "source"}, by_step, **settings)
    actions = {0: open_every_view, 4: see_them_filled, 5: click_the_newest_point}
    trainer.add_callback(BeforeSteps(actions))
    trainer.train()
    assert not actions
    expect(tabs["overview"].locator(".sheet tbody tr")).to_have_count(2)
    assert column(tabs["overview"], "step") == ["5", "5"]
    for tab in tabs.values():
        tab.close()

    for heartbeat in (killed / "metricsbus").rglob("*heartbeat*"):
        heartbeat.write_text(json.dumps(json.loads(heartbeat.read_text()) | {"time": 0}))
    for source in pages.SOURCES:
        page = visit(url_of(source, killed))
        expect(page.locator("header .runs small")).to_have_text("step 5, dead")
        click_at(page, marker(page, "reward", 0, -1))
        expect(page.locator(".empty")).to_contain_text("The run died before it wrote its examples past step 4.")
    assert column(follow(page, page.get_by_role("link", name="See the sampled rows")), "step") == ["5", "5"]


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    def breaks(trainer_state, **given):
        rewards = by_step(trainer_state, **given)
        return [math.nan] * len(rewards) if trainer_state.global_step + 1 in (4, 5) else rewards

    folder = tmp_path_factory.mktemp("broken")
    stock.grpo(folder, rewards=breaks, max_steps=7, logging_steps=1).train()
    return folder


@pytest.mark.parametrize("source", pages.SOURCES)
def test_rewards_that_turn_nan_leave_a_gap_and_an_alert_that_lead_to_them(visit, url_of, source, broken):
    page = visit(url_of(source, broken))
    assert traces(page, "reward") == [[[1, 2, 3, 4, 5, 6, 7], [1.25, 2.25, 3.25, None, None, 6.25, 7.25]]]
    click_at(page, marker(page, "reward", 0, 1, "gaps"))
    assert (column(page, "step"), column(page, "rewards/breaks")) == (["5", "5"], ["None or NaN"] * 2)
    page.go_back()
    follow(page, settle(page).locator(".alert").first)
    assert (column(page, "step"), column(page, "rewards/breaks")) == (["4", "4"], ["None or NaN"] * 2)
    follow(page, page.get_by_role("link", name="Open this row").first)
    expect(page.locator(".facts .broken")).to_have_text("None or NaN")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    stock.dpo(folder, per_device_train_batch_size=4, logging_steps=2).train()
    return folder


@pytest.mark.parametrize("source", pages.SOURCES)
def test_a_pair_is_solved_when_its_margin_is_positive(visit, url_of, source, pairs):
    examples = load_run(pairs, "examples")
    won = {row.prompt: int(row.margin > 0) for row in examples.itertuples()}
    assert set(won.values()) == {0, 1}
    page = visit(url_of(source, pairs), "prompts")
    prompts = page.locator(".prompt > :first-child").all_text_contents()
    rates = pages.card(page, "prompts").locator(".canvas").evaluate("canvas => canvas.data[0].z")
    assert {prompt: max(rate or 0 for rate in row) for prompt, row in zip(prompts, rates, strict=True)} == won
    follow(page, page.locator(".prompt").first)
    assert traces(page, "right") == [[examples.step[examples.prompt == prompts[0]].tolist(), [1]]]


def test_a_pair_that_training_saw_twice_has_its_own_token_colours_each_time(visit, url_of, tmp_path):
    settings = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "logging_steps": 100, "learning_rate": 0.01}
    stock.dpo(tmp_path, **settings).train()
    examples, url = load_run(tmp_path, "examples"), url_of("server", tmp_path)
    twice = examples[examples.prompt_id == examples.prompt_id.iloc[0]]
    assert len(twice) == twice.chosen_reward.round(2).nunique() == 2
    for pair in twice.itertuples():
        page = visit(url, f"example?id={pair.example_id}")
        titles = [token.get_attribute("title") for token in page.locator('[data-column="chosen"] .tokens > span').all()]
        log_ratio = sum(float(title.rpartition("log-ratio ")[2]) for title in titles)
        assert 0.1 * log_ratio == pytest.approx(pair.chosen_reward, abs=0.002)
