"""Which device describes this machine, and what a plan comes to on it."""

import os
from dataclasses import replace

import torch

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.base.wording import memory
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.planner import plan_as_run
from pipeloom.simulator.spec.device import Device, device_names, is_device_preset, load_device
from pipeloom.simulator.spec.framework import OWN_FRAMEWORK
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import DEVICE_KEYS, Setup

_CPU = "cpu"
_UNKNOWN_GPU = "a100-80gb"


def local_device(cpu_only: bool = False) -> str:
    """Return the preset or device file that describes the devices on which ranks would run."""
    if cpu_only or not torch.cuda.is_available():
        return _CPU
    gpu = torch.cuda.get_device_properties(0)
    fitting = [name for name in device_names() if name.partition("-")[0] in gpu.name.lower()]
    gib = gpu.total_memory / GIB
    return min(fitting or [_UNKNOWN_GPU], key=lambda name: abs(load_device(name).memory_gib - gib))


def plan_for_this_machine(source: Scenario | Plan) -> Plan:
    """Return the plan to run, priced for this machine, and by default for this executor.

    A finished plan keeps its programs and its framework.
    """
    if isinstance(source, Scenario):
        source = _for_this_executor(source)
        if "device" not in source.model_fields_set:
            return plan_as_run(source.replace(device=local_device()))
    source = plan_as_run(source)
    setup = source.setup
    name = local_device(is_cpu(setup.device))
    device = load_device(name)
    if setup.costs is not None or device == setup.device or _has_own_description(setup, device):
        return source
    sizes = {key: getattr(device, key) for key in DEVICE_KEYS}
    return replace(
        source, setup=replace(setup, device=device, device_name=name, **sizes), bound=None
    )


def plan_for_other_machines(source: Scenario | Plan) -> Plan:
    """Return the plan to submit. Its ranks will price it for the devices that they find."""
    return plan_as_run(_for_this_executor(source) if isinstance(source, Scenario) else source)


def _for_this_executor(source: Scenario) -> Scenario:
    is_modelled = source.model is not None and source.costs is None
    if is_modelled and source.mode == "training" and "framework" not in source.model_fields_set:
        return source.replace(framework=OWN_FRAMEWORK)
    return source


def is_cpu(device: Device) -> bool:
    """Every GPU trains in 16 bits by default. A plan for CPUs runs on them, even beside GPUs."""
    return device.default_dtype == "fp32"


def check_memory(
    setup: Setup,
    needed_gib: float,
    advice: str = "Lower seq_len or the model's size, check the plan with --rehearse",
) -> None:
    """Refuse a run whose ranks, all on this machine, would exhaust it."""
    if is_cpu(setup.device) or not torch.cuda.is_available():
        has_gib, kind = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB, "memory"
    else:
        gpus = range(min(torch.cuda.device_count(), setup.gpus))
        has_gib = sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus) / GIB
        kind = "GPU memory"
    if needed_gib > has_gib:
        raise InputError(
            f"this plan needs about {memory(needed_gib)} of {kind}, and this machine has "
            f"{memory(has_gib)}. {advice}, or start it on a cluster with torchrun."
        )


def _has_own_description(setup: Setup, local: Device) -> bool:
    """A device file, such as `profile` writes, is taken to describe hardware of its kind."""
    is_preset = setup.device_name is not None and is_device_preset(setup.device_name)
    return not is_preset and is_cpu(setup.device) == is_cpu(local)
