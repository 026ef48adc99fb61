"""Profile, predict, run and analyze, as a user would. No time is asserted: the machine is noisy."""

import json

import pytest

from pipeloom.simulator import Scenario, load_plan, make_plan, simulate
from pipeloom.simulator.spec.device import load_device
from tests import nccl_outputs
from tests.executor.launch.commands import command

TINY = ("--model", "tiny", "--seq-len", 16, "--pp", 2)


def started(folder, *words):
    with command(folder, *words, "--json") as running:
        assert running.wait() == 0, running.err
    return json.loads(running.out)


def test_a_profile_prices_a_run_whose_folder_answers_what_if(tmp_path, pipeloom):
    device, out, measured = (tmp_path / name for name in ("cpu.yaml", "run", "measured.yaml"))
    printed = started(tmp_path, "profile", *TINY, "--device", "cpu", "--seconds", 0, "-o", device)
    assert load_device(str(device)) == load_device(printed)
    assert all(entry["us"] > 0 for entry in printed["ops"])
    assert printed["intra_node_latency_us"] != load_device("cpu").intra_node_latency_us

    words = (*TINY, "--device", device, "--schedule", "ZBH1")
    predicted = pipeloom("simulate", *words, "--json").json
    assert set(predicted["cost_sources"].values()) == {"shape_entry"}
    run = started(tmp_path, "run", *words, "--steps", 4, "--out", out, "--no-save")
    assert run["predicted_step_ms"] == predicted["step_ms"] and not run["notes"]

    analysis = pipeloom("analyze", out, "--json -o", measured).json
    assert analysis["measured_step_ms"] == pytest.approx(run["measured_step_ms"])
    assert analysis["scenario"]["schedule"] == "ZBH1" and 0 < analysis["bubble"] < 1
    assert len(pipeloom("compare", measured, "--json").json["results"]) > 3


@pytest.mark.parametrize("flags", [(), ("--no-profile",)])
def test_a_run_on_a_preset_takes_a_quick_profile_unless_told_not_to(flags, tmp_path):
    kept = ("--out", tmp_path / "run", "--no-save")
    run = started(tmp_path, "run", *TINY, "--device", "cpu", "--steps", 1, *flags, *kept)
    plan = load_plan(tmp_path / "run" / "plan.json")
    assert run["predicted_step_ms"] == simulate(plan).step_ms
    assert (
        plan.programs == make_plan(Scenario(model="tiny", seq_len=16, pp=2, device="cpu")).programs
    )
    assert (run["scenario"]["device"] == "cpu") == bool(flags)
    assert any("quick profile" in note for note in run["notes"]) != bool(flags)


def test_nccl_tests_give_both_tiers_and_leave_their_environment_behind(tmp_path, pipeloom):
    inside, between, device = (tmp_path / name for name in ("node.txt", "two.json", "d.json"))
    inside.write_text(nccl_outputs.as_text(gb_s=300), encoding="utf-16")
    between.write_text(nccl_outputs.as_json(hosts=2, gb_s=100))
    outcome = pipeloom("profile --nccl-tests", inside, "--nccl-tests", between, "-o", device)
    assert outcome.status == 0 and nccl_outputs.SECRET not in device.read_text() + outcome.out
    found = load_device(str(device))
    assert (found.intra_node_gb_s, found.inter_node_gbit_s) == pytest.approx((300, 100), rel=0.02)
    assert found.bf16_tflops == load_device("h100").bf16_tflops
    twice = pipeloom("profile --nccl-tests", inside, "--nccl-tests", inside)
    assert twice.status == 2 and "same links" in twice.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--pp 2", "nothing to time"),
        ("--model tiny --seconds -1", "--seconds"),
        ("--model tiny -o device.toml", "not TOML"),
        ("--model llama3-405b --device cpu --seq-len 131072", "this machine has"),
    ],
)
def test_a_profile_that_cannot_be_taken_is_refused(words, cause, pipeloom):
    outcome = pipeloom(f"profile {words}")
    assert outcome.status == 2 and cause in outcome.err


@pytest.mark.gpu
def test_one_gpu_profiles_a_model_too_large_for_it(tmp_path):
    keys = {"model": "llama3-70b", "tp": 8, "pp": 4, "seq_len": 2048}
    flags = [word for key, value in keys.items() for word in (f"--{key.replace('_', '-')}", value)]
    device = started(tmp_path, "profile", *flags, "--seconds", 2)
    result = simulate(Scenario(**keys, device=device)).to_dict()
    assert result["cost_sources"]["qkv_proj"] == "shape_entry" and 0 < result["mfu"] < 1
