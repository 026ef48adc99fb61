"""Runs of the real executor: following, cancelling, and a server that is killed."""

import io
import json
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import httpx

from pipeloom.api.schemas.stored import RunCheck, RunPage, RunReply
from pipeloom.simulator.engine.timeline_file import TimelineDocument
from tests.api.replies import problem, typed
from tests.api.serving import alive, eventually, serving
from tests.paths import ROOT

EXAMPLE = ROOT / "examples" / "search_to_result.py"
TIMES = {"pp": 2, "micro_batches": 2, "costs": {"forward_ms": 10, "backward_ms": 20}}
ONE_LAYER = {"model": {"layers": 1, "hidden": 16, "heads": 2, "vocab": 256}, "seq_len": 8}
ENDLESS_STEPS = 100_000


def store_plan(client, scenario=TIMES):
    return client.post("/v1/plans", json=scenario).json()["id"]


def rehearse(client, plan_id, steps, key=None):
    body = {"plan_id": plan_id, "steps": steps, "rehearse": True}
    return client.post("/v1/runs", json=body, headers={"Idempotency-Key": key} if key else {})


def path_of(accepted):
    typed(accepted, RunReply, 202)
    return accepted.headers["location"]


def events(client, path, last_id=None):
    """Yield each event's name, id and data."""
    headers = {"Last-Event-ID": last_id} if last_id else {}
    with client.stream("GET", f"{path}/events", headers=headers) as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        fields = {}
        for line in stream.iter_lines():
            if line:
                fields.update([line.split(": ", 1)])
            elif "event" in fields:
                yield fields["event"], fields.get("id"), json.loads(fields["data"])
                fields = {}


def ended(client, path):
    list(events(client, path))
    return typed(client.get(path), RunReply)


def wait_for_a_step(client, path):
    assert any(name == "step" for name, _, _ in events(client, path)), client.get(path).text


def run_example(server, folder):
    """Return the example's run, once its download is shown to be the model that was trained."""
    text, model = folder / "my text.txt", folder / "trained"
    text.write_text("a pipeline keeps every rank busy. " * 400)
    command = [sys.executable, "-S", EXAMPLE, server.url, "--upload", text, "--model", model]
    script = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert script.returncode == 0, script.stderr
    assert "measured" in script.stdout
    [listed] = typed(server.client.get("/v1/runs?limit=1"), RunPage)["items"]
    assert listed["request"]["data"] == text.name
    exported = server.data_dir / "runs" / listed["id"] / "model"
    downloaded = {file.name: file.read_bytes() for file in model.iterdir()}
    assert {"config.json", "model.safetensors"} <= downloaded.keys()
    assert downloaded == {file.name: file.read_bytes() for file in exported.glob("[!.]*")}
    return listed


def test_the_example_goes_from_upload_to_model(server, tmp_path):
    client, listed = server.client, run_example(server, tmp_path)
    assert (listed["name"], listed["model"], listed["steps"]) == ("example", "tiny", 8)
    assert (listed["layout"]["pp"], listed["global_batch_size"]) == (2, 8)
    assert listed["has_model"] and listed["has_checkpoint"]
    assert listed["scenario"] == client.get(f"/v1/plans/{listed['plan_id']}").json()["scenario"]
    path = f"/v1/runs/{listed['id']}"
    run = typed(client.get(path), RunReply)
    result = run["result"]
    assert result == json.loads((server.data_dir / "runs" / run["id"] / "result.json").read_text())
    assert result["losses"][-1] < result["losses"][0]
    assert "losses" not in listed["result"]

    replayed = list(events(client, path))
    assert [data["loss"] for _, _, data in replayed[:-1]] == result["losses"]
    assert replayed[-1] == ("status", "end", run)
    assert list(events(client, path, last_id=replayed[2][1])) == replayed[3:]
    assert client.get(f"{path}/events", headers={"Last-Event-ID": "end"}).status_code == 204

    measured = typed(client.get(f"{path}/timeline"), TimelineDocument)
    predicted = typed(client.get(f"{path}/timeline?which=predicted"), TimelineDocument)
    assert (measured["measured"], predicted["measured"]) == (True, False)
    assert predicted["step_ms"] == result["predicted_step_ms"]
    assert client.get(f"{path}/view").status_code == 200

    log = client.get(f"{path}/log")
    assert "loss" in log.text
    assert client.get(f"{path}/log", params={"offset": log.headers["next-offset"]}).text == ""
    problem(client.post(f"{path}/cancel"), 409, "conflict")


