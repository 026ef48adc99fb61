"""Costs from a model and a device: the stages, the transfers, and what closes each rank's step."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from pipeloom.simulator.actions import CollectiveKind, Purpose
from pipeloom.simulator.costs.blocks import Blocks, block_costs, stage_cost
from pipeloom.simulator.costs.op_times import memory_us, overlapped_us
from pipeloom.simulator.costs.step import RankCost, StepCosts
from pipeloom.simulator.costs.topology import dp_group, norm_group, pp_group, tp_group
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload, workload_of
from pipeloom.simulator.limits import GIB
from pipeloom.simulator.models.parameters import layer_matrix_parameters, vocab_parameters
from pipeloom.simulator.setup import Setup
from pipeloom.simulator.stages import Stage

# Passes over a parameter's fp32 values: the norm reads its gradient, clipping reads and writes it,
# Adam reads four values and writes three, and the gradient is zeroed.
_OPTIMIZER_PASSES = 1 + 2 + 7 + 1


def price_modelled(setup: Setup, stages: Sequence[Stage]) -> StepCosts:
    work, blocks = workload_of(setup), block_costs(setup)
    by_rank: list[list[Stage]] = [[] for _ in range(setup.pp)]
    boundaries = [0] * setup.pp
    for stage in stages:
        by_rank[stage.rank].append(stage)
    links = [(before.rank, after.rank) for before, after in pairwise(stages)]
    for sender, receiver in links:
        boundaries[sender] += sender != receiver
        boundaries[receiver] += sender != receiver
    link_ms = {link: transfer_ms(setup, work, *link) for link in set(links)}
    ends = (stages[0].rank, stages[-1].rank)
    return StepCosts(
        stages=tuple(
            stage_cost(blocks, len(stage.layers), stage.has_embedding, stage.has_head)
            for stage in stages
        ),
        ranks=tuple(
            _rank_cost(setup, work, blocks, own, count, ends)
            for own, count in zip(by_rank, boundaries)
        ),
        transfer_ms=tuple(link_ms[link] for link in links),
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


def transfer_ms(setup: Setup, work: Workload, sender: int, receiver: int) -> float:
    """Return the time of one activation or gradient between two ranks."""
    link, size = pp_group(setup, sender, receiver), _message_bytes(work)
    if work.sequence_parallel or not setup.scatter_gather:
        return link.message_us(size) / 1e3
    gather_us = tp_group(setup).collective_us("all_gather", size)
    return (link.message_us(size / setup.tp) + gather_us) / 1e3


def _message_bytes(work: Workload) -> int:
    return prod(work.residual_shape) * work.residual_bytes


def _optimizer_shards(setup: Setup) -> int:
    return setup.dp if setup.zero else 1


def _rank_cost(
    setup: Setup,
    work: Workload,
    blocks: Blocks,
    stages: Sequence[Stage],
    boundaries: int,
    ends: tuple[int, int],
) -> RankCost:
    """`stages` are the rank's own, which `boundaries` join to those of other ranks."""
    rank, model = stages[0].rank, work.model
    layers = sum(len(stage.layers) for stage in stages)
    counted = (
        (blocks.embedding, rank == ends[0]),
        (blocks.layer, layers),
        (blocks.head, rank == ends[1]),
    )
    parameters = sum(block.parameters * count for block, count in counted)
    collective_us: dict[Purpose, float] = {
        "grad_norm": norm_group(setup).collective_us("all_reduce", FP32_BYTES)
    }
    if model.tied_embeddings and rank in ends:
        shared = vocab_parameters(model, setup.tp)
        if ends[0] == ends[1]:
            parameters -= shared
        else:
            link = pp_group(setup, *ends)
            collective_us["tied_embedding"] = link.collective_us("all_reduce", shared * FP32_BYTES)
    if setup.dp > 1:
        backward_us = 1e3 * sum(block.jobs["B"].ms * count for block, count in counted)
        last_block = next(block for block, count in counted if count)
        collective_us |= _data_parallel_us(
            setup, work, rank, parameters, last_block.parameters, backward_us
        )

    resident = {name: parameters * size for name, size in bytes_per_parameter(setup).items()}
    # Each weight's 16-bit gradient passes through a buffer that all layers share.
    has_scratch = layers and setup.dtype != "fp32"
    scratch = layer_matrix_parameters(model) // setup.tp * work.value_bytes if has_scratch else 0
    resident["gradient_scratch"] = scratch
    # One message arriving and one leaving, on each side.
    resident["transfer_buffers"] = 2 * min(boundaries, 2) * _message_bytes(work)
    return RankCost(
        optimizer_ms=_optimizer_us(setup, work, parameters / _optimizer_shards(setup)) / 1e3,
        collective_ms={purpose: us / 1e3 for purpose, us in collective_us.items()},
        resident_gib={name: size / GIB for name, size in resident.items()},
    )


def _data_parallel_us(
    setup: Setup, work: Workload, rank: int, parameters: int, made_last: int, backward_us: float
) -> dict[Purpose, float]:
    """Of the rank's `parameters`, `made_last` get their gradients as its last backward ends."""
    group = dp_group(setup, rank)
    kind: CollectiveKind = "reduce_scatter" if setup.zero else "all_reduce"
    exposed_us = group.collective_us(kind, parameters * FP32_BYTES)
    if setup.dp_overlap:
        tail_us = group.collective_us(kind, made_last * FP32_BYTES)
        together_us = overlapped_us(backward_us, exposed_us - tail_us, setup.device)
        exposed_us = together_us - backward_us + tail_us
    if not setup.zero:
        return {"gradients": exposed_us}
    gather_us = group.collective_us("all_gather", parameters * work.value_bytes)
    return {"gradients": exposed_us, "parameters": gather_us}


def _optimizer_us(setup: Setup, work: Workload, parameters: float) -> float:
    device = setup.device
    if device.optimizer_ns_per_parameter is not None:
        return parameters * device.optimizer_ns_per_parameter / 1e3
    cast = 0 if setup.dtype == "fp32" else FP32_BYTES + work.value_bytes
    return memory_us(parameters * (_OPTIMIZER_PASSES * FP32_BYTES + cast), device, "the optimizer")
