"""What follows a rank's last job: gradient reductions, the optimizer, and gathering the weights."""

from collections import Counter

from pipeloom.simulator.costs.op_times import memory_us, overlapped_us
from pipeloom.simulator.costs.rank_share import RankShare, Runs
from pipeloom.simulator.costs.resident_memory import gradient_bytes
from pipeloom.simulator.costs.topology import Group, norm_group
from pipeloom.simulator.costs.trained import trained
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.spec.mesh import CollectiveKind
from pipeloom.simulator.spec.models.modules import Sharding
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.zero import zero_of

# The norm reads a gradient, clipping reads and writes it, Adam reads it, and it is zeroed.
_GRADIENT_PASSES = 1 + 2 + 1 + 1
_STATE_PASSES = 2 * 3  # Adam reads and writes the weight and two moments.


def collective_ms(setup: Setup, work: Workload, share: RankShare, ends: Group) -> dict[str, float]:
    """Return what overlap leaves exposed. `ends` joins the embedding's rank to the head's.

    The experts' collectives share a stream with the dense weights', and are counted with them.
    """
    zero, weight, gradient = zero_of(setup), work.value_bytes, gradient_bytes(setup)
    times_us: dict[str, float] = {
        "grad_norm": norm_group(setup).collective_us("all_reduce", FP32_BYTES)
    }
    if (tied := share.tied_parameters) and not setup.lora_rank:
        shards = share.replicas.dense.size if zero.gradients else 1
        times_us["tied_embedding"] = ends.collective_us("all_reduce", tied * gradient / shards)
    if share.replicas.replicated(share.parameters):
        if not zero.gradients:
            kind: CollectiveKind = "reduce_scatter" if setup.zero else "all_reduce"
            times_us["gradients"] = _exposed_us(setup, share, kind, gradient, "B")
        if setup.zero and not zero.weights:
            overlaps = setup.zero == 2 or setup.framework.overlaps_weight_gather
            under: Kind | None = "F" if overlaps else None
            times_us["parameters"] = _exposed_us(setup, share, "all_gather", weight, under)
    return {purpose: us / 1e3 for purpose, us in times_us.items()}


def optimizer_ms(setup: Setup, work: Workload, share: RankShare) -> float:
    device, held = setup.device, trained(setup, share.parameters)
    parameters = share.replicas.shard(held) if setup.zero else held.total()
    if device.optimizer_ns_per_parameter is not None:
        return parameters * device.optimizer_ns_per_parameter / 1e3 / 1e3
    cast = 0 if setup.dtype == "fp32" else FP32_BYTES + work.value_bytes
    each_bytes = _GRADIENT_PASSES * gradient_bytes(setup) + _STATE_PASSES * FP32_BYTES + cast
    return memory_us(parameters * each_bytes, device, "the optimizer") / 1e3


def _exposed_us(
    setup: Setup, share: RankShare, kind: CollectiveKind, bytes_each: int, under: Kind | None
) -> float:
    """Return the exposed part of a collective over all of a rank's parameters.

    A reduction runs under the step's last backwards, and a gather under the next step's first
    forwards. The one is the other in reverse time.
    """

    def time_us(parameters: Counter[Sharding]) -> float:
        # Frozen weights are gathered only where they are sharded.
        moved = parameters if zero_of(setup).gradients else trained(setup, parameters)
        return share.replicas.collective_us(kind, moved, bytes_each)

    whole_us = time_us(share.parameters)
    if under is None or not setup.dp_overlap:
        return whole_us
    # The first block is the last to make its gradients and the first to need its weights.
    first, _ = share.blocks[0]
    first_us = time_us(first.parameters)

    def jobs_us(blocks: Runs) -> float:
        return 1e3 * sum(block.jobs[under].ms * count for block, count in blocks)

    def beyond_us(compute_us: float, collective_us: float) -> float:
        return overlapped_us(compute_us, collective_us - first_us, setup.device) - compute_us

    if not (share.looped_stages and setup.framework.overlaps_across_stages):
        return beyond_us(jobs_us(share.blocks), whole_us) + first_us
    # A stage runs a whole group of micro-batches in a row, which hides the later stages' part.
    group = min(setup.pp, setup.micro_batches)
    sizes = [sum(n * time_us(block.parameters) for block, n in own) for own in share.looped_stages]
    exposed_us = earlier_us = due_us = 0.0
    for blocks, size in zip(share.looped_stages, sizes):
        due_us += whole_us * size / (sum(sizes) or 1)
        exposed_us = max(exposed_us, beyond_us(earlier_us + jobs_us(blocks), due_us))
        earlier_us += group * jobs_us(blocks)
    return exposed_us + first_us
