"""Host, Origin and token. The rules for other addresses are tested without listening on one."""

import subprocess

import pytest
from starlette.datastructures import Headers

from pipeloom.api.problems import ProblemError
from pipeloom.api.security import check_request
from pipeloom.api.settings import Settings
from pipeloom.simulator import InputError
from tests.api.replies import problem
from tests.api.serving import SERVE, serving

TOKEN = "a-token-for-tests"
LOCAL = Settings(allowed_hosts=("proxy.example",))
SHARED = Settings(host="0.0.0.0", token=TOKEN)


def refusal(settings, path="/v1/runs", **headers):
    try:
        check_request(settings, path, Headers(headers))
    except ProblemError as error:
        return error.kind
    return None


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_any_address_but_loopback_needs_a_token(host):
    with pytest.raises(InputError, match="PIPELOOM_TOKEN"):
        Settings(host=host)
    with pytest.raises(InputError, match="at least 8"):
        Settings(host=host, token="")
    assert TOKEN not in repr(Settings(host=host, token=TOKEN))


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("127.0.0.1:8000", None),
        ("LocalHost:9000", None),
        ("[::1]:8000", None),
        ("proxy.example", None),
        ("other.example:8000", "foreign-host"),
        ("127.0.0.1.other.example", "foreign-host"),
        ("other.example@localhost", "foreign-host"),
        ("192.0.2.1", "foreign-host"),
        ("[", "foreign-host"),
        ("", "foreign-host"),
    ],
)
def test_host_must_be_one_of_the_services_names(host, expected):
    assert refusal(LOCAL, host=host) == expected


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("http://localhost:8000", None),
        ("https://proxy.example", None),
        ("http://localhost:3000", "foreign-origin"),
        ("https://other.example", "foreign-origin"),
        ("null", "foreign-origin"),
    ],
)
def test_origin_must_be_the_services_own_page(origin, expected):
    assert refusal(LOCAL, host="localhost:8000", origin=origin) == expected


def test_off_loopback_data_needs_the_token_and_the_page_does_not():
    host = "192.0.2.1:8000"
    assert refusal(SHARED, host=host, authorization=f"bearer {TOKEN}") is None
    for wrong in ("", f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é"):
        assert refusal(SHARED, host=host, authorization=wrong) == "unauthorized"
    for path in ("/", "/healthz", "/static/plotly.min.js"):
        assert refusal(SHARED, path, host=host) is None
    assert refusal(SHARED, "/", host="other.example") == "foreign-host"


def test_a_running_server_applies_the_rules(tmp_path):
    with serving(tmp_path, "--token", TOKEN) as server:
        client = server.client
        assert server.url.startswith("http://127.0.0.1:")
        assert client.get("/healthz").json() == {"status": "ok"}
        for path in ("/v1/plans", "/metrics", "/openapi.json"):
            problem(client.get(path), 401, "unauthorized")
        assert client.get("/v1/plans").headers["www-authenticate"] == "Bearer"
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        assert client.get("/v1/plans", headers={"Origin": server.url}).status_code == 200
        foreign = client.post("/v1/runs", json={}, headers={"Origin": "https://other.example"})
        problem(foreign, 403, "foreign-origin")
        problem(client.get("/v1/plans", headers={"Host": "other.example"}), 403, "foreign-host")
        assert client.get("/openapi.json").json()["paths"]["/v1/plans"]["get"]["security"]

        port = server.url.rpartition(":")[2]
        for folder, words in ((tmp_path, "another `pipeloom serve`"), (tmp_path / "new", "--port")):
            command = [*SERVE, "--port", port, "--data-dir", folder]
            second = subprocess.run(command, capture_output=True, text=True, timeout=120)
            assert second.returncode == 2
            assert words in second.stderr
    assert server.process.returncode == 0