def test_a_run_takes_lora_packing_and_validation_and_a_later_one_exports_it(client):
    lines = "".join(json.dumps({"text": f"sample {n} " * (n % 3 + 1)}) + "\n" for n in range(40))
    for name in ("one.jsonl", "two.jsonl", "held.jsonl"):
        client.post("/v1/files", params={"name": name}, content=lines)
    plan_id = store_plan(client, ONE_LAYER | {"seq_len": 48})
    body = {"plan_id": plan_id, "data": ["one.jsonl", "two.jsonl"], "val_data": "held.jsonl"}
    body |= {"pack": True, "val_every": 1, "steps": 2, "no_profile": True, "betas": [0.8, 0.9]}
    body |= {"lora_rank": 2, "lora_targets": "c_attn"}
    path = path_of(client.post("/v1/runs", json=body))
    run = ended(client, path)
    assert run["status"] == "succeeded", run["error"]
    result = run["result"]
    assert result["trainable_parameters"] == 2 * (16 + 3 * 16)
    assert [step for step, _ in result["val_losses"]] == [1, 2]
    assert result["data"]["sequences"] < result["data"]["samples"] == 80
    assert (run["plan_id"], run["model"], run["scenario"]["lora_rank"]) == (plan_id, "inline", 2)
    assert client.get("/v1/plans?limit=1").json()["items"][0]["id"] == plan_id

    advice = problem(client.get(f"{path}/model"), 409, "conflict")["detail"]
    exporting = json.loads(advice[advice.index("{") : advice.index("}") + 1])
    path = path_of(client.post("/v1/runs", json=exporting | {"export_dtype": "bf16"}))
    assert ended(client, path)["has_model"], client.get(path).text
    with tarfile.open(fileobj=io.BytesIO(client.get(f"{path}/model").content)) as tar:
        assert json.load(tar.extractfile("adapter/adapter_config.json"))["r"] == 2
        assert b'"BF16"' in tar.extractfile("model.safetensors").read()


def test_a_run_that_diverges_keeps_its_result_and_timelines(client):
    body = {"plan_id": store_plan(client, ONE_LAYER), "no_profile": True, "export": True}
    body |= {"steps": 1000, "lr": 1e12, "weight_decay": 1e12}
    path = path_of(client.post("/v1/runs", json=body))
    run = ended(client, path)
    assert run["status"] == "failed" and "diverged" in run["error"]
    assert not run["result"]["ok"] and len(run["result"]["losses"]) < 100
    assert typed(client.get(f"{path}/timeline"), TimelineDocument)["measured"]
    assert "failed" in problem(client.get(f"{path}/model"), 409, "conflict")["detail"]


def test_a_run_can_be_checked_without_starting_it(client):
    plan_id = store_plan(client)
    body = {"plan_id": plan_id, "rehearse": True, "steps": 100}
    found = typed(client.post("/v1/runs/check", json=body), RunCheck)
    assert found == {"ranks": 2, "steps": 100, "expected_s": 9}
    assert client.get(f"/v1/runs?plan_id={plan_id}").json()["items"] == []

    tiny = {"plan_id": store_plan(client, {"model": "tiny"})}
    large = {"plan_id": store_plan(client, {"model": "gpt3-175b"}), "verify": True}
    for route in ("/v1/runs", "/v1/runs/check"):
        refusal = problem(client.post(route, json=large), 422, "too-large-for-machine")
        assert "verify's copy" in refusal["detail"]
        for key, keys in {
            "export_dtype": {"export_dtype": "bf16"},
            "export": {"export": "/tmp/model"},
            "stages": {"stages": "module:function"},
            "checkpoint_every": {"no_save": True, "checkpoint_every": 2},
            "data": {"data": ["missing.txt"]},
            "name": {"name": "two\nlines"},
            "lora_alpha": {"lora_alpha": 4},
        }.items():
            assert problem(client.post(route, json=tiny | keys), 422, "invalid-input")["key"] == key


def test_a_failed_run_says_why(server):
    client = server.client
    (server.data_dir / "latin-1.txt").write_bytes("café au lait".encode("latin-1") * 99)
    body = {"plan_id": store_plan(client, {"model": "tiny"}), "data": "latin-1.txt"}
    path = path_of(client.post("/v1/runs", json=body))
    *_, (_, _, run) = events(client, path)
    assert run["status"] == "failed"
    assert "UTF-8" in run["error"]
    problem(client.get(f"{path}/timeline"), 409, "conflict")
    resumed = client.post("/v1/runs", json=body | {"resume": run["id"]})
    assert "no checkpoint" in problem(resumed, 422, "invalid-input")["detail"]


def test_a_plan_too_large_for_this_machine_is_refused(client):
    plan_id = store_plan(client, {"model": "tiny", "pp": 2, "dp": 4096})
    refused = client.post("/v1/runs", json={"plan_id": plan_id})
    document = problem(refused, 422, "too-large-for-machine")
    assert document["commands"]["torchrun"] in document["detail"]
    assert client.get(f"/v1/runs?plan_id={plan_id}").json()["items"] == []


