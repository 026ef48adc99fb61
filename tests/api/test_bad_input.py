"""Bodies and parameters that are wrong, too large, or name files that they may not."""

import gzip
import json
from http.client import HTTPConnection

import pytest

from pipeloom.api.limits import MAX_BODY_BYTES
from pipeloom.api.workers import tasks
from pipeloom.api.workers.uploads import files_in
from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.base.errors import LimitError
from tests.api.replies import problem

CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 16}
FILES = {
    "config.json": json.dumps(CONFIG | {"n_positions": 8}),
    "folder/config.json": json.dumps(CONFIG | {"n_positions": 8}),
    "device.yaml": "base: h100",
    "schedule.csv": "0F0,0B0",
    "text.txt": "words",
}
ROUTES = ["simulate", "compare", "timeline", "overlap", "search", "export?to=plan", "plans"]


@pytest.fixture(scope="module")
def home(server):
    """The server's working directory. It and data/own hold the same files; data/links leads out."""
    home, data = server.data_dir.parent, server.data_dir
    for name, text in FILES.items():
        for folder in (home, data / "own"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        (data / "links" / name).parent.mkdir(parents=True, exist_ok=True)
        (data / "links" / name).symlink_to(home / name)
    return home


@pytest.mark.parametrize(
    ("body", "kind", "key", "words"),
    [
        ('{"micro_batchs": 4}', "invalid-input", "micro_batchs", "Did you mean 'micro_batches'"),
        ('{"costs": {"forward_ms": -1}}', "invalid-input", "costs.forward_ms", "-1"),
        ('{"pp": 2, "pp": 4}', "invalid-input", "pp", "twice"),
        ('{"memory_gib": NaN}', "invalid-input", "memory_gib", "finite"),
        ('{"dp": 23, "global_batch_size": 32}', "invalid-input", "global_batch_size", "23 or 46"),
        ('{"model": "nobody/nothing"}', "invalid-input", "model", "Hugging Face"),
        ('{"model": "a\\u0000b"}', "invalid-input", "model", "name"),
        ('{"\\ud800": 1}', "invalid-input", None, "Unicode"),
        ('{"pp": 2', "invalid-input", None, "line 1"),
        ("[]", "invalid-input", None, "keys with values"),
        ("", "invalid-input", None, "empty"),
        ('{"micro_batches": 1000000000}', "over-limit", "micro_batches", "limit"),
        ('{"pp": 512, "micro_batches": 32768}', "over-limit", "micro_batches", "jobs"),
        ('{"schedule": "Auto", "auto_budget_s": 3600}', "over-limit", "auto_budget_s", "120 s"),
        pytest.param("[" * 100_000, "over-limit", None, "nested", id="nesting"),
    ],
)
def test_a_bad_body_is_refused_by_name(client, body, kind, key, words):
    reply = client.post("/v1/simulate", content=body)
    document = reply.json()
    assert (reply.status_code, document.get("key")) == (422, key)
    assert document["type"].endswith(kind)
    assert words in document["detail"]


def test_a_body_is_read_as_a_saved_file_is(client):
    saved = '{"$schema": "x", "PP": "2",\r\n"micro-batches": 1e1}'.encode("utf-8-sig")
    assert client.post("/v1/simulate", content=saved).json()["step_ms"] == 33


def test_a_large_body_is_refused_however_it_is_sent(client):
    body = b"{}" + b" " * MAX_BODY_BYTES
    problem(client.post("/v1/simulate", content=body), 413, "body-too-large")
    problem(client.post("/v1/simulate", content=iter([body])), 413, "body-too-large")
    problem(client.post("/v1/simulate", content=gzip.compress(body)), 415, "unsupported-body")
    assert client.post("/v1/simulate", content=body[:MAX_BODY_BYTES]).status_code == 200


def test_a_timeline_past_the_limit_is_served_by_window(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_TIMELINE_JOBS", 10)
    with pytest.raises(LimitError, match="start_ms and end_ms"):
        tasks.timeline(Scenario(pp=2), tasks.Window(0, 100))
    assert json.loads(tasks.timeline(Scenario(pp=2), tasks.Window(0, 3)))["step_ms"] == 27


@pytest.mark.parametrize(
    ("path", "key", "words"),
    [
        ("compare?schedule=1F1B", "schedule", "in the body"),
        ("overlap?polcy=best", "polcy", "Did you mean 'policy'"),
        ("search?gpus=0", "gpus", "greater"),
        ("search?gpus=2&gpus=4", "gpus", "twice"),
        ("timeline?end_ms=nan", "end_ms", "should be"),
        ("export", "to", "required"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(client, path, key, words):
    document = problem(client.post(f"/v1/{path}", json={}), 422, "invalid-input")
    assert document["key"] == key
    assert words in document["detail"]


def test_the_routers_own_errors_are_problem_documents(client):
    problem(client.get("/v2/simulate"), 404, None)
    problem(client.get("/static/%2e%2e/assets.py"), 404, None)
    wrong_method = client.get("/v1/simulate")
    problem(wrong_method, 405, None)
    assert wrong_method.headers["allow"] == "POST"


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("model", "config.json"),
        ("model", "folder"),
        ("device", "device.yaml"),
        ("schedule", "schedule.csv"),
    ],
)
def test_a_scenario_can_name_files_in_the_data_folder_only(client, home, key, name):
    for inside in (f"own/{name}", f"{home}/data/own/{name}"):
        assert client.post("/v1/simulate", json={key: inside}).json()["scenario"][key] == inside
    for outside in (
        f"{home}/{name}",
        f"../{name}",
        f"own/../../{name}",
        f"links/{name}",
        f"~/{name}",
    ):
        replies = [client.post(f"/v1/{route}", json={key.upper(): outside}) for route in ROUTES]
        replies.append(client.post("/v1/views/compare", json={"scenario": {key: outside}}))
        for reply in replies:
            document = problem(reply, 422, "invalid-input")
            assert document["key"] == key
            assert "outside" in document["detail"]
    # The name exists in the server's working directory, which requests do not see.
    problem(client.post("/v1/simulate", json={key: name}), 422, "invalid-input")


def test_a_framework_file_is_read_from_the_data_folder_only(client, home):
    for folder in (home, home / "data"):
        (folder / "framework.yaml").write_text("base: nemo\nname: ours\n")
    inside, outside = (
        client.post("/v1/simulate", json={"model": "tiny", "framework": name})
        for name in ("framework.yaml", "../framework.yaml")
    )
    assert inside.json()["scenario"]["framework"] == "framework.yaml"
    assert "outside" in problem(outside, 422, "invalid-input")["detail"]


def test_a_refusal_does_not_tell_whether_a_file_exists(client, home):
    there, absent = (
        client.post("/v1/simulate", json={"device": f"../{name}"}).text.replace(name, "")
        for name in ("device.yaml", "absent.yaml")
    )
    assert there == absent


def test_other_names_of_files_are_confined_too(client, home):
    runs = client.get("/v1/runs").json()
    based = client.post("/v1/simulate", json={"device": {"base": f"{home}/device.yaml"}})
    assert "unknown preset" in problem(based, 422, "invalid-input")["detail"]
    compared = client.post("/v1/compare?schedules=1F1B,../schedule.csv", json={"micro_batches": 1})
    assert problem(compared, 422, "invalid-input")["key"] == "schedules"
    plan_id = client.post("/v1/plans", json={"model": "tiny"}).json()["id"]
    for data in (f"{home}/text.txt", "../text.txt", "links/text.txt", "text.txt", "own"):
        run = client.post("/v1/runs", json={"plan_id": plan_id, "data": data})
        assert problem(run, 422, "invalid-input")["key"] == "data"
    problem(client.post("/v1/runs", json={"plan_id": plan_id, "resume": "../.."}), 404, "not-found")
    for key in ("stages", "out", "export"):
        run = client.post("/v1/runs", json={"plan_id": plan_id, key: "module:function"})
        assert problem(run, 422, "invalid-input")["key"] == key
    assert client.get("/v1/runs").json() == runs


def test_a_form_keeps_every_byte_of_every_file():
    contents = [bytes(range(256)) * 2, b"\r\n--x \r\r\n\n\r", b""]
    head = b'--x1\r\nContent-Disposition: form-data; name="f"; filename="t.json"\r\n\r\n'
    form = b"".join(head + content + b"\r\n" for content in contents) + b"--x1--\r\n"
    assert list(files_in("multipart/form-data; boundary=x1", form).values()) == contents
    with pytest.raises(InputError, match="cut short"):
        files_in("multipart/form-data; boundary=x1", form[:300])


def test_a_very_long_query_is_refused_by_its_parameter(client):
    path = f"/v1/export?to=kubernetes&job_name={'%F0%9F%98%80' * 30_000}"
    link = HTTPConnection(client.base_url.host, client.base_url.port)  # httpx refuses such a URL.
    link.request("POST", path, "{}")
    reply = link.getresponse()
    assert (reply.status, json.load(reply)["key"]) == (422, "job_name")
    link.close()
