"""Which runs a machine takes, and on which devices. The machines here are made up."""

import inspect

import pytest

from pipeloom.api.machine import Machine
from pipeloom.api.problems import ProblemError
from pipeloom.api.runs.admission import Need, admit, free_devices
from pipeloom.api.runs.request import RunRequest
from pipeloom.cli import run
from pipeloom.simulator import InputError, Scenario, simulate

LAPTOP = Machine(cores=2, memory_gib=8)
NODE = Machine(cores=32, memory_gib=512, gpus=("4", "5", "6", "7"), gpu_memory_gib=80)


def need(machine, request=None, **keys):
    plan = {"id": "p", **simulate(Scenario(**keys)).to_dict(jobs=False, remedy=False)}
    return admit(machine, plan, RunRequest(plan_id="p", **request or {}))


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


def test_a_run_that_cannot_use_its_settings_is_refused():
    with pytest.raises(InputError, match="no model"):
        need(LAPTOP, pp=2)
    with pytest.raises(InputError, match="lr has no effect"):
        RunRequest.parse({"plan_id": "p", "rehearse": True, "lr": 0.1})


def test_a_request_takes_every_flag_of_run_but_those_that_name_code_or_a_folder():
    flags = set(inspect.signature(inspect.unwrap(run.command)).parameters) - {"source", "as_json"}
    assert flags - set(RunRequest.model_fields) == {"stages", "out", "export", "overwrite"}
    assert set(RunRequest.model_fields) - flags == {"plan_id"}
