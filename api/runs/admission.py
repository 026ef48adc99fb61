"""Whether this machine can run a plan, and which of its devices that takes.

A rank on a GPU has that GPU to itself. A run on the CPU has the whole CPU, since a second one would
spoil the times of both. Rehearsals always run on the CPU.
"""

import shlex
from collections.abc import Collection
from typing import NamedTuple, NoReturn

from pipeloom.api.machine import Machine
from pipeloom.api.problems import ProblemError
from pipeloom.api.runs.request import RunRequest
from pipeloom.api.store.plans import PlanSummary
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.mesh import Mesh, ranks_per_node
from pipeloom.simulator.spec.runnable import check_runnable
from pipeloom.simulator.spec.scenario import Scenario

CPU = "cpu"
_USUAL_GPUS_PER_NODE = 8
_PROCESS_GIB = 0.25  # Python with torch loaded, before any tensor.
_GPU_CONTEXT_GIB = 0.5  # An allowance for CUDA's own.


class Need(NamedTuple):
    ranks: int
    on_gpus: bool


def need_of(plan: PlanSummary, request: RunRequest, has_gpus: bool) -> Need:
    """Return what the run needs under any launcher, or raise if none could run it."""
    scenario = plan["scenario"]
    mesh = Mesh.of(scenario)
    if request.rehearse:
        return Need(mesh.size("pp"), on_gpus=False)
    if "model" not in scenario:
        raise InputError(
            "this plan has no model to train. Store one with a model, or set rehearse.", "rehearse"
        )
    check_runnable(Scenario.parse(scenario))
    return Need(mesh.size(), has_gpus and scenario["device"] != CPU)


def admit(
    machine: Machine,
    plan: PlanSummary,
    request: RunRequest,
    verify_gib: float = 0.0,
    free_gib: float | None = None,
) -> Need:
    """Return what the run needs, or raise if this machine cannot give it.

    `verify_gib` is rank 0's copy of the model, and `free_gib` the host's memory if it is known.
    """
    need = need_of(plan, request, bool(machine.gpus))
    if need.on_gpus:
        most_ranks, offer = len(machine.gpus), f"has {len(machine.gpus)} GPUs"
    else:
        most_ranks = machine.max_cpu_ranks
        offer = f"runs at most {most_ranks} on its {machine.cores} CPU cores"
    if need.ranks > most_ranks:
        _refuse(f"needs {need.ranks} ranks, and this machine {offer}", plan, request, need)
    if request.rehearse:
        return need
    peaks_gib = plan["peak_memory_gib"]
    if need.on_gpus:
        needed_gib = max(peaks_gib[0] + verify_gib, *peaks_gib) + _GPU_CONTEXT_GIB
        has_gib, holder, state = machine.gpu_memory_gib, "a GPU here", ""
    else:
        needed_gib = sum(peaks_gib) * (need.ranks // len(peaks_gib)) + verify_gib
        needed_gib += (need.ranks + 1) * _PROCESS_GIB  # One more supervises the ranks.
        has_gib = machine.memory_gib if free_gib is None else free_gib
        holder, state = "this machine", "" if free_gib is None else " free"
    if needed_gib > has_gib:
        copy = f", {verify_gib:,.1f} of them for verify's copy of the model" if verify_gib else ""
        lack = f"needs {needed_gib:,.1f} GiB{copy}, and {holder} has {has_gib:,.1f}{state}"
        _refuse(lack, plan, request, need)
    return need


def free_devices(machine: Machine, need: Need, taken: Collection[str]) -> list[str] | None:
    """Return devices for a run, or None if it has to wait."""
    offered, count = (machine.gpus, need.ranks) if need.on_gpus else ((CPU,), 1)
    free = [device for device in offered if device not in taken]
    return free[:count] if len(free) >= count else None


def _refuse(lack: str, plan: PlanSummary, request: RunRequest, need: Need) -> NoReturn:
    node_size = plan["scenario"].get("gpus_per_node", _USUAL_GPUS_PER_NODE)
    per_node = ranks_per_node(need.ranks, node_size)
    nodes = need.ranks // per_node
    meeting = f"--nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500"
    torchrun = f"torchrun {meeting if nodes > 1 else '--standalone'} --nproc-per-node {per_node}"
    slurm = "pipeloom export plan.json --to slurm -o job.sbatch && sbatch job.sbatch"
    if request.rehearse:  # That script would ask for all of the plan's GPUs.
        slurm = "pipeloom run plan.json --launcher slurm --out=out"
    flags = request.flags(
        resume=request.resume and f"runs/{request.resume}", out=request.needs_out and "out"
    )
    starts = {"torchrun": f"{torchrun} -m pipeloom.executor run plan.json", "slurm": slurm}
    commands = {name: f"{start} {shlex.join(flags)}".strip() for name, start in starts.items()}
    names_files = request.data or request.val_data or request.resume
    files = ", beside copies of the data folder's files that it names" if names_files else ""
    raise ProblemError(
        "too-large-for-machine",
        f"the run {lack}. Save /v1/plans/{plan['id']}/export?to=plan as plan.json{files}. Then "
        f"run `{commands['torchrun']}` on each node, or under Slurm `{commands['slurm']}`.",
        {"commands": commands},
    )
