"""A step's costs from a model and a device: its stages, its transfers and each rank's own."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from pipeloom.simulator.costs.blocks import Blocks, block_costs, stage_cost
from pipeloom.simulator.costs.fsdp import with_fsdp
from pipeloom.simulator.costs.rank_share import RankShare
from pipeloom.simulator.costs.replicas import Replicas, replicas_of
from pipeloom.simulator.costs.resident_memory import reserve_gib, resident_gib
from pipeloom.simulator.costs.step import RankCost, StageCost, StepCosts
from pipeloom.simulator.costs.step_end import collective_ms, optimizer_ms
from pipeloom.simulator.costs.topology import pp_group
from pipeloom.simulator.costs.transfers import boundary_ms
from pipeloom.simulator.costs.workload import Workload, workload_of
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models.modules import TENSOR_PARALLEL, Sharding
from pipeloom.simulator.spec.models.parameters import shared_parameters
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.zero import zero_of


class _StageKey(NamedTuple):
    layers: tuple[int, ...]  # See `Blocks.indexes`.
    has_embedding: bool
    has_head: bool


class _RankKey(NamedTuple):
    """Ranks with equal keys cost the same, and most ranks of a pipeline have."""

    stages: tuple[_StageKey, ...]
    sides: int
    replicas: Replicas


def price_modelled(setup: Setup, stages: Sequence[Stage]) -> StepCosts:
    work, blocks = workload_of(setup), block_costs(setup)
    ends = pp_group(setup, stages[0].rank, stages[-1].rank)
    looped = len(stages) > setup.pp and is_looping(stages, setup.pp)

    def rank_cost(share: RankShare) -> RankCost:
        return RankCost(
            optimizer_ms(setup, work, share),
            collective_ms(setup, work, share, ends),
            resident_gib(setup, work, share),
        )

    stage_keys = [_stage_key(blocks, stage) for stage in stages]
    keys = _rank_keys(setup, stages, stage_keys)
    rank_costs = {key: rank_cost(_share(work, blocks, key, looped)) for key in set(keys)}
    alike = {key: stage_cost(blocks, stage) for key, stage in dict(zip(stage_keys, stages)).items()}
    stage_costs = [alike[key] for key in stage_keys]
    if zero_of(setup).gradients:
        sharded: dict[tuple[_StageKey, Replicas], StageCost] = {}  # Most stages are alike.
        for index, (stage, cost) in enumerate(zip(stages, stage_costs)):
            own, replicas = stage_keys[index], keys[stage.rank].replicas
            if (key := (own, replicas)) not in sharded:
                sharded[key] = with_fsdp(setup, cost, blocks.held(*own), replicas)
            stage_costs[index] = sharded[key]
    return StepCosts(
        stages=tuple(stage_costs),
        ranks=tuple(rank_costs[key] for key in keys),
        transfer_ms=boundary_ms(setup, work, stages),
        links_queue=True,
        reserve_gib=reserve_gib(setup),
        sources=blocks.sources,
    )


def is_looping(stages: Sequence[Stage], pp: int) -> bool:
    """Say whether the stages go round the ranks in order."""
    return all(stage.rank == index % pp for index, stage in enumerate(stages))


def _stage_key(blocks: Blocks, stage: Stage) -> _StageKey:
    return _StageKey(blocks.indexes(stage), stage.has_embedding, stage.has_head)


def _rank_keys(
    setup: Setup, stages: Sequence[Stage], stage_keys: Sequence[_StageKey]
) -> list[_RankKey]:
    own: list[tuple[_StageKey, ...]] = [()] * setup.pp
    for stage, key in zip(stages, stage_keys):
        own[stage.rank] += (key,)
    boundaries = [0] * setup.pp
    for before, after in pairwise(stages):
        if before.rank != after.rank:
            boundaries[before.rank] += 1
            boundaries[after.rank] += 1
    # Ranks that are `gpus_per_node` apart start at the same place in a node.
    replicas = [replicas_of(setup, rank) for rank in range(min(setup.pp, setup.gpus_per_node))]
    return [
        _RankKey(own[rank], min(count, 2), replicas[rank % setup.gpus_per_node])
        for rank, count in enumerate(boundaries)
    ]


def _share(work: Workload, blocks: Blocks, key: _RankKey, looped: bool) -> RankShare:
    model = work.model
    layers = [index for stage in key.stages for index in stage.layers]
    has_embedding, has_head = key.stages[0].has_embedding, key.stages[-1].has_head
    held = blocks.held(layers, has_embedding, has_head)
    parameters: Counter[Sharding] = Counter()
    for block, count in held:
        for sharding, size in block.parameters.items():
            parameters[sharding] += size * count
    tied = shared_parameters(model, work.tp)
    if has_embedding and has_head:
        parameters[TENSOR_PARALLEL] -= tied
    specs = model.layer_specs.distinct
    return RankShare(
        held,
        looped_stages=[blocks.held(*stage) for stage in key.stages if looped],
        layer_specs=[specs[index] for index in set(layers)],
        parameters=parameters,
        tied_parameters=tied if has_embedding != has_head else 0,
        sides=key.sides,
        replicas=key.replicas,
    )
