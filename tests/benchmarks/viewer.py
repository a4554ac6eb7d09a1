"""``metricsbus view`` on a million rollouts, used in Chromium as a reader would.

python -m tests.benchmarks.viewer [RUN [VISITS]]    # RUN is where the million rollouts are, or will be kept
"""

import os
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress

import psutil

from tests.benchmarks.store import PHRASE, in_new_process, million_rollouts
from tests.support.readback import chromium
from tests.viewer import pages


@contextmanager
def peak_memory(pid):
    """The most MiB that the server held, alone and together with the process in which it runs explain."""
    server, peaks, done = psutil.Process(pid), {"server": 0, "server with explain": 0}, threading.Event()

    def watch():
        while not done.wait(0.1):
            with suppress(psutil.NoSuchProcess):
                own = server.memory_info().rss / 2**20
                # The libraries that both have loaded count once.
                added = sum(child.memory_full_info().uss for child in server.children()) / 2**20
                peaks["server"] = max(peaks["server"], own)
                peaks["server with explain"] = max(peaks["server with explain"], own + added)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def read(page, url, timed):
    """Each action is timed until its view is shown and its chart, if it has one, is drawn."""

    def click(label, locator, chart=None):
        locator.first.scroll_into_view_if_needed()
        box = locator.first.bounding_box()
        click_at(label, (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2), chart)

    def click_at(label, place, chart=None):
        with timed(label):
            pages.click_at(page, place)
            if chart:
                page.wait_for_selector(f'[data-chart="{chart}"][data-drawn]')
        assert not page.locator(".failure, .empty").count(), label

    def link(name):
        return page.get_by_role("link", name=name, exact=True)

    with timed("the first charts"):
        page.goto(url)
        page.locator(".chart[data-drawn]").nth(3).wait_for()
    with timed("findings, in the background"):
        page.wait_for_selector(".findings[data-drawn]")
    page.wait_for_timeout(10_000)  # the reader reads them

    click_at("click: a point", pages.marker(page, "reward", 1, 4))
    assert set(pages.column(page, "step")) == {"1,000"}
    click("click: an example", link("Open this row"))
    click("click: the next example", link("Next →"))
    click("click: its group", link("Its group"))
    click("click: its prompt's history", link("Prompt history"), "right")
    click("click: Prompts", link("Prompts"), "prompts")
    click("click: the next prompts", link("Next"), "prompts")
    click("click: a prompt of training", page.locator("a.prompt"), "right")
    click("click: Compare", link("Compare"))
    click("click: Curves", link("Curves"), "reward")
    click("click: Overview", link("Overview"), "reward")
    click("click: a finding", page.locator(".finding"), "matches")
    click("click: Examples", link("Examples"))
    click("click: the next page", link("Next"))
    click("click: sort all by a number", page.locator("th a", has_text="advantage"))
    click("click: sort all by prompt", page.locator("th a", has_text="prompt"))
    click("click: sort all by completion", page.locator("th a", has_text="completion"))
    for label, text in (("search: a common phrase", PHRASE), ("search: no match", "not in any rollout")):
        with timed(label):
            pages.search(page, text)
            page.wait_for_selector('[data-chart="matches"][data-drawn]')
        assert page.locator(".sheet mark").count() == (50 if text == PHRASE else 0)


def measure(run=None, visits=3):
    """Seconds for each action in each visit, and peak MiB. A visit has a new server and a new browser."""
    seconds, memory = defaultdict(list), defaultdict(list)

    @contextmanager
    def timed(label):
        started = time.perf_counter()
        yield
        seconds[label].append(time.perf_counter() - started)

    with tempfile.TemporaryDirectory() as scratch:
        run = in_new_process(million_rollouts, run or scratch)
        for _ in range(int(visits)):
            with chromium() as browser:
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                page.set_default_timeout(600_000)
                started = time.perf_counter()
                with pages.served(run) as server, peak_memory(server.pid) as peaks:
                    seconds["starting the server"].append(time.perf_counter() - started)
                    read(page, server.url, timed)
            for name, peak in peaks.items():
                memory[name].append(peak)
    return seconds, memory


def main():
    seconds, memory = measure(*sys.argv[1:])
    print(f"load {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    for label, values in seconds.items():
        print(f"{label:<32} best {min(values):6.2f} s, worst {max(values):6.2f} s")
    for label, values in memory.items():
        print(f"{label:<32} peak {max(values):6.0f} MiB")


if __name__ == "__main__":
    main()
