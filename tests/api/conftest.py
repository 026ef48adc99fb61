import pytest

from tests.api.serving import serving


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by the tests that need no flags. Its data folder lies in its working directory."""
    home = tmp_path_factory.mktemp("home")
    with serving(home / "data", cwd=home) as started:
        yield started


@pytest.fixture
def client(server):
    return server.client
