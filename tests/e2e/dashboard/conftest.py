"""A real Chromium. Its fixtures end with their module, since Playwright holds an event loop."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        missing = f"the dashboard's tests need one of {', '.join(PROGRAMS)} on PATH"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def tab(browser):
    with browser.new_context(color_scheme="light") as context:
        context.set_default_timeout(TIMEOUT_MS)
        yield context.new_page()


@pytest.fixture
def page(tab):
    """A tab that fails the test on an error in the console, or on a request to a second host.

    Chromium logs each refused call as an error, so a test names those in `page.expected`.
    """
    errors = []
    hosts = set()
    tab.expected = []
    tab.on("console", lambda said: said.type == "error" and errors.append(said.text))
    tab.on("pageerror", lambda error: errors.append(str(error)))
    tab.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield tab
    assert [error for error in errors if not any(text in error for text in tab.expected)] == []
    assert len(hosts) == 1, hosts
