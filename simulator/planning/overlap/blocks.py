"""Cuts very long op lists block by block, since the search over whole lists is quadratic."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from pipeloom.simulator.planning.overlap.streams import OpLists, StreamOp, advancing, pauses
from pipeloom.simulator.schedules.jobs import Cuts

# A multiple of the usual numbers of collectives in a layer, so that blocks of layers are alike.
_COLLECTIVES_PER_BLOCK = 120
_LONGEST_LAYER = 64  # In ops.


def cut_in_blocks(lists: OpLists, cut: Callable[[OpLists], Cuts]) -> Cuts:
    """Give each block of the backward its share of the forward."""
    stops = pauses(lists.backward)
    edges = [(0, 0)]
    for count in range(_COLLECTIVES_PER_BLOCK, len(stops), _COLLECTIVES_PER_BLOCK):
        share = _aligned(lists.forward, len(lists.forward) * count // len(stops))
        edges.append((stops[count - 1], max(share, edges[-1][1])))
    edges.append((len(lists.backward), len(lists.forward)))
    found: dict[int, int] = {}
    for (backward, forward), (backward_end, forward_end) in pairwise(edges):
        found[backward] = forward
        block = lists.backward[backward:backward_end], lists.forward[forward:forward_end]
        for own, other in zip(*cut(OpLists(*block, lists.slowdown))):
            found[backward + own] = forward + other
    return advancing(found.items())


def _aligned(ops: Sequence[StreamOp], index: int) -> int:
    """Move an edge to the same place in a layer as the other edges, if the ops repeat."""
    near = ops[index : index + _LONGEST_LAYER]
    mark = ops[len(ops) // 2]
    return index + near.index(mark) if mark in near else index
