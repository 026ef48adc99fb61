"""What follows a rank's last job: gradient reductions, the optimizer, and gathering the weights."""

from pipeloom.simulator.costs.op_times import memory_us, overlapped_us
from pipeloom.simulator.costs.rank_share import RankShare
from pipeloom.simulator.costs.resident_memory import optimizer_shards
from pipeloom.simulator.costs.topology import Group, norm_group
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload
from pipeloom.simulator.spec.mesh import CollectiveKind
from pipeloom.simulator.spec.setup import Setup

# Passes over a parameter's fp32 values: the norm reads its gradient, clipping reads and writes it,
# Adam reads four values and writes three, and the gradient is zeroed.
_OPTIMIZER_PASSES = 1 + 2 + 7 + 1


def collective_ms(setup: Setup, work: Workload, share: RankShare, ends: Group) -> dict[str, float]:
    """Return what overlap leaves exposed. `ends` joins the embedding's rank to the head's."""
    times_us: dict[str, float] = {
        "grad_norm": norm_group(setup).collective_us("all_reduce", FP32_BYTES)
    }
    if tied := share.tied_parameters:
        times_us["tied_embedding"] = ends.collective_us("all_reduce", tied * FP32_BYTES)
    if setup.dp > 1:
        times_us["gradients"] = _reduction_us(setup, share)
        if setup.zero:
            weight_bytes = share.parameters.total() * work.value_bytes
            times_us["parameters"] = share.replicas.collective_us("all_gather", weight_bytes)
    return {purpose: us / 1e3 for purpose, us in times_us.items()}


def optimizer_ms(setup: Setup, work: Workload, share: RankShare) -> float:
    device, parameters = setup.device, share.parameters.total() / optimizer_shards(setup)
    if device.optimizer_ns_per_parameter is not None:
        return parameters * device.optimizer_ns_per_parameter / 1e3 / 1e3
    cast = 0 if setup.dtype == "fp32" else FP32_BYTES + work.value_bytes
    moved_bytes = parameters * (_OPTIMIZER_PASSES * FP32_BYTES + cast)
    return memory_us(moved_bytes, device, "the optimizer") / 1e3


def _reduction_us(setup: Setup, share: RankShare) -> float:
    """Return the exposed part of the gradients' reduction."""
    kind: CollectiveKind = "reduce_scatter" if setup.zero else "all_reduce"
    whole_us = share.replicas.collective_us(kind, share.parameters.total() * FP32_BYTES)
    if not setup.dp_overlap:
        return whole_us
    # The first block's gradients are made as the last backward ends, so nothing hides them.
    first, _ = share.blocks[0]
    tail_us = share.replicas.collective_us(kind, first.parameters.total() * FP32_BYTES)
    backward_us = 1e3 * sum(block.jobs["B"].ms * count for block, count in share.blocks)
    return overlapped_us(backward_us, whole_us - tail_us, setup.device) - backward_us + tail_us
