"""`pipeloom serve --launcher slurm`, against a real Slurm."""

import json
import os
import shutil
from contextlib import suppress

import httpx
import pytest

from pipeloom.api.schemas.stored import RunReply
from pipeloom.simulator.results.run_folder import RunFolder
from tests.api.replies import problem, typed
from tests.api.serving import eventually, serving
from tests.api.test_runs import (
    ENDLESS_STEPS,
    ONE_LAYER,
    events,
    path_of,
    rehearse,
    run_example,
    store_plan,
)

pytestmark = pytest.mark.slurm

_SLURM = ("--launcher", "slurm")
_HELD = (*_SLURM, "--sbatch-option=--hold")


def _once(client, path, condition):
    """Return the run once the condition holds."""

    def run():
        found = typed(client.get(path), RunReply)
        assert condition(found) or found["status"] in ("queued", "running"), found
        return condition(found) and found

    return eventually(run, 90)


def _says(text):
    return lambda run: text in (run["reason"] or "")


def test_the_example_goes_from_upload_to_model_as_a_job(slurm, tmp_path):
    with serving(tmp_path / "data", *_SLURM) as server:
        run = run_example(server, tmp_path)
        assert (run["launcher"], slurm.state(run["job_id"])) == ("slurm", "COMPLETED")
        assert server.client.delete(f"/v1/runs/{run['id']}").status_code == 204


def test_a_job_outlives_a_killed_server_and_a_lost_node_until_it_is_cancelled(slurm, tmp_path):
    with serving(tmp_path, *_SLURM) as server:
        client, data = server.client, "a'; touch stray; $(touch stray).txt"
        (tmp_path / data).write_text("a pipeline keeps every rank busy. " * 40)
        body = {"plan_id": store_plan(client, ONE_LAYER), "data": data}
        endless = {"steps": ENDLESS_STEPS, "checkpoint_every": 10}
        path = path_of(client.post("/v1/runs", json=body | endless))
        run = _once(client, path, lambda run: run["status"] == "running")
        server.process.kill()
    job_id, folder = run["job_id"], RunFolder(tmp_path / "runs" / run["id"])
    eventually(lambda: folder.checkpoints() or slurm.state(job_id) != "RUNNING")
    assert folder.checkpoints(), (folder.path / "log.txt").read_text()

    with serving(tmp_path, *_SLURM) as server:
        client = server.client
        following = events(client, path)
        assert next(following)[2]["status"] == "running"
        node = slurm.call("squeue", "-h", f"-j{job_id}", "-o%N")
        slurm.lose(node, job_id, "no power")
        waiting = _once(client, path, _says(f"requeued after losing node {node} (no power)"))
        assert (waiting["status"], waiting["job_id"]) == ("queued", job_id)
        lost_at = len(folder.metrics()[0])
        slurm.start_now(job_id)
        eventually(lambda: len(folder.metrics()[0]) > lost_at)

        evaluation = {"resume": run["id"], "eval": True, "steps": 2}
        resumed = path_of(client.post("/v1/runs", json=body | evaluation))
        assert client.get(resumed).json()["launcher"] is None  # It waits for the first.
        assert client.post(f"{path}/cancel").json()["status"] == "cancelled"
        assert slurm.state(job_id) == "CANCELLED"
        steps = [data["step"] for name, _, data in following if name == "step"]
        assert steps == list(range(1, len(folder.metrics()[0]) + 1))
        assert folder.latest_checkpoint() == folder.checkpoint_path(steps[-1])
        assert "for attempt 2" in client.get(f"{path}/log").text

        ended = _once(client, resumed, lambda run: run["status"] == "succeeded")
        result = json.loads((tmp_path / "runs" / ended["id"] / "result.json").read_text())
        assert ended["result"] == result and result["job_id"] == ended["job_id"] != job_id
    assert not (tmp_path / "stray").exists()


@pytest.mark.parametrize(
    "steps",
    ['{sbatch} "$@"; kill -9 $PPID', 'kill -9 $PPID; sleep 3; {sbatch} "$@"', "kill -9 $PPID"],
    ids=["after sbatch", "during sbatch", "before sbatch"],
)
def test_a_server_killed_as_it_submits_leaves_one_job(steps, slurm, tmp_path, monkeypatch):
    stand_in, before = tmp_path / "sbatch", slurm.job_ids()
    stand_in.write_text(f"#!/bin/sh\n{steps.format(sbatch=shutil.which('sbatch'))}\n")
    stand_in.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        with serving(tmp_path / "data", *_HELD) as server:
            plan_id = store_plan(server.client)
            with suppress(httpx.TransportError):
                rehearse(server.client, plan_id, 3, "once")
            assert server.process.wait(60) == -9

    with serving(tmp_path / "data", *_HELD) as server:
        path = path_of(rehearse(server.client, plan_id, 3, "once"))
        run = _once(server.client, path, _says("JobHeld"))
    assert slurm.job_ids() - before == {run["job_id"]}
    assert slurm.state(run["job_id"]) == "PENDING"  # Nor has an orderly stop ended it.


def test_a_silent_controller_a_refusal_and_an_outside_cancel_each_give_their_cause(slurm, tmp_path):
    with serving(tmp_path, *_HELD) as server:
        client, plan_id = server.client, store_plan(server.client)
        too_large = store_plan(client, ONE_LAYER | {"dp": 64, "gpus_per_node": 8})
        refused = path_of(client.post("/v1/runs", json={"plan_id": too_large}))
        assert "sbatch refused" in _once(client, refused, lambda run: run["error"])["error"]

        first = path_of(rehearse(client, plan_id, 3))
        job_id = _once(client, first, _says("JobHeld"))["job_id"]
        slurm.stop("slurmctld")
        second = path_of(rehearse(client, plan_id, 3))
        problem(client.post(f"{first}/cancel"), 503, "launcher-unavailable")
        for path in (first, second):
            assert _once(client, path, _says("controller does not answer"))["status"] == "queued"

        slurm.start("slurmctld")
        _once(client, first, lambda run: run["status"] == "cancelled")
        assert slurm.state(job_id) == "CANCELLED"
        slurm.call("scancel", _once(client, second, _says("JobHeld"))["job_id"])
        ended = _once(client, second, lambda run: run["status"] == "cancelled")
        assert "from outside" in ended["error"]
