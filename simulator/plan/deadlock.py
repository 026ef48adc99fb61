"""The error message for a deadlock."""

from collections.abc import Mapping
from typing import NamedTuple

from pipeloom.simulator.base.errors import PlanError


class Wait(NamedTuple):
    description: str  # Completes "rank 0 waits ...".
    peer: int


def deadlock_error(waits: Mapping[int, Wait]) -> PlanError:
    """Name one cycle among the stuck ranks, or the rank that waits for one that has finished."""
    path = [min(waits)]
    while (peer := waits[path[-1]].peer) in waits and peer not in path:
        path.append(peer)
    if peer not in waits:
        stuck = path[-1]
        return PlanError(
            f"deadlock: rank {stuck} waits {waits[stuck].description}, "
            f"but rank {peer} has finished."
        )
    cycle = path[path.index(peer) :]
    ranks = " → ".join(f"rank {rank}" for rank in (*cycle, peer))
    causes = "; ".join(f"rank {rank} waits {waits[rank].description}" for rank in cycle)
    return PlanError(f"deadlock in the wait cycle {ranks}: {causes}.")
