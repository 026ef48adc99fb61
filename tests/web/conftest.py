"""One server and one browser. Every page is watched for errors and for requests to other hosts."""

import pytest
from playwright.sync_api import expect

from tests.api.serving import serving
from tests.web.browsing import LAPTOP, PATIENCE_MS, Dashboard, chromium

# Chromium logs every 4xx reply as an error, also those that a test provokes and the page handles.
REFUSAL = "Failed to load resource: the server responded with a status of 4"


@pytest.fixture(scope="session")
def token():
    return "the-tests-own-bearer-token"


@pytest.fixture(scope="session")
def server(tmp_path_factory, token):
    with serving(tmp_path_factory.mktemp("dashboard"), "--token", token) as started:
        yield started


@pytest.fixture(scope="session")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, server):
    errors, requested = [], []
    page = browser.new_page(viewport=LAPTOP)
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda line: line.type in ("error", "warning") and errors.append(line.text))
    page.on("request", lambda request: requested.append(request.url))
    yield page
    page.close()
    assert [error for error in errors if not error.startswith(REFUSAL)] == []
    own = (f"{server.url}/", f"blob:{server.url}/", "file:", "data:")
    assert [url for url in requested if not url.startswith(own)] == []


@pytest.fixture
def dashboard(page, server, token):
    page.add_init_script(f"sessionStorage.setItem('pipeloom.token', '{token}')")
    return Dashboard(page, server.url)
