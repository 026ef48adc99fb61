"""Which pairs of ranks are timed, and how two ranks time something together."""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.launch import World

Pair = tuple[int, int]  # In ascending order.

_MOST_FULLY_PAIRED = 8


def pairs_by_tier(nodes: Sequence[int]) -> dict[str, list[Pair]]:
    """Return the pairs inside a node and between nodes, given each rank's node.

    A rank has a few peers however many ranks there are, and enough of them to tell a slow rank
    from a slow link. Between nodes it meets the ranks in its own position, as a pipeline does.
    """
    members: dict[int, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    inside = {pair for ranks in members.values() for pair in _pairs_of(ranks)}
    between = {
        _ordered(ours[position % len(ours)], theirs[position % len(theirs)])
        for one, other in _ring(list(members))
        for ours, theirs in [(members[one], members[other])]
        for position in range(max(len(ours), len(theirs)))
    }
    tiers = {"inside a node": sorted(inside), "between nodes": sorted(between)}
    return {tier: pairs for tier, pairs in tiers.items() if pairs}


def rounds_of(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Spread the pairs over rounds in which no rank has two peers."""
    rounds: list[dict[int, Pair]] = []
    for pair in pairs:
        free = next((busy for busy in rounds if busy.keys().isdisjoint(pair)), None)
        if free is None:
            rounds.append(free := {})
        free.update(dict.fromkeys(pair, pair))
    return [sorted(set(busy.values())) for busy in rounds]


class Peer:
    """This rank's side of a pair. The two ranks call each method together."""

    def __init__(self, world: World, pair: Pair) -> None:
        self.sends_first = world.rank == pair[0]
        self.rank = pair[self.sends_first]
        # gloo sends from host memory, even beside a GPU.
        self.device = world.device if world.backend.name == "nccl" else torch.device("cpu")

    def ping_pong(self, ours: Tensor, theirs: Tensor) -> None:
        """Send one way and then the other. This is a round trip."""
        if self.sends_first:
            dist.send(ours, self.rank)
        dist.recv(theirs, self.rank)
        if not self.sends_first:
            dist.send(ours, self.rank)

    def time_ms(self, work: Callable[[], object]) -> float:
        """Start together, and return the longer of the two times on both ranks."""
        self._larger(0.0)
        start_s = time.perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return self._larger(1000 * (time.perf_counter() - start_s))

    def _larger(self, value: float) -> float:
        ours = torch.tensor([value], device=self.device)
        theirs = torch.empty_like(ours)
        self.ping_pong(ours, theirs)
        return float(torch.maximum(ours, theirs))


def _pairs_of(ranks: Sequence[int]) -> set[Pair]:
    return set(combinations(ranks, 2)) if len(ranks) <= _MOST_FULLY_PAIRED else _ring(ranks)


def _ring(items: Sequence[int]) -> set[Pair]:
    """Pair each item with the next two."""
    return {
        _ordered(item, other)
        for index, item in enumerate(items)
        for step in (1, 2)
        if (other := items[(index + step) % len(items)]) != item
    }


def _ordered(one: int, other: int) -> Pair:
    return min(one, other), max(one, other)
