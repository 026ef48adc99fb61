"""Costs from a model and a device: the stages, the transfers, and what closes each rank's step."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.blocks import BlockCost, Blocks, block_costs, stage_cost
from pipeloom.simulator.costs.op_times import memory_us, overlapped_us
from pipeloom.simulator.costs.step import RankCost, StepCosts
from pipeloom.simulator.costs.topology import Group, dp_group, norm_group, pp_group, tp_group
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload, workload_of
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.mesh import CollectiveKind, Purpose
from pipeloom.simulator.spec.models.parameters import layer_matrix_parameters, vocab_parameters
from pipeloom.simulator.spec.setup import Setup

# Passes over a parameter's fp32 values: the norm reads its gradient, clipping reads and writes it,
# Adam reads four values and writes three, and the gradient is zeroed.
_OPTIMIZER_PASSES = 1 + 2 + 7 + 1


class _Share(NamedTuple):
    """What a rank's own costs depend on. Most ranks of a pipeline have the same share."""

    layers: int
    has_embedding: bool
    has_head: bool
    sides: int  # On how many sides messages come and go.
    replicas: Group


def price_modelled(setup: Setup, stages: Sequence[Stage]) -> StepCosts:
    work, blocks = workload_of(setup), block_costs(setup)
    shares = _shares(setup, stages)
    ends = pp_group(setup, stages[0].rank, stages[-1].rank)
    rank_costs = {share: _rank_cost(setup, work, blocks, share, ends) for share in set(shares)}
    hops = list(pairwise(stage.rank for stage in stages))
    links = {hop: pp_group(setup, *hop) for hop in set(hops)}
    link_ms = {link: transfer_us(setup, work, link) / 1e3 for link in set(links.values())}
    return StepCosts(
        stages=tuple(
            stage_cost(blocks, len(stage.layers), stage.has_embedding, stage.has_head)
            for stage in stages
        ),
        ranks=tuple(rank_costs[share] for share in shares),
        transfer_ms=tuple(link_ms[links[hop]] for hop in hops),
        links_queue=True,
        reserve_gib=reserve_gib(setup),
        sources=blocks.sources,
    )


def reserve_gib(setup: Setup) -> float:
    return round(setup.memory_gib * setup.device.reserve_share, 9)


def bytes_per_parameter(setup: Setup) -> dict[str, float]:
    """Return what each parameter of a rank keeps resident."""
    mixed = setup.dtype != "fp32"
    state = (2 + mixed) * FP32_BYTES  # Adam's two moments, and a master copy of 16-bit weights.
    return {
        "weights": 2 if mixed else FP32_BYTES,
        "gradients": FP32_BYTES,
        "optimizer_state": state / _optimizer_shards(setup),
    }


def _shares(setup: Setup, stages: Sequence[Stage]) -> list[_Share]:
    layers, boundaries = [0] * setup.pp, [0] * setup.pp
    for stage in stages:
        layers[stage.rank] += len(stage.layers)
    for before, after in pairwise(stages):
        if before.rank != after.rank:
            boundaries[before.rank] += 1
            boundaries[after.rank] += 1
    first, last = stages[0].rank, stages[-1].rank
    return [
        _Share(layers[rank], rank == first, rank == last, min(count, 2), dp_group(setup, rank))
        for rank, count in enumerate(boundaries)
    ]


def transfer_us(setup: Setup, work: Workload, link: Group) -> float:
    """Return the time of one activation or gradient between two ranks."""
    size = _message_bytes(work)
    if work.sequence_parallel or not setup.scatter_gather:
        return link.message_us(size)
    return link.message_us(size / setup.tp) + tp_group(setup).collective_us("all_gather", size)


def _message_bytes(work: Workload) -> int:
    return prod(work.residual_shape) * work.residual_bytes


def _optimizer_shards(setup: Setup) -> int:
    return setup.dp if setup.zero else 1


def _rank_cost(
    setup: Setup, work: Workload, blocks: Blocks, share: _Share, ends: Group
) -> RankCost:
    """`ends` joins the rank of the embedding to that of the head."""
    model = work.model
    counts = (share.has_embedding, share.layers, share.has_head)
    held = [pair for pair in zip((blocks.embedding, blocks.layer, blocks.head), counts) if pair[1]]
    parameters = sum(block.parameters * count for block, count in held)
    collective_us: dict[Purpose, float] = {
        "grad_norm": norm_group(setup).collective_us("all_reduce", FP32_BYTES)
    }
    tied = vocab_parameters(model, setup.tp) if model.tied_embeddings else 0
    if share.has_embedding and share.has_head:
        parameters -= tied
    elif tied and (share.has_embedding or share.has_head):
        collective_us["tied_embedding"] = ends.collective_us("all_reduce", tied * FP32_BYTES)
    if setup.dp > 1:
        collective_us["gradients"] = _reduction_us(setup, share.replicas, parameters, held)
        if setup.zero:
            weight_bytes = parameters * work.value_bytes
            collective_us["parameters"] = share.replicas.collective_us("all_gather", weight_bytes)

    resident = {name: parameters * size for name, size in bytes_per_parameter(setup).items()}
    # A 16-bit weight gradient passes through a buffer that all layers share.
    needs_scratch = share.layers > 0 and setup.dtype != "fp32"
    scratch = layer_matrix_parameters(model) // setup.tp * work.value_bytes
    resident["gradient_scratch"] = scratch if needs_scratch else 0
    resident["transfer_buffers"] = 2 * share.sides * _message_bytes(work)  # One in, one out.
    return RankCost(
        optimizer_ms=_optimizer_us(setup, work, parameters / _optimizer_shards(setup)) / 1e3,
        collective_ms={purpose: us / 1e3 for purpose, us in collective_us.items()},
        resident_gib={name: size / GIB for name, size in resident.items()},
    )


def _reduction_us(
    setup: Setup, replicas: Group, parameters: int, held: Sequence[tuple[BlockCost, int]]
) -> float:
    """Return the exposed part of the gradients' reduction. `held` is in the forward's order."""
    kind: CollectiveKind = "reduce_scatter" if setup.zero else "all_reduce"
    whole_us = replicas.collective_us(kind, parameters * FP32_BYTES)
    if not setup.dp_overlap:
        return whole_us
    # The first block's gradients are made as the last backward ends, so nothing hides them.
    tail_us = replicas.collective_us(kind, held[0][0].parameters * FP32_BYTES)
    backward_us = 1e3 * sum(block.jobs["B"].ms * count for block, count in held)
    return overlapped_us(backward_us, whole_us - tail_us, setup.device) - backward_us + tail_us


def _optimizer_us(setup: Setup, work: Workload, parameters: float) -> float:
    device = setup.device
    if device.optimizer_ns_per_parameter is not None:
        return parameters * device.optimizer_ns_per_parameter / 1e3
    cast = 0 if setup.dtype == "fp32" else FP32_BYTES + work.value_bytes
    return memory_us(parameters * (_OPTIMIZER_PASSES * FP32_BYTES + cast), device, "the optimizer")
