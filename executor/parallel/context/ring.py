"""The way that keys and values take round the context-parallel peers.

A peer has two slots, each with one piece. Without a window both go to the next peer at each step,
as in Ring Attention (Liu et al., 2023). A short window needs only the few pieces before each of a
peer's own. Then every piece moves to the slot of the piece after it, so the two go opposite ways.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from torch import Tensor

from pipeloom.executor.parallel.context.peers import ContextPeers


class Ring(NamedTuple):
    peers: ContextPeers
    transfers: int  # The steps after the first, in which a peer attends to its own keys.

    @property
    def _meets_all(self) -> bool:
        return self.transfers == self.peers.size - 1

    @property
    def slot_pairs(self) -> list[tuple[int, int]]:
        """Which slots of queries attend to which slots of keys, at every step."""
        return [*product((0, 1), (0, 1))] if self._meets_all else [(0, 0), (1, 1)]

    def pieces(self, step: int, rank: int) -> tuple[int, int]:
        """Return the pieces whose keys are in a peer's slots."""
        size = self.peers.size
        if self._meets_all:
            return self.peers.pieces_of((rank - step) % size)
        early, late = self.peers.pieces_of(rank)
        return (early - step) % (2 * size), (late - step) % (2 * size)

    def start_move(self, slots: Tensor, step: int, to_step: int) -> Callable[[], Tensor]:
        """Send the two halves of `slots` to where their pieces are at another step.

        Return a function that waits for this peer's. Unlike a send and a receive, an all-to-all
        cannot be posted in the wrong order, and gloo takes it from a GPU too.
        """
        half, rank = len(slots) // 2, self.peers.rank
        sent, received = self._routes(rank, step, to_step), self._routes(rank, to_step, step)

        def in_order(both: Tensor, routes: list[tuple[int, int]]) -> Tensor:
            return both.roll(half, 0) if routes[0] > routes[1] else both

        def rows(routes: list[tuple[int, int]]) -> list[int]:
            peers = [peer for peer, _ in routes]
            return [half * peers.count(peer) for peer in range(self.peers.size)]

        moving = self.peers.start_all_to_all(in_order(slots, sent), rows(sent), rows(received))
        return lambda: in_order(moving.wait(), received)

    def _routes(self, rank: int, step: int, other_step: int) -> list[tuple[int, int]]:
        """Return each slot's peer at the other step, and its piece: the order of the rows sent."""
        peers = range(self.peers.size)
        holders = {piece: peer for peer in peers for piece in self.pieces(other_step, peer)}
        return [(holders[piece], piece) for piece in self.pieces(step, rank)]
