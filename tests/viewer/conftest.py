from contextlib import ExitStack

import pytest

from tests.support.readback import chromium
from tests.viewer.pages import address, settle


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def url_of(tmp_path):
    """Gives the URL of some runs' page, as a "file" or from a "server"."""
    with ExitStack() as servers:
        yield lambda source, *runs: servers.enter_context(address(source, runs, tmp_path))


@pytest.fixture
def visit(browser, url_of):
    """Opens a URL. The test fails on a script error, or on a request for anything but the page and its own server.

    It asks for ``url_of`` so that the page closes before its server stops.
    """
    page, faults, origins = browser.new_page(viewport={"width": 1400, "height": 1000}), [], []
    page.set_default_timeout(30_000)
    page.on(
        "request", lambda request: request.url.startswith(("data:", "blob:", *origins)) or faults.append(request.url)
    )
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))

    def open_page(url, view="overview"):
        origins.append(url.partition("?")[0])
        page.goto(f"{url}#{view}")
        return settle(page)

    open_page.faults = faults
    yield open_page
    page.close()
    assert faults == []
