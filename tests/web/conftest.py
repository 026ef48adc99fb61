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
def tab():
    """Tests share it, since a new tab takes three times as long to load as an old one."""
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as browser:
        tab = browser.new_page(viewport=LAPTOP)
        tab.set_default_timeout(PATIENCE_MS)
        yield tab


@pytest.fixture
def tolerated():
    """A test adds parts of the console's errors that it provokes."""
    return [REFUSAL]


@pytest.fixture
def page(tab, server, tolerated):
    tab.context.set_offline(False)
    tab.emulate_media(color_scheme="light")
    tab.mouse.move(0, 0)
    tab.goto(f"{server.url}/static/icon.svg")
    tab.evaluate("sessionStorage.clear(); localStorage.clear()")
    errors, requested = [], []
    listeners = {
        "pageerror": lambda error: errors.append(error.stack),
        "console": lambda line: line.type in ("error", "warning") and errors.append(line.text),
        "request": lambda request: requested.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [error for error in errors if not any(part in error for part in tolerated)] == []
    own = (f"{server.url}/", f"blob:{server.url}/", "file:", "data:")
    assert [url for url in requested if not url.startswith(own)] == []


@pytest.fixture
def dashboard(page, server, token):
    page.evaluate("token => sessionStorage.setItem('pipeloom.token', token)", token)
    return Dashboard(page, server.url)
