"""Which runs a machine takes, and on which devices. The machines here are made up."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import typer

from pipeloom.api.machine import Machine, free_gib
from pipeloom.api.problems import ProblemError
from pipeloom.api.runs.admission import Need, admit, free_devices
from pipeloom.api.runs.local import LocalLauncher
from pipeloom.api.runs.request import RunRequest
from pipeloom.cli.flags import takes_run_options, takes_scenario
from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.planning.verify_memory import verify_gib
from pipeloom.simulator.spec.lora import LORA_KEYS
from pipeloom.simulator.spec.run_options import CommonOptions, RunOptions

LAPTOP = Machine(cores=2, memory_gib=8)
NODE = Machine(cores=32, memory_gib=512, gpus=("4", "5", "6", "7"), gpu_memory_gib=80)


def need(machine, request=None, **keys):
    plan = {"id": "p", **simulate(Scenario(**keys)).to_dict(jobs=False, remedy=False)}
    return admit(machine, plan, RunRequest(plan_id="p", **request or {}))


def options_of(flags):
    parsed, app = [], typer.Typer()
    app.command()(takes_scenario()(takes_run_options(lambda _, options: parsed.append(options))))
    app(flags, standalone_mode=False)
    return parsed[0]


def test_two_cores_take_small_runs_and_rehearsals_one_at_a_time():
    assert need(LAPTOP, model="tiny", pp=2, dp=2) == Need(4, on_gpus=False)
    rehearsal = need(LAPTOP, {"rehearse": True}, model="gpt3-175b", pp=8, tp=8)
    assert rehearsal == Need(8, on_gpus=False)
    assert free_devices(LAPTOP, rehearsal, taken=()) == ["cpu"]
    assert free_devices(LAPTOP, Need(1, on_gpus=False), taken={"cpu"}) is None


def test_no_gpu_serves_two_ranks():
    pair = need(NODE, model="tiny", pp=2)
    assert free_devices(NODE, pair, taken={"cpu", "5"}) == ["4", "6"]
    assert free_devices(NODE, pair, taken={"4", "5", "6"}) is None
    assert not need(NODE, model="tiny", pp=2, device="cpu").on_gpus


@pytest.mark.parametrize(
    ("machine", "keys", "lack", "launch"),
    [
        (LAPTOP, {"model": "tiny", "pp": 8, "dp": 4}, "32 ranks", "--nnodes 4"),
        (LAPTOP, {"model": "llama3-8b", "pp": 4}, "GiB", "--standalone --nproc-per-node 4"),
        (NODE, {"model": "tiny", "pp": 5}, "4 GPUs", "--nproc-per-node 5"),
        (NODE, {"model": "llama3-70b", "pp": 4}, "a GPU here has 80", "--nproc-per-node 4"),
    ],
)
def test_a_refusal_gives_the_commands_to_use_instead(machine, keys, lack, launch):
    with pytest.raises(ProblemError, match=lack) as refused:
        need(machine, {"steps": 7, "data": "my text; rm.txt"}, **keys)
    commands = refused.value.members["commands"]
    assert launch in commands["torchrun"]
    assert commands["torchrun"].endswith("run plan.json --steps=7 '--data=my text; rm.txt'")
    assert "--to slurm" in commands["slurm"]


def test_both_suggested_commands_carry_the_requests_options():
    keys = {"data": ["a.jsonl", "b c.jsonl"], "pack": True, "betas": [0.9, 0.95], "export": True}
    keys |= {"checkpoint_every": 5, "resume": "abc"}
    with pytest.raises(ProblemError) as refused:
        need(LAPTOP, keys | {"name": "mine", "lora_rank": 4}, model="tiny", dp=64)
    paths = {"out": "out", "export": "model", "resume": "runs/abc"}
    torchrun, slurm = refused.value.members["commands"].values()
    for flags in (torchrun.partition("run plan.json")[2], slurm.rpartition("job.sbatch")[2]):
        assert options_of(shlex.split(flags)) == RunOptions(**keys | paths)


def test_memory_is_held_to_what_is_free_with_torchs_own_and_verifys_copy():
    result = simulate(Scenario(model="gpt3-1.3b", device="cpu", pp=2, seq_len=128))
    plan, setup = {"id": "p", **result.to_dict(jobs=False, remedy=False)}, result.setup
    peaks_gib = sum(result.peak_memory_gib)
    copy_gib = verify_gib(result.plan.scenario, setup.model, setup.device)
    weights_and_gradients_gib = 8 * plan["parameters"] / 2**30
    assert weights_and_gradients_gib < copy_gib < 1.2 * weights_and_gradients_gib

    machine, request = Machine(cores=2, memory_gib=512), RunRequest(plan_id="p")
    assert admit(machine, plan, request, free_gib=peaks_gib + 1).ranks == 2
    with pytest.raises(ProblemError, match=r"has [0-9.]+ free"):
        admit(machine, plan, request, free_gib=peaks_gib + 0.1)
    with pytest.raises(ProblemError, match="for verify's copy"):
        admit(machine, plan, request, copy_gib, free_gib=peaks_gib + 1)


def test_a_run_may_wait_for_the_memory_of_the_one_before():
    plan = {"id": "p", **simulate(Scenario(model="tiny")).to_dict(jobs=False)}
    launcher = LocalLauncher(None, None, replace(LAPTOP, measure_free_gib=lambda: 0.1))
    with pytest.raises(ProblemError, match="free"):
        launcher.admit(plan, RunRequest(plan_id="p"), 0)
    launcher.taken.add("cpu")
    assert launcher.admit(plan, RunRequest(plan_id="p"), 0).ranks == 1


def test_free_memory_stays_within_a_containers_limit(tmp_path):
    (tmp_path / "memory.stat").write_text(f"anon {2**20}\nfile {2**30}\n")
    (tmp_path / "memory.max").write_text(f"{2**21}\n")
    assert free_gib(tmp_path) == 2**-10
    (tmp_path / "memory.max").write_text("max\n")
    assert free_gib(tmp_path) > 2**-10


def test_a_run_that_cannot_use_its_settings_is_refused():
    with pytest.raises(InputError, match="no model"):
        need(LAPTOP, pp=2)
    with pytest.raises(InputError, match="lr has no effect"):
        RunRequest.parse({"plan_id": "p", "rehearse": True, "lr": 0.1})


def test_a_request_takes_every_flag_of_run_but_those_that_name_code_or_a_folder():
    flags = set(RunOptions.model_fields)
    left_out = {"stages", "out", "overwrite", "auto_resume"}
    assert flags - set(RunRequest.model_fields) == left_out
    assert set(RunRequest.model_fields) - flags == {"plan_id", "name", *LORA_KEYS}


def test_no_common_option_is_a_path_or_free_text():
    for key, schema in CommonOptions.model_json_schema()["properties"].items():
        for member in schema.get("anyOf", [schema]):
            assert member["type"] != "string" or "enum" in member, key


@pytest.mark.parametrize(
    "keys",
    [
        {"steps": 7, "seed": 2**63 - 1, "verify": True, "no_profile": True, "timeout": 1.5},
        {"lr": 1e-7, "lr_schedule": "cosine", "warmup_steps": 0, "decay_steps": 9, "seed": 0},
        {"clip_norm": 0, "weight_decay": 0.1, "checkpoint_every": 2, "keep_checkpoints": 1},
        {"betas": (0.9, 0.95)},
        {"eval": True},
        {"rehearse": True},
        {"no_save": True},
    ],
)
def test_the_command_line_of_a_request_gives_the_same_options(keys):
    flags = RunRequest(plan_id="p", **keys).flags(out="a folder")
    assert options_of(flags) == RunOptions(out=Path("a folder"), **keys)


def test_what_the_executor_does_not_run_can_only_be_rehearsed():
    keys = {"model": "tiny", "pp": 2, "fp8": True, "device": "h100"}
    with pytest.raises(InputError, match="does not run fp8"):
        need(LAPTOP, **keys)
    assert need(LAPTOP, {"rehearse": True}, **keys) == Need(2, on_gpus=False)
