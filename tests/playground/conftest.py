import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.playground.driver import Playground

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


# Not for the session: while Playwright runs, no other test could start an event loop.
@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        pytest.skip(f"needs one of {', '.join(BROWSERS)} on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens the page at a URL. No visit may log an error, or ask for anything outside that URL."""
    visits = []

    def open_page(url, prepare=lambda page: None, **options):
        page = browser.new_page(**options)
        prepare(page)
        visits.append(Playground(page, f"{url}/"))
        return visits[-1]

    yield open_page
    for each in visits:
        each.page.close()
    for each in visits:
        assert each.problems == []
        assert [r.url for r in each.requests if not r.url.startswith(each.url)] == []


@pytest.fixture
def playground(visit, server):
    return visit(server.gateway).loaded()
