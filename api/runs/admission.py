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


def admit(machine: Machine, plan: PlanSummary, request: RunRequest) -> Need:
    """Return what the run needs, or raise if this machine can never give it."""
    need, mesh = need_of(plan, request, bool(machine.gpus)), Mesh.of(plan["scenario"])
    if need.on_gpus:
        most_ranks, offer = len(machine.gpus), f"has {len(machine.gpus)} GPUs"
        needed_gib, memory_gib = max(plan["peak_memory_gib"]), machine.gpu_memory_gib
    else:
        most_ranks = machine.max_cpu_ranks
        offer = f"runs at most {most_ranks} on its {machine.cores} CPU cores"
        needed_gib = sum(plan["peak_memory_gib"]) * (mesh.size() // mesh.size("pp"))
        memory_gib = machine.memory_gib
    if need.ranks > most_ranks:
        _refuse(f"needs {need.ranks} ranks, and this machine {offer}", plan, request, need)
    if not request.rehearse and needed_gib > memory_gib:
        where = "a GPU here" if need.on_gpus else "this machine"
        lack = f"needs {needed_gib:,.1f} GiB, and {where} has {memory_gib:,.1f}"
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
    flags = shlex.join(request.flags(**{"resume": "EARLIER_OUT"} if request.resume else {}))
    commands = {
        "torchrun": f"torchrun {meeting if nodes > 1 else '--standalone'} --nproc-per-node "
        f"{per_node} -m pipeloom.executor run plan.json {flags}".strip(),
        "slurm": "pipeloom export plan.json --to slurm -o job.sbatch && sbatch job.sbatch",
    }
    raise ProblemError(
        "too-large-for-machine",
        f"the run {lack}. Save /v1/plans/{plan['id']}/export?to=plan as plan.json. Then run "
        f"`{commands['torchrun']}` on each node, or under Slurm `{commands['slurm']}`.",
        {"commands": commands},
    )
