"""Starts a profile's ranks, and returns the device that they measured."""

import os
from typing import NamedTuple

import torch

from pipeloom.executor.launch import launch, torchrun_rank
from pipeloom.executor.launch.local_device import check_memory, is_cpu
from pipeloom.executor.profiling.measurements import measure
from pipeloom.executor.profiling.miniature import miniature_of
from pipeloom.executor.profiling.tables import OpTime, measured_device, op_times
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.planning.planner import draft_of
from pipeloom.simulator.spec.device import Device
from pipeloom.simulator.spec.setup import Setup

_MOST_CPU_RANKS = 8  # Unless there are more cores.


class Profile(NamedTuple):
    device: Device
    ops: list[OpTime]
    ranks: int


def profile(
    setup: Setup, seconds: float, ranks: int | None = None, label: str = "(profiled)"
) -> Profile:
    """Measure this machine's devices of the kind that `setup` names."""
    if torchrun_rank() is not None:
        raise InputError("profile starts its own ranks on one machine. Run it without torchrun.")
    on_cpu = is_cpu(setup.device)
    at_hand = max(os.cpu_count() or 1, _MOST_CPU_RANKS) if on_cpu else torch.cuda.device_count()
    miniature = miniature_of(setup, ranks or min(setup.gpus, at_hand))
    ranks = miniature.setup.dp
    check_memory(miniature.setup, ranks * max(peak_memory_gib(draft_of(miniature))))
    arguments = (setup, miniature, seconds)
    measured = launch(measure, arguments, mesh=miniature.setup.mesh, cpu_only=on_cpu)
    assert measured is not None
    times = op_times(setup, miniature, measured)
    name = "cpu" if on_cpu else torch.cuda.get_device_name(0)
    return Profile(measured_device(setup, times, measured, f"{name} {label}"), times, ranks)
