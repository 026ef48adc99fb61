"""Saved plans and named files as a route's input, and `size`, `diff` and `calibrate`."""

import json
import shutil

import pytest

from pipeloom.api.limits import MAX_BODY_BYTES
from pipeloom.api.schemas.catalogue import ImportedScenario
from pipeloom.api.schemas.decisions import CalibrationReply, DiffReply, SizeReply
from pipeloom.api.schemas.results import ComparisonReply, ResultReply
from pipeloom.api.schemas.stored import StoredPlan
from pipeloom.simulator import Scenario, calibrate, diff, load_plan, make_plan, simulate, size
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.scenario_file import read_scenario
from pipeloom.simulator.formats.targets import export
from pipeloom.simulator.plan.plan_file import plan_to_dict
from tests.api.replies import problem, typed
from tests.api.serving import serving
from tests.api.test_files import upload
from tests.api.test_runs import store_plan
from tests.paths import TESTS

SAMPLES = TESTS / "samples"
LAYOUT = {"model": "llama3-8b", "pp": 4, "tp": 2, "micro_batches": 8}
SCRIPT = """torchrun pretrain_gpt.py --num-layers 8 --hidden-size 512 --num-attention-heads 8 \\
  --seq-length 256 --max-position-embeddings 256 --vocab-size 1024 --bf16 --micro-batch-size 1 \\
  --global-batch-size 8 --pipeline-model-parallel-size 2 --optimizer-cpu-offload
"""


def as_json(document):
    return json.loads(json.dumps(document))


@pytest.fixture(scope="module")
def outside(server):
    """A valid device file that no request may read."""
    path = server.data_dir.parent / "outside-device.json"
    path.write_text('{"base": "h100", "memory_gib": 33}')
    return str(path)


@pytest.mark.parametrize("file", ["v1/plan-costs.json", "v1/plan-overlap.json", "v2/run/plan.json"])
def test_a_saved_plan_is_stored_with_its_own_programs(client, file):
    saved, name = load_plan(SAMPLES / file), file.replace("/", "-")
    content = (SAMPLES / file).read_bytes()
    upload(client, name, content)
    for body in (content, content + b" " * MAX_BODY_BYTES, json.dumps({"file": name})):
        plan = typed(client.post("/v1/plans", content=body), StoredPlan, 201)
        assert plan["step_ms"] == simulate(saved).step_ms
        assert client.get(f"/v1/plans/{plan['id']}").json()["plan"] == as_json(plan_to_dict(saved))


def test_a_bad_plan_and_a_large_scenario_are_refused(client):
    plan = plan_to_dict(make_plan(Scenario(pp=2)))
    for broken in ({"programs": plan["programs"][::-1]}, {"format_version": 99}, {"scenario": 1}):
        problem(client.post("/v1/plans", json=plan | broken), 422, "invalid-input")
    large = b'{"model": "programs"}' + b" " * MAX_BODY_BYTES
    problem(client.post("/v1/plans", content=large), 413, "body-too-large")


def test_a_plan_from_another_machine_keeps_its_device_but_reads_no_file(client, outside):
    plan = plan_to_dict(make_plan(Scenario(**LAYOUT, device=outside)))
    stored = client.post("/v1/plans", json=plan).json()["scenario"]
    assert (stored["device"], stored["memory_gib"]) == ("outside-device.json", 33)

    reading = plan | {"model": None, "scenario": plan["scenario"] | {"model": outside}}
    upload(client, "reading-plan.json", json.dumps(reading))
    upload(client, "reading.yaml", f"model: tiny\ndevice: {outside}")
    for body in (reading, {"file": "reading-plan.json"}, {"file": "reading.yaml"}):
        refused = problem(client.post("/v1/plans", json=body), 422, "invalid-input")
        assert "outside the service's data folder" in refused["detail"]
    assert "outside" in client.post("/v1/plans", json={"file": outside}).json()["detail"]


def test_another_frameworks_config_is_priced_with_its_notes(client):
    upload(client, "offloads.sh", SCRIPT)
    refused = problem(client.post("/v1/plans", json={"file": "offloads.sh"}), 422, "invalid-input")
    assert '"approximate": true' in refused["detail"]

    body = {"file": "offloads.sh", "approximate": True, "device": "a100-40gb"}
    scenario, notes = read_scenario(SCRIPT, "x", ImportOptions(True, {"device": "a100-40gb"}))
    assert any("offload" in note for note in notes)
    imported = typed(client.post("/v1/scenarios/from-file", json=body), ImportedScenario)
    assert imported == as_json({"scenario": scenario.to_dict(), "notes": notes})
    result = typed(client.post("/v1/simulate", json=body), ResultReply)
    assert result["step_ms"] == simulate(scenario).step_ms
    plan = client.get(f"/v1/plans/{store_plan(client, body)}").json()
    compared = typed(client.post("/v1/compare?schedules=1F1B", json=body), ComparisonReply)
    for reply in (result, plan, compared):
        assert reply["notes"][: len(notes)] == notes
    for route in ("/v1/timeline", "/v1/export?to=torch-csv"):
        assert notes[0] in json.loads(client.post(route, json=body).headers["pipeloom-notes"])
    problem(client.post("/v1/simulate", json={"approximate": True}), 422, "invalid-input")


