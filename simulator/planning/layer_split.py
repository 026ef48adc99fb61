"""How many layers each stage gets. Only the first and last stages may get none."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from heapq import heapify, heappop, heappush, heapreplace
from typing import NamedTuple

from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.spec.setup import Factors, Setup

_ROUNDING = 1e-9


class Loads(NamedTuple):
    """Times for a forward and a backward."""

    layer: float
    embedding: float = 0.0
    head: float = 0.0
    stage: float = 0.0  # What a stage takes whatever it holds.


def split_layers(setup: Setup, placement: Sequence[int]) -> tuple[int, ...]:
    if setup.model is None:
        return (0,) * len(placement)
    if isinstance(setup.layer_split, tuple):
        return setup.layer_split
    if setup.layer_split == "even":
        return split_evenly(setup.model.layers, len(placement))
    # One split serves every `tp_overlap`, so that `best` cannot lose to the others through it.
    blocks = block_costs(replace(setup, tp_overlap="weight_grad"))
    loads = Loads(blocks.layer.ms, blocks.embedding.ms, blocks.head.ms, 2 * blocks.job_overhead_ms)
    return balance(setup.model.layers, loads, tuple(placement), setup.slow_ranks)


def split_evenly(layers: int, stages: int) -> tuple[int, ...]:
    """The earlier stages take the remainder, since the last has the head."""
    if layers == stages - 2:
        return (0, *[1] * layers, 0)
    each, extra = divmod(layers, stages)
    return tuple(each + (index < extra) for index in range(stages))


@lru_cache(maxsize=512)
def balance(
    layers: int, loads: Loads, placement: tuple[int, ...], slow_ranks: Factors = ()
) -> tuple[int, ...]:
    """Minimise the slowest rank's time and, among such splits, the slowest stage's.

    Layers are alike, so handing each to whoever would end soonest with it is optimal. That is done
    twice: over ranks, to learn how many each may take, and then over stages.
    """
    last = len(placement) - 1
    slowness = dict.fromkeys(placement, 1.0) | dict(slow_ranks)
    split = [int(0 < stage < last) for stage in range(last + 1)]
    fixed = [loads.stage] * (last + 1)
    fixed[0] += loads.embedding
    fixed[last] += loads.head
    spare = layers - sum(split)

    rank_loads = dict.fromkeys(placement, 0.0)
    for stage, rank in enumerate(placement):
        rank_loads[rank] += fixed[stage] + split[stage] * loads.layer
    room = _room(spare, loads.layer, rank_loads, slowness)

    def offer(stage: int) -> tuple[float, int]:
        # Ties go to later stages, which hold fewer micro-batches at once.
        time = fixed[stage] + (split[stage] + 1) * loads.layer
        return time * slowness[placement[stage]], -stage

    offers = [offer(stage) for stage in range(last + 1)]
    heapify(offers)
    while spare:
        stage = -heappop(offers)[1]
        if room[placement[stage]]:
            room[placement[stage]] -= 1
            split[stage] += 1
            spare -= 1
            heappush(offers, offer(stage))
    return tuple(split)


def _room(
    spare: int, layer: float, loads: dict[int, float], slowness: dict[int, float]
) -> dict[int, int]:
    """Return how many of `spare` layers each rank can take with the slowest rank at its best."""
    room = dict.fromkeys(loads, 0)

    def offer(rank: int) -> tuple[float, int]:
        return (loads[rank] + (room[rank] + 1) * layer) * slowness[rank], rank

    offers = [offer(rank) for rank in loads]
    heapify(offers)
    slowest = max(load * slowness[rank] for rank, load in loads.items())
    for _ in range(spare):
        time, rank = offers[0]
        slowest = max(slowest, time)
        room[rank] += 1
        heapreplace(offers, offer(rank))
    for rank in loads:  # A rank may take more, as long as that makes it no slower than the slowest.
        while room[rank] < spare and offer(rank)[0] <= slowest * (1 + _ROUNDING):
            room[rank] += 1
    return room
