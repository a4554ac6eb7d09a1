"""Starts the viewer as a user does, and reads its page."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

from metricsbus.viewer.report import write_report

SOURCES = ("file", "server")


@contextmanager
def served(*runs):
    """A ``metricsbus view`` process, with the ``url`` and the lines that it ``printed``."""
    command = [sys.executable, "-m", "metricsbus", "view", *map(str, runs), "--port", "0"]
    # A shell starts a background job with SIGINT ignored, and the server would inherit that.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heeding) as process:
        try:
            process.printed = process.stdout.readline() + process.stdout.readline()
            process.url = re.search(r"http://\S+", process.printed)[0]
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=30)


@contextmanager
def address(source, runs, folder):
    """The URL of some runs' page, as a report in ``folder`` or from a server."""
    if source == "file":
        yield write_report(runs, folder / "report.html").as_uri()
    else:
        with served(*runs) as server:
            yield server.url


def settle(page):
    """Waits until the view that the URL names is shown, with all its answers."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    page.wait_for_selector('body[data-waiting="0"] main[aria-busy="false"]')
    return page


def follow(page, locator):
    locator.click()
    return settle(page)


def choose(page, menu, entry):
    page.get_by_role("combobox", name=menu, exact=True).select_option(label=entry)
    return settle(page)


def options(page, menu):
    return page.get_by_role("combobox", name=menu, exact=True).locator("option").all_text_contents()


def card(page, chart):
    node = page.locator(f'[data-chart="{chart}"]')
    node.scroll_into_view_if_needed()
    node.locator(".nsewdrag").first.wait_for(state="attached")
    settle(page)
    return node


def lines(page, chart):
    """The steps and values that are drawn, by the line's name in the legend."""
    node = card(page, chart)
    names = node.locator('.legend [aria-pressed="true"] > :nth-child(2)').all_text_contents()
    return dict(zip(names, traces(page, chart), strict=True))


def traces(page, chart):
    drawn = "canvas => canvas.data.filter((trace) => /^line\\d+x$/.test(trace.uid)).map(({ x, y }) => [x, y])"
    return card(page, chart).locator(".canvas").evaluate(drawn)


def marker(page, chart, line, index, kind=""):
    """Where on the screen Plotly drew a point of the nth line."""
    box = card(page, chart).locator(f".traceline{line}x{kind} .point").nth(index).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def click_at(page, place):
    before = page.url
    page.mouse.click(*place)
    page.wait_for_url(lambda url: url != before)
    return settle(page)


def column(page, name):
    index = settle(page).locator(".sheet th").all_text_contents().index(name)
    return page.locator(f".sheet td:nth-child({index + 1})").all_text_contents()


def whole_column(page, name):
    """Goes through every page of the table."""
    cells = column(page, name)
    while (button := page.locator(".pager a[href]", has_text="Next")).count():
        cells += column(follow(page, button.first), name)
    return cells


def search(page, text):
    page.get_by_role("searchbox", name="Search").fill(text)
    page.keyboard.press("Enter")
    return settle(page)


def back(page):
    """Presses Back, and returns the URL's new fragment. On a busy machine ``page.url`` lags behind."""
    return page.evaluate("""new Promise((done) => {
        addEventListener("hashchange", () => done(location.hash), { once: true });
        history.back();
    })""")