def test_a_script_sources_only_the_data_folders_files(server):
    client, script = server.client, SCRIPT.replace("--num-layers 8", "--num-layers $LAYERS")
    outside = server.data_dir.parent / "far.sh"
    outside.write_text("LAYERS=6\n")
    upload(client, "near.sh", "LAYERS=4\n")

    def imported(sourced):
        upload(client, "sources.sh", f"source {sourced}\n{script}", overwrite=True)
        body = {"file": "sources.sh", "approximate": True, "vocab_size": 2048}
        return client.post("/v1/scenarios/from-file", json=body)

    model = imported("./near.sh").json()["scenario"]["model"]
    assert (model["layers"], model["vocab"]) == (4, 2048)
    for sourced in (outside, "../far.sh"):
        assert "LAYERS" in problem(imported(sourced), 422, "invalid-input")["detail"]


def test_an_export_takes_its_targets_options(client):
    options = {"job_name": "mine", "image": "team/pipeloom:v1", "run_options": {"steps": 9}}
    query = options | {"run_options": json.dumps(options["run_options"])}
    expected = export(make_plan(Scenario(**LAYOUT)), "kubernetes", **options).text
    stored = f"/v1/plans/{store_plan(client, LAYOUT)}/export"
    assert client.get(stored, params=query | {"to": "kubernetes"}).text == expected
    made = client.post("/v1/export", params=query | {"to": "kubernetes"}, json=LAYOUT)
    assert made.text == expected
    for target in ("plan", "slurm"):
        problem(client.get(stored, params=query | {"to": target}), 422, "invalid-input")


def test_size_and_diff_answer_as_the_functions_do(client):
    keys = {"model": "gpt3-1.3b", "global_batch_size": 8, "tp": 1, "pp": 1, "tokens": "1B"}
    sized = typed(client.post("/v1/size?gpus=2,4&days=1", json=keys), SizeReply)
    assert sized == as_json(size(Scenario(**keys), [2, 4], days=1).to_dict())
    for query in ("gpus=two", "gpus=", "days=0", "days=nan"):
        problem(client.post(f"/v1/size?{query}", json=keys), 422, "invalid-input")

    other = LAYOUT | {"recompute": "full"}
    explained = typed(client.post("/v1/diff", json={"a": LAYOUT, "b": other}), DiffReply)
    assert explained == as_json(diff(Scenario(**LAYOUT), Scenario(**other)).to_dict())
    stored = {"plan_id": store_plan(client, LAYOUT)}
    named = client.post("/v1/diff", json={"a": stored, "b": stored | {"recompute": "full"}})
    assert named.json()["parts_ms"] == explained["parts_ms"]
    refused = client.post("/v1/diff", json={"a": LAYOUT, "b": {"device": "../x"}})
    assert problem(refused, 422, "invalid-input")["detail"].startswith("B: device")


def test_calibrate_takes_rows_and_files_and_checks_their_scenarios(client, outside):
    rows = [
        {"name": str(pp), "scenario": {"model": "gpt3-1.3b", "pp": pp}, "measured_step_ms": ms}
        for pp, ms in ((1, 400), (2, 500))
    ]
    upload(client, "measured.jsonl", json.dumps(rows[1]))
    reply = client.post("/v1/calibrate", json={"runs": [rows[0], "measured.jsonl"]})
    assert typed(reply, CalibrationReply) == as_json(calibrate(rows).to_dict())

    reading = rows[0] | {"scenario": {"model": "tiny", "device": outside}}
    upload(client, "reading.jsonl", json.dumps(reading))
    bodies = [{"runs": [each]} for each in (reading, "reading.jsonl", outside)]
    for body in (*bodies, {"runs": rows, "device": outside}):
        refused = problem(client.post("/v1/calibrate", json=body), 422, "invalid-input")
        assert "outside the service's data folder" in refused["detail"]
    for runs in ([], ["."], ["0123456789abcdef"], [7]):
        problem(client.post("/v1/calibrate", json={"runs": runs}), 422, "invalid-input")


def test_calibrate_takes_a_runs_id(tmp_path):
    shutil.copy(SAMPLES / "v1" / "pipeloom.db", tmp_path)
    with serving(tmp_path) as server:
        [run] = server.client.get("/v1/runs").json()["items"]
        folder = shutil.copytree(SAMPLES / "v1" / "run", tmp_path / "runs" / run["id"])
        found = server.client.post("/v1/calibrate", json={"runs": [run["id"]]}).json()
    assert found["device"] == as_json(calibrate(folder).device)
