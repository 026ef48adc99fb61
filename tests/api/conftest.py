import pytest

from tests.api.serving import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server whose data folder, `data`, lies in its working directory."""
    home = tmp_path_factory.mktemp("home")
    with serving(home / "data", cwd=home) as started:
        yield started


@pytest.fixture
def client(server):
    return server.client
