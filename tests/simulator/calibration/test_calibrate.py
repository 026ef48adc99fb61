"""Runs are priced on a changed device, and calibration has to find the change from them."""

import json
import random
from itertools import product
from statistics import fmean

import pytest

from pipeloom.simulator import InputError, Scenario, calibrate, make_plan, simulate
from pipeloom.simulator.spec.device import load_device

SLOW = {"base": "h100", "matmul_efficiency": 0.55, "attention_efficiency": 0.25}
HUNGRY = {"base": "h100", "gradient_factor": 0.5, "logit_copies": 3, "reserve_share": 0.15}
LAYOUTS = [
    {"model": "llama3-8b", "device": "h100", "tp": tp, "pp": pp, "dp": 8 // (tp * pp), "zero": 1}
    | {"seq_len": seq_len, "micro_batch_size": size, "micro_batches": 5, "layer_split": "even"}
    for tp, pp, seq_len, size in product((1, 2, 4), (1, 2), (1024, 3072, 8192), (1, 2, 3))
]
random.Random(0).shuffle(LAYOUTS)


def priced(layout, device):
    return simulate(make_plan(Scenario(**layout | {"device": device})))


def timed(layouts, device, factors=None):
    return [
        {"scenario": layout, "measured_step_ms": priced(layout, device).step_ms * factor}
        for layout, factor in zip(layouts, factors or [1] * len(layouts))
    ]


def error_on(layouts, device, truth):
    return fmean(abs(priced(x, device).step_ms / priced(x, truth).step_ms - 1) for x in layouts)


@pytest.fixture(scope="module")
def small():
    return [layout for layout in LAYOUTS if priced(layout, "h100").fit == "safe"]


def test_other_runs_are_predicted_from_ten(small):
    calibration = calibrate(timed(small[:10], SLOW))
    assert calibration.error_before > 0.15 and calibration.error_after < 0.01
    assert calibration.error_after < calibration.error_left_out < 0.02
    assert error_on(small[10:20], calibration.device, SLOW) < 0.02
    assert calibration.device["attention_efficiency"] == pytest.approx(0.25, rel=0.1)
    # All ran in one node, with flash attention and without FP8.
    for name, key in (
        ("links between nodes", "inter_node_efficiency"),
        ("FP8 matmuls", "fp8_tflops"),
    ):
        assert name in calibration.undetermined
        assert calibration.device[key] == getattr(load_device("h100"), key)
    assert "flash attention" not in calibration.undetermined


def test_the_file_gives_the_reported_figures(small, tmp_path):
    calibration = calibrate(timed(small[:3], SLOW))
    calibration.save(tmp_path / "cluster.yaml")
    for layout, row in zip(small, calibration.to_dict()["runs"]):
        result = priced(layout, str(tmp_path / "cluster.yaml"))
        assert result.step_ms == pytest.approx(row["predicted_step_ms"], rel=1e-12)
        assert max(result.peak_memory_gib) == row["predicted_peak_gib"]
    assert error_on(small[3:9], calibration.device, SLOW) < error_on(small[3:9], "h100", SLOW) / 2


@pytest.mark.parametrize("factors", [(1, 1, 1), (1.04, 0.96, 1.01), (1, 1.01, 3), (0.001, 1, 0.99)])
def test_noise_and_a_stray_run_leave_a_right_preset_alone(small, factors):
    calibration = calibrate(timed(small[:3], "h100", factors))
    assert error_on(small[3:9], calibration.device, "h100") < 0.01
    assert calibration.error_after <= calibration.error_before
    strays = any(abs(factor - 1) > 0.5 for factor in factors)
    assert any("No constants explain" in line for line in calibration.summary) == strays


def test_a_far_slower_machine_is_learnt(small):
    calibration = calibrate(timed(small[:3], "h100", (6, 6, 6)))
    assert calibration.error_after < 0.05


def test_times_that_no_gpu_reaches_are_questioned(small):
    calibration = calibrate(timed(small[:3], "h100", (0.1, 0.1, 0.1)))
    assert calibration.device["matmul_efficiency"] <= 1
    assert any("at the hardware's peak" in line for line in calibration.summary)


def test_a_repeat_does_not_vouch_for_its_twin(small):
    calibration = calibrate(timed([small[0]] * 3, SLOW))
    assert calibration.error_after < calibration.error_left_out == calibration.error_before


def test_crashes_teach_which_plans_are_safe():
    def outcome(layout):
        result = priced(layout, HUNGRY)
        measured = {"measured_step_ms": result.step_ms} if result.fits else {"out_of_memory": True}
        return {"scenario": layout} | measured

    rows = list(map(outcome, LAYOUTS))
    document = calibrate(rows[:36]).to_dict()
    assert document["wrong_verdicts_after"] < document["wrong_verdicts_before"]
    crashed = [row["scenario"] for row in rows if "out_of_memory" in row]
    assert "safe" in {priced(layout, "h100").fit for layout in crashed}
    assert "safe" not in {priced(layout, document["device"]).fit for layout in crashed}


def test_peaks_alone_fit_memory_and_leave_the_times(small):
    truth = HUNGRY | {"reserve_share": 0.06}

    def peak(layout, device):
        return max(priced(layout, device).peak_memory_gib)

    roomy = [layout for layout in small if priced(layout, truth).fits]
    rows = [{"scenario": x, "measured_peak_gib": peak(x, truth)} for x in roomy[:10]]
    calibration = calibrate(rows)
    assert calibration.error_after is None
    assert calibration.device["gradient_factor"] == pytest.approx(0.5, abs=0.1)
    for layout in roomy[10:16]:
        assert peak(layout, calibration.device) == pytest.approx(peak(layout, truth), rel=0.03)
        assert priced(layout, calibration.device).step_ms == priced(layout, "h100").step_ms


def test_what_all_runs_say_of_the_cluster_goes_into_the_file(small):
    layouts = [layout | {"inter_node_gbit_s": 100, "gpus_per_node": 4} for layout in small[:2]]
    device = calibrate(timed(layouts, "h100")).device
    assert (device["inter_node_gbit_s"], device["gpus_per_node"]) == (100, 4)


def test_runs_on_two_kinds_of_gpu_are_refused(small):
    rows = [{"scenario": small[0] | {"device": d}, "measured_step_ms": 9} for d in ("h100", "b200")]
    with pytest.raises(InputError, match="run 1 ran on h100, but run 2 on b200"):
        calibrate(rows)
    assert calibrate(rows, device="h200").device["name"] == "h200 (calibrated)"


GOOD = json.dumps({"scenario": {"model": "tiny"}, "measured_step_ms": 5, "owner": "lab"})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"scenario": {"model": "tiny"}}', "nothing was measured"),
        ('{"scenario": {"model": "tiny"}, "measured_step_s": 2}', "'measured_step_ms'"),
        ('{"scenario": {"model": "tiny"}, "measured_step_ms": -2}', "measured_step_ms"),
        ('{"scenario": {"model": "tiny", "tp": 3}, "measured_step_ms": 2}', "tp 3"),
        ('{"scenario": {"pp": 2}, "measured_step_ms": 2}', "needs a model"),
        ('{"model": "tiny", "measured_step_ms": 2}', "a run is an object"),
        ('{"scenario": {"model": "tiny"}, "measured_st', "not valid JSON"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, line, cause):
    (tmp_path / "runs.jsonl").write_text(f"{GOOD}\n\n{line}\n")
    with pytest.raises(InputError) as raised:
        calibrate(tmp_path / "runs.jsonl")
    assert "runs.jsonl, line 3" in str(raised.value) and cause in str(raised.value)
    assert "line 1" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("runs.jsonl", f"{GOOD}\r\n{GOOD}\r\n\r\n".encode("utf-16")),
        ("runs.json", f"{GOOD}\n{GOOD}".encode("utf-8-sig")),
        ("runs.json", f"[\n{GOOD},\n{GOOD}\n]".encode()),
        ("runs.json", f'{{"runs": [{GOOD}, {GOOD}]}}'.encode()),
        ("runs.yaml", f"- {GOOD}\n- {GOOD}\n".encode()),
    ],
)
def test_files_as_people_save_them_are_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    calibration = calibrate([tmp_path / name])
    assert [run.measured.measured_step_ms for run in calibration.runs] == [5, 5]
    assert "These keys of the runs were not used: owner." in calibration.notes


def test_one_odd_run_of_three_does_not_decide_a_constant():
    def layout(seq_len):
        return {"model": "llama3-1b", "device": "h100", "seq_len": seq_len, "recompute": "full"}

    # Only the long run is slow, which slower attention would explain.
    calibration = calibrate(timed([*map(layout, (2048, 3072, 16384))], "h100", (1.1, 1.15, 1.5)))
    long = calibration.to_dict()["runs"][-1]
    assert 0.8 < long["predicted_step_ms"] / long["measured_step_ms"] < 0.93


def test_a_json_list_is_read_under_any_name_and_other_text_is_quoted(small, tmp_path):
    runs, file = timed(small[:2], SLOW), tmp_path / "runs.jsonl"
    file.write_text(json.dumps(runs, indent=2))
    assert calibrate(file).device == calibrate(runs).device
    file.write_text(f"// exported\n{json.dumps(runs[0])}")
    with pytest.raises(InputError, match="It starts with '// exported'"):
        calibrate(file)
