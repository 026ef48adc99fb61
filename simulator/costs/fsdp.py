"""FSDP inside a job: weights are gathered a block ahead, and gradients reduce-scattered behind."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from pipeloom.simulator.costs.blocks import BlockCost
from pipeloom.simulator.costs.op_times import memory_us, overlapped_us
from pipeloom.simulator.costs.rank_share import Runs
from pipeloom.simulator.costs.replicas import Replicas
from pipeloom.simulator.costs.resident_memory import gradient_bytes, weight_bytes
from pipeloom.simulator.costs.step import JobCost, StageCost
from pipeloom.simulator.costs.trained import trained
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.spec.mesh import REPLICA_AXES, Axes
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.zero import zero_of


class _Unit(NamedTuple):
    """One block's part of a job."""

    compute_us: float = 0.0  # With its collectives on other links than FSDP's.
    gather_us: float = 0.0
    reduce_us: float = 0.0
    copy_us: float = 0.0  # Into and out of the collectives' buffers, on the compute stream.


def with_fsdp(setup: Setup, cost: StageCost, blocks: Runs, replicas: Replicas) -> StageCost:
    """Lengthen a stage's jobs by what their compute does not hide."""

    def lengthened(kind: Kind, job: JobCost) -> JobCost:
        runs = [(_unit(setup, block, kind, replicas), count) for block, count in blocks]
        ms = _exposed_us(setup, runs if kind == "F" else runs[::-1]) / 1e3
        return job._replace(ms=job.ms + ms, fsdp_ms=ms)

    return cost._replace(jobs={kind: lengthened(kind, job) for kind, job in cost.jobs.items()})


def _unit(setup: Setup, block: BlockCost, kind: Kind, replicas: Replicas) -> _Unit:
    zero, job, parameters = zero_of(setup), block.jobs[kind], block.parameters
    weight, gradient = weight_bytes(setup), gradient_bytes(setup)
    gather_us = reduce_us = copied_bytes = 0.0
    if zero.gathers_in(kind):
        gather_us = replicas.collective_us("all_gather", parameters, weight)
        copied_bytes += 2 * weight * replicas.replicated(parameters)
    if zero.reduces_in(kind):
        reduced = trained(setup, parameters)
        reduce_us = replicas.collective_us("reduce_scatter", reduced, gradient)
        copied_bytes += (weight + gradient) * replicas.replicated(reduced)
    copied_bytes *= setup.framework.fp32_shards
    copy_us = memory_us(copied_bytes, setup.device, "FSDP's copies") if copied_bytes else 0.0
    return _Unit(1e3 * (job.ms - _contending_ms(setup, job)), gather_us, reduce_us, copy_us)


def _contending_ms(setup: Setup, job: JobCost) -> float:
    """Return the time in the block's own collectives that use FSDP's links, and so hide nothing."""
    mesh = setup.mesh

    def leaves_node(axes: Axes) -> bool:
        return mesh.members_per_node(axes, setup.gpus_per_node) < mesh.size(axes)

    if not (job.collective_ms and leaves_node(REPLICA_AXES)):
        return job.collective_ms
    tensor_ms = job.collective_ms - job.expert_ms - job.context_ms
    return (
        tensor_ms * leaves_node("tp")
        + job.context_ms * leaves_node("cp")
        + job.expert_ms * leaves_node(("ep", "expert_tp"))
    )


def _exposed_us(setup: Setup, runs: Sequence[tuple[_Unit, int]]) -> float:
    """The first gather and the last reduction have nothing beside them."""
    exposed_us = runs[0][0].gather_us + runs[-1][0].reduce_us
    for before, unit, after, count in _with_neighbours(runs):
        beside_us = before.reduce_us + after.gather_us
        if setup.dp_overlap:
            beside_us = overlapped_us(unit.compute_us, beside_us, setup.device) - unit.compute_us
        exposed_us += count * (beside_us + unit.copy_us)
    return exposed_us


def _with_neighbours(
    runs: Sequence[tuple[_Unit, int]],
) -> Iterator[tuple[_Unit, _Unit, _Unit, int]]:
    """Yield each unit between the one before it and the one after, and how often that occurs."""
    edges = pairwise([_Unit(), *(unit for unit, _ in runs), _Unit()])
    for ((before, unit), (_, after)), (_, count) in zip(pairwise(edges), runs):
        if count == 1:
            yield before, unit, after, 1
        else:
            yield before, unit, unit, 1
            yield unit, unit, unit, count - 2
            yield unit, unit, after, 1
