"""A step's costs from a model and a device: its stages, its transfers and each rank's own."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from pipeloom.simulator.costs.blocks import Blocks, block_costs, stage_cost
from pipeloom.simulator.costs.rank_share import RankShare
from pipeloom.simulator.costs.resident_memory import reserve_gib, resident_gib
from pipeloom.simulator.costs.step import RankCost, StepCosts
from pipeloom.simulator.costs.step_end import collective_ms, optimizer_ms
from pipeloom.simulator.costs.topology import Group, dp_group, pp_group
from pipeloom.simulator.costs.transfers import boundary_ms
from pipeloom.simulator.costs.workload import Workload, workload_of
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models.modules import TENSOR_PARALLEL, Sharding
from pipeloom.simulator.spec.models.parameters import vocab_parameters
from pipeloom.simulator.spec.setup import Setup


class _RankKey(NamedTuple):
    """Ranks with equal keys cost the same, and most ranks of a pipeline have."""

    layers: tuple[int, ...]  # See `PerLayer.indexes`.
    has_embedding: bool
    has_head: bool
    sides: int
    replicas: Group


def price_modelled(setup: Setup, stages: Sequence[Stage]) -> StepCosts:
    work, blocks = workload_of(setup), block_costs(setup)
    ends = pp_group(setup, stages[0].rank, stages[-1].rank)

    def rank_cost(share: RankShare) -> RankCost:
        return RankCost(
            optimizer_ms(setup, work, share),
            collective_ms(setup, work, share, ends),
            resident_gib(setup, work, share),
        )

    keys = _rank_keys(setup, blocks, stages)
    rank_costs = {key: rank_cost(_share(work, blocks, key)) for key in set(keys)}
    return StepCosts(
        stages=tuple(stage_cost(blocks, stage) for stage in stages),
        ranks=tuple(rank_costs[key] for key in keys),
        transfer_ms=boundary_ms(setup, work, stages),
        links_queue=True,
        reserve_gib=reserve_gib(setup),
        sources=blocks.sources,
    )


def _rank_keys(setup: Setup, blocks: Blocks, stages: Sequence[Stage]) -> list[_RankKey]:
    layers: list[tuple[int, ...]] = [()] * setup.pp
    for stage in stages:
        layers[stage.rank] += blocks.layers.indexes(stage.layers)
    boundaries = [0] * setup.pp
    for before, after in pairwise(stages):
        if before.rank != after.rank:
            boundaries[before.rank] += 1
            boundaries[after.rank] += 1
    first, last = stages[0].rank, stages[-1].rank
    return [
        _RankKey(layers[rank], rank == first, rank == last, min(count, 2), dp_group(setup, rank))
        for rank, count in enumerate(boundaries)
    ]


def _share(work: Workload, blocks: Blocks, key: _RankKey) -> RankShare:
    model = work.model
    held = blocks.held(key.layers, key.has_embedding, key.has_head)
    parameters: Counter[Sharding] = Counter()
    for block, count in held:
        for sharding, size in block.parameters.items():
            parameters[sharding] += size * count
    tied = vocab_parameters(model, work.tp) if model.tied_embeddings else 0
    if key.has_embedding and key.has_head:
        parameters[TENSOR_PARALLEL] -= tied
    specs = model.layer_specs.distinct
    return RankShare(
        held,
        layer_specs=[specs[index] for index in set(key.layers)],
        parameters=parameters,
        tied_parameters=tied if key.has_embedding != key.has_head else 0,
        sides=key.sides,
        replicas=key.replicas,
    )