def test_a_model_that_is_only_priced_is_not_queued(client):
    plan_id = store_plan(client, {"model": "deepseek-v3"})
    refused = client.post("/v1/runs", json={"plan_id": plan_id})
    assert "mtp_layers" in problem(refused, 422, "invalid-input")["detail"]


def test_runs_wait_their_turn_and_can_be_cancelled(tmp_path):
    with serving(tmp_path, "--queue-limit", "2") as server, ThreadPoolExecutor(8) as threads:
        client, plan_id = server.client, store_plan(server.client)
        workers = server.descendants()
        repeats = threads.map(lambda _: rehearse(client, plan_id, ENDLESS_STEPS, "k"), range(8))
        [first] = set(map(path_of, repeats))
        problem(rehearse(client, plan_id, 3, "k"), 422, "key-reused")
        second, third = (path_of(rehearse(client, plan_id, ENDLESS_STEPS)) for _ in range(2))
        problem(rehearse(client, plan_id, 3), 429, "busy")

        wait_for_a_step(client, first)
        processes = server.descendants() - workers
        statuses = [run["status"] for run in client.get("/v1/runs").json()["items"]]
        assert statuses == ["queued", "queued", "running"]
        for path in (second, first, first):
            assert client.post(f"{path}/cancel").json()["status"] == "cancelled"
        assert len(processes) >= 2
        assert not alive(processes)
        never_started = client.get(second).json()
        assert (never_started["schedule"], never_started["started_at"]) == ("1F1B", None)

        # A server that is told to stop interrupts its run, and says so to those who follow it.
        following = events(client, third)
        assert next(following)[2]["status"] == "running"
        processes = server.descendants()
        server.process.terminate()
        assert list(following)[-1][2]["status"] == "interrupted"
        assert server.process.wait(60) == 0
        assert not alive(processes)


def test_nothing_acknowledged_is_lost_to_kill_9(tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    with ThreadPoolExecutor() as threads, serving(tmp_path) as server:
        client, plan_id = server.client, store_plan(server.client)
        one_rank = store_plan(client, TIMES | {"pp": 1})
        in_flight = path_of(rehearse(client, plan_id, ENDLESS_STEPS, "in flight"))
        queued = path_of(rehearse(client, one_rank, 2, "queued"))
        search = threads.submit(client.post, "/v1/search?gpus=2", json={"model": "pipe.json"})
        wait_for_a_step(client, in_flight)
        plan = client.get(f"/v1/plans/{plan_id}").json()
        processes = server.descendants()
        assert len(processes) >= 6  # Two workers, the run and its watchdog, and two ranks.

        server.process.kill()
        assert isinstance(search.exception(), httpx.TransportError)
        eventually(lambda: not alive(processes), timeout_s=30)

    with serving(tmp_path) as server:
        client = server.client
        assert client.get(f"/v1/plans/{plan_id}").json() == plan
        *steps, (_, _, run) = events(client, in_flight)
        assert steps
        assert run["status"] == "interrupted"
        assert path_of(rehearse(client, plan_id, ENDLESS_STEPS, "in flight")) == in_flight
        assert path_of(rehearse(client, one_rank, 2, "queued")) == queued
        assert list(events(client, queued))[-1][2]["status"] == "succeeded"
        assert len(client.get("/v1/runs").json()["items"]) == 2
        kept = ["/v1/runs", queued, f"{queued}/timeline", f"{queued}/log"]
        before = [client.get(path).text for path in kept]
        server.process.kill()

    with serving(tmp_path) as server:
        assert [server.client.get(path).text for path in kept] == before


def test_validation_losses_reach_the_events_and_the_result(server):
    client = server.client
    lines = (json.dumps({"prompt": f"{n} + 1 = ", "completion": f"{n + 1}"}) for n in range(20))
    (server.data_dir / "sums.jsonl").write_text("\n".join(lines))
    body = {"plan_id": store_plan(client, {"model": "tiny", "seq_len": 32}), "data": "sums.jsonl"}
    body |= {"steps": 3, "val_share": 0.2, "val_every": 2, "betas": [0.8, 0.9], "pack": True}
    *before, (_, _, run) = events(
        client, path_of(client.post("/v1/runs", json=body | {"no_profile": True}))
    )
    assert run["status"] == "succeeded", run["error"]
    streamed = [[data["step"], data["val_loss"]] for _, _, data in before if "val_loss" in data]
    assert [step for step, _ in streamed] == [2, 3] and streamed == run["result"]["val_losses"]
    record = json.loads((server.data_dir / "runs" / run["id"] / "run.json").read_text())
    assert record["settings"]["betas"] == [0.8, 0.9]
