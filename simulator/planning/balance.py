"""The split of layers over stages that minimises the slowest rank's time, then the slowest stage's.

Only the first and last stages may get no layers.
"""

from collections.abc import Sequence
from functools import lru_cache
from heapq import heapify, heappop, heappush, heapreplace
from math import inf
from typing import NamedTuple

from pipeloom.simulator.planning.split_search import SplitSearch
from pipeloom.simulator.spec.models.per_layer import PerLayer
from pipeloom.simulator.spec.setup import Factors

_ROUNDING = 1e-9


class Loads(NamedTuple):
    """Times for a forward and a backward."""

    layers: PerLayer[float]
    embedding: float = 0.0
    head: float = 0.0
    stage: float = 0.0  # What a stage takes whatever it holds.
    by_stage: tuple[float, ...] = ()  # What each stage takes on top of that.


@lru_cache(maxsize=512)
def balance(loads: Loads, placement: tuple[int, ...], slow_ranks: Factors = ()) -> tuple[int, ...]:
    slowness = dict.fromkeys(placement, 1.0) | dict(slow_ranks)
    fixed = [loads.stage + extra for extra in loads.by_stage or (0.0,) * len(placement)]
    fixed[0] += loads.embedding
    fixed[-1] += loads.head
    count, distinct = len(loads.layers.order), set(loads.layers.distinct)
    if len(distinct) == 1:
        return _balance_alike(count, distinct.pop(), fixed, placement, slowness)
    start = _balance_alike(count, sum(loads.layers) / count, fixed, placement, slowness)
    return _balance_mixed(list(loads.layers), fixed, placement, slowness, start)


def _balance_mixed(
    layers: list[float],
    fixed: list[float],
    placement: Sequence[int],
    slowness: dict[int, float],
    start: tuple[int, ...],
) -> tuple[int, ...]:
    """The slowest stage stays within one layer of the least that it can be.

    Otherwise, to deal a few light layers out over the ranks, the first stages would get one layer
    each and the others twice their share, which stalls the pipeline.
    """
    by_stage = {stage: slowness[rank] for stage, rank in enumerate(placement)}
    even = SplitSearch(layers, fixed, list(by_stage), by_stage).fastest_ranks(start, inf)
    if len(set(placement)) == len(placement):
        return even
    search = SplitSearch(layers, fixed, placement, slowness)
    limit = (search.slowest(even)[1] + max(layers) * max(by_stage.values())) * (1 + _ROUNDING)
    allowed = (split for split in (start, even) if search.slowest(split)[1] <= limit)
    return search.fastest_stages(search.fastest_ranks(min(allowed, key=search.slowest), limit))


def _balance_alike(
    layers: int,
    layer: float,
    fixed: Sequence[float],
    placement: Sequence[int],
    slowness: dict[int, float],
) -> tuple[int, ...]:
    """When layers are alike, handing each to whoever would end soonest with it is optimal.

    That is done twice: over ranks, to learn how many each may take, and then over stages.
    """
    last = len(placement) - 1
    split = [int(0 < stage < last) for stage in range(last + 1)]
    spare = layers - sum(split)

    rank_loads = dict.fromkeys(placement, 0.0)
    for stage, rank in enumerate(placement):
        rank_loads[rank] += fixed[stage] + split[stage] * layer
    room = _room(spare, layer, rank_loads, slowness)

    def offer(stage: int) -> tuple[float, int]:
        # Ties go to later stages, which hold fewer micro-batches at once.
        time = fixed[stage] + (split[stage] + 1) * layer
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
