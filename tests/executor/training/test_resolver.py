"""What a run settles, and refuses, before any rank starts."""

import json
from types import SimpleNamespace

import pytest
import torch

from pipeloom.executor.launch.local_device import local_device, plan_for_this_machine
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator import InputError, Scenario, make_plan, simulate
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import GPT, STAGES, scenario


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"steps": 0}, "--steps: should be greater than or equal to 1"),
        ({"lr": -1}, "--lr: "),
        ({"lr": float("nan")}, "--lr: "),
        ({"clip_norm": -1}, "--clip-norm: "),
        ({"timeout": 0}, "--timeout: "),
        ({"seed": -1}, "--seed: "),
        ({"lr_schedule": "cosin"}, "--lr-schedule: .*cosine"),
        ({"rehearse": True, "verify": True}, "--verify does not go with --rehearse"),
        ({"rehearse": True, "seed": 0}, "--seed does not go with --rehearse"),
        ({"eval": True, "lr": 0}, "--lr does not go with --eval"),
        ({"checkpoint_every": 2}, "--checkpoint-every needs --out"),
        ({"overwrite": True}, "--overwrite needs --out"),
        ({"out": "x", "no_save": True, "checkpoint_every": 2}, "does not go with --no-save"),
        ({"decay_steps": 5}, "--decay-steps needs --lr-schedule"),
        ({"lr_schedule": "linear", "warmup_steps": 10}, "leaves no step for the decay"),
        ({"resume": "nowhere"}, "not a run's folder"),
        ({"out": f"{__file__}/run"}, "is not a folder"),
        ({"stages": "nothing"}, "should read module:function"),
        ({"stages": "no_such_module:f"}, "cannot be imported: ModuleNotFoundError"),
        ({"stages": "no_such_file.py:f"}, "no such file"),
        ({"stages": f"{STAGES}:sond"}, "Did you mean 'sound'"),
        ({"stages": f"{STAGES}:_in_step"}, "should take two arguments"),
        ({"stages": f"{STAGES}:misspells_a_key"}, "Did you mean 'dataset'"),
        ({"stages": f"{STAGES}:returns_a_module"}, "should return a dict"),
        ({"stages": f"{STAGES}:sound", "data": "x"}, "bring their own dataset"),
        ({"stages": f"{STAGES}:sound", "export": "x"}, "--export does not go with --stages"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, message):
    with pytest.raises(InputError, match=message):
        resolve_run(scenario(), RunOptions.from_flags(flags))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Scenario(pp=2), "no model to run.*--rehearse"),
        (Scenario(model="gpt3-175b", pp=8, dp=8), "needs about .* GiB of memory"),
        (
            Scenario(model=GPT, mode="inference", prompt_len=4, new_tokens=4),
            "or `generate`",
        ),
    ],
)
def test_a_scenario_that_cannot_run_here_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        resolve_run(source, RunOptions())


@pytest.mark.parametrize(("flag", "file"), [("out", "metrics.jsonl"), ("export", "config.json")])
def test_a_folder_is_replaced_only_when_asked(flag, file, tmp_path):
    (tmp_path / "notes.txt").touch()
    resolve_run(scenario(), RunOptions(**{flag: tmp_path}))
    (tmp_path / file).touch()
    with pytest.raises(InputError, match="--overwrite"):
        resolve_run(scenario(), RunOptions(**{flag: tmp_path}))
    resolve_run(scenario(), RunOptions(overwrite=True, **{flag: tmp_path}))


def test_a_scenario_without_a_device_resolves_for_this_machine():
    setup = plan_for_this_machine(Scenario(model=GPT)).setup
    assert (setup.device.name, setup.dtype) == ("cpu", "fp32")


def test_a_saved_plan_is_priced_here_with_its_programs_unchanged():
    saved = make_plan(Scenario(model="tiny", pp=2, tp=2, tp_overlap="paddle", device="h100"))
    plan = plan_for_this_machine(saved)
    assert (plan.programs, plan.stages, plan.pairs) == (saved.programs, saved.stages, saved.pairs)
    assert (plan.setup.device.name, plan.setup.dtype) == ("cpu", "bf16")
    assert simulate(plan).step_ms != simulate(saved).step_ms


@pytest.mark.parametrize(("base", "used"), [("cpu", "mine"), ("h100", "cpu")])
def test_a_device_file_describes_this_machine_if_it_is_of_its_kind(base, used, tmp_path):
    file = tmp_path / "device.json"
    file.write_text(json.dumps({"base": base, "name": "mine"}))
    assert plan_for_this_machine(Scenario(model=GPT, device=file)).setup.device.name == used


@pytest.mark.parametrize(
    ("name", "gib", "preset"),
    [
        ("NVIDIA A100-SXM4-40GB", 39.4, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 79.2, "a100-80gb"),
        ("NVIDIA H200", 139.8, "h200"),
        ("Tesla V100-SXM2-16GB", 15.8, "v100"),
        ("NVIDIA L4", 22.0, "a100-80gb"),
    ],
)
def test_a_gpu_is_known_by_its_name_and_memory(name, gib, preset, monkeypatch):
    gpu = SimpleNamespace(name=name, total_memory=gib * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    assert (local_device(), local_device(cpu_only=True)) == (preset, "cpu")
