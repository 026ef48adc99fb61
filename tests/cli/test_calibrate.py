import json

import pytest

from pipeloom.simulator import Scenario, make_plan
from pipeloom.simulator.results.run_folder import RunFolder, RunRecord
from tests.paths import ROOT, TESTS

RUNS = ROOT / "examples" / "measured-runs.jsonl"


def test_the_written_file_is_a_device(pipeloom, tmp_path):
    cluster = tmp_path / "cluster.json"
    document = pipeloom("calibrate", RUNS, "--json -o", cluster).json
    assert document["error_after"] < document["error_left_out"] < document["error_before"]
    row = json.loads(RUNS.read_text().splitlines()[0])
    (tmp_path / "job.json").write_text(json.dumps(row["scenario"] | {"device": "cluster.json"}))
    result = pipeloom("simulate", tmp_path / "job.json", "--json").json
    assert result["step_ms"] == pytest.approx(document["runs"][0]["predicted_step_ms"])
    shown = pipeloom("calibrate", RUNS).out
    assert "crashed" in shown and "could not determine" in shown and "Add -o FILE" in shown


def test_a_released_run_folder_calibrates(pipeloom):
    folder = TESTS / "samples" / "v1" / "run"
    measured_ms = json.loads((folder / "result.json").read_text())["measured_step_ms"]
    document = pipeloom("calibrate", folder, "--json").json
    assert document["runs"][0]["measured_step_ms"] == measured_ms
    assert document["runs"][0]["measured_peak_gib"] is None  # On a CPU it is the process's.
    assert document["error_after"] < document["error_before"]


def test_the_runs_are_never_overwritten(pipeloom, tmp_path):
    runs = tmp_path / "runs.json"
    runs.write_text(RUNS.read_text())
    refused = pipeloom("calibrate", runs, "-o", runs)
    assert refused.status == 2 and "would replace the runs" in refused.err
    assert runs.read_text() == RUNS.read_text()


def test_a_run_that_ran_out_of_memory_counts_as_a_crash(pipeloom, tmp_path):
    folder = RunFolder(tmp_path)
    plan = make_plan(Scenario(model="llama3-8b", pp=2, seq_len=4096))
    folder.begin(RunRecord(kind="training", steps=5, settings={}), plan)
    assert "ended before its second step" in pipeloom("calibrate", tmp_path).err
    folder.record_failure("rank 0 raised OutOfMemoryError: CUDA out of memory. Tried to allocate")
    [run] = pipeloom("calibrate", tmp_path, "--json").json["runs"]
    assert run["out_of_memory"] and run["measured_step_ms"] is None
