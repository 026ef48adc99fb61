"""Uploads, and deleting files, plans and runs."""

import hashlib
import http.client
import io
import json
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from urllib.parse import quote

import pytest

from pipeloom.api.archive import Archive
from pipeloom.api.schemas.stored import FilePage, FileReply, RunReply
from pipeloom.simulator import Scenario, simulate
from tests.api.replies import problem, typed
from tests.api.serving import eventually, serving
from tests.api.test_runs import ENDLESS_STEPS, TIMES, path_of, rehearse, store_plan
from tests.full_disk import files_limited_to
from tests.paths import TESTS

MIB = 1 << 20


def upload(client, name, content, **query):
    return client.post("/v1/files", params={"name": name, **query}, content=content)


def names(client):
    return [file["name"] for file in typed(client.get("/v1/files?limit=500"), FilePage)["items"]]


def partial_files(server):
    return list(server.data_dir.glob(".upload-*"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("small"), "--upload-limit", "2") as started:
        yield started


def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted(small):
    client, name, content = small.client, "données #1 $(x).bin", bytes(range(256)) * 5000
    reply = upload(client, name, iter([content[:7], content[7:]]))
    file = typed(reply, FileReply, 201)
    assert (file["name"], file["bytes"]) == (name, len(content))
    assert file["sha256"] == hashlib.sha256(content).hexdigest()
    path = reply.headers["location"]
    assert client.get(path).content == content
    assert names(client)[0] == name

    assert upload(client, name, content).json() == file
    problem(upload(client, name, b"other"), 409, "conflict")
    assert client.get(path).content == content
    assert upload(client, name, b"other", overwrite=True).status_code == 201
    assert client.get(path).content == b"other"

    assert client.delete(path).status_code == 204
    assert name not in names(client) and not (small.data_dir / name).exists()
    problem(client.delete(path), 404, "not-found")


def test_a_name_that_is_not_a_plain_new_one_is_refused(small):
    before = set(small.data_dir.iterdir())
    for name in (
        *("", "../up", "a/b", "a\\b", ".", "..", ".hidden", "~", "-x", " a", "a\n", "a\0"),
        *("é" * 101, "runs", "Pipeloom.DB", "pipeloom.db-wal", "pipeloom.lock", "torch.py"),
        *("h100", "llama3-8b", "megatron"),
    ):
        assert problem(upload(small.client, name, b"x"), 422, "invalid-input")["key"] == "name"
    assert set(small.data_dir.iterdir()) == before


def test_the_operators_own_files_are_neither_listed_replaced_nor_deleted(small):
    own = small.data_dir / "own.txt"
    own.write_text("kept")
    problem(upload(small.client, own.name, b"x", overwrite=True), 409, "conflict")
    for name in (own.name, "pipeloom.db"):
        problem(small.client.delete(f"/v1/files/{name}"), 404, "not-found")
        problem(small.client.get(f"/v1/files/{name}"), 404, "not-found")
    assert own.read_text() == "kept" and own.name not in names(small.client)


def test_a_refused_body_leaves_nothing(small):
    client = small.client
    assert client.get("/v1/presets").json()["max_file_bytes"] == 2 * MIB
    assert upload(client, "at the limit", bytes(2 * MIB)).status_code == 201
    for body in (bytes(2 * MIB + 1), iter([bytes(2 * MIB), b"x"])):
        assert "2 MiB" in problem(upload(client, "bad", body), 413, "body-too-large")["detail"]
    problem(upload(client, "bad", b""), 422, "invalid-input")
    problem(client.post("/v1/files?name=bad", files={"f": b"x"}), 415, "unsupported-body")
    if sys.platform == "linux":
        with files_limited_to(1000, small.process.pid):
            problem(upload(client, "bad", bytes(2000)), 507, "disk-full")
    assert not partial_files(small) and not (small.data_dir / "bad").exists()


def begin_upload(server, name):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    headers = {"Content-Length": str(MIB)}
    connection.request("POST", f"/v1/files?overwrite=true&name={name}", bytes(1000), headers)
    eventually(lambda: any(file.stat().st_size for file in partial_files(server)))
    return closing(connection)


def test_an_upload_that_is_cut_short_leaves_the_earlier_file(tmp_path):
    with serving(tmp_path) as server:
        file = upload(server.client, "kept.txt", b"earlier").json()
        with begin_upload(server, "kept.txt"):
            assert server.client.get("/v1/files/kept.txt").content == b"earlier"
        eventually(lambda: not partial_files(server))
        with begin_upload(server, "kept.txt"):
            server.process.kill()
            server.process.wait()
    # As if the server had died just before, and just after, a file was moved into place.
    with closing(sqlite3.connect(tmp_path / "pipeloom.db")) as database, database:
        database.execute("UPDATE files SET sha256 = NULL, bytes = 0")
        database.execute("INSERT INTO files (name, bytes, created_at) VALUES ('lost', 0, '')")
    with serving(tmp_path) as server:
        assert server.client.get("/v1/files").json()["items"] == [file]
        assert not partial_files(server)


def test_a_scenario_names_uploaded_files(client):
    device = {"base": "h100", "memory_gib": 33}
    config = {"model_type": "gpt2", "n_layer": 4, "n_embd": 64, "n_head": 4, "vocab_size": 300}
    scenario = {"pp": 2, "micro_batches": 3, "seq_len": 32}
    schedule = client.post("/v1/export?to=torch-csv", json=scenario | {"model": "tiny"}).content
    files = {
        "device": ("my device.json", json.dumps(device)),
        "framework": ("mine.yaml", "base: torchtitan"),
        "model": ("small.json", json.dumps(config)),
        "schedule": ("order.csv", schedule),
    }
    named = {key: upload(client, *file).json()["name"] for key, file in files.items()}
    plan_id = store_plan(client, scenario | named)
    model = client.post("/v1/models/from-config", json=config).json()["model"]
    expected = simulate(Scenario(**scenario, model=model, device=device, framework="torchtitan"))
    for name in named.values():  # A plan holds all that they said.
        assert client.delete(f"/v1/files/{quote(name)}").status_code == 204
    assert client.get(f"/v1/plans/{plan_id}/timeline").json()["step_ms"] == expected.step_ms
    refused = problem(client.post("/v1/runs", json={"plan_id": plan_id}), 422, "invalid-input")
    assert "no file 'small.json'" in refused["detail"]


def test_what_a_run_still_needs_cannot_be_deleted(tmp_path):
    sample = TESTS / "samples" / "v1"
    shutil.copy(sample / "pipeloom.db", tmp_path)
    with serving(tmp_path) as server:
        client = server.client
        [old] = client.get("/v1/runs").json()["items"]
        shutil.copytree(sample / "run", tmp_path / "runs" / old["id"])
        for name in ("a.txt", "tokens.bin", "tokens.idx", "val.txt", "spare.txt"):
            upload(client, name, b"content")
        first = path_of(rehearse(client, store_plan(client, TIMES | {"pp": 1}), ENDLESS_STEPS))
        plan_id = store_plan(client, {"model": "tiny", "pp": 2})
        body = {"plan_id": plan_id, "data": ["a.txt", "tokens"], "val_data": "val.txt"}
        body |= {"resume": old["id"], "lora_rank": 2}
        waiting = path_of(client.post("/v1/runs", json=body))
        needed = [f"/v1/files/{name}" for name in ("a.txt", "tokens.bin", "tokens.idx", "val.txt")]
        needed += [f"/v1/runs/{old['id']}", waiting, f"/v1/plans/{plan_id}"]
        for path in (first, *needed):
            problem(client.delete(path), 409, "conflict")
        problem(upload(client, "a.txt", b"other", overwrite=True), 409, "conflict")
        assert client.delete("/v1/files/spare.txt").status_code == 204

        for path in (waiting, first):
            assert typed(client.post(f"{path}/cancel"), RunReply)["status"] == "cancelled"
        problem(client.delete(f"/v1/plans/{plan_id}"), 409, "conflict")
        for path in (first, *needed):
            assert client.delete(path).status_code == 204
            problem(client.get(path), 404, "not-found")
        assert not list((tmp_path / "runs").iterdir())
    with closing(sqlite3.connect(tmp_path / "pipeloom.db")) as database:
        assert database.execute("SELECT count(*) FROM plans").fetchone() == (2,)


def test_an_archive_is_whole_even_if_its_folder_is_deleted_meanwhile(tmp_path):
    contents = {"empty": b"", "block": bytes(512), "deep/" + "é" * 90: b"x" * (MIB + 1)}
    for name, content in (contents | {".lock": b""}).items():
        (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / name).write_bytes(content)
    with closing(Archive(tmp_path / "model")) as archive:
        shutil.rmtree(tmp_path / "model")
        pieces = list(archive)
    assert max(map(len, pieces)) == MIB and sum(map(len, pieces)) == archive.size
    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as tar:
        assert {each.name: tar.extractfile(each).read() for each in tar} == contents
