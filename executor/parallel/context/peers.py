"""The context-parallel peers, and which tokens each of them holds.

A sequence is cut into 2 × cp pieces. Peer i holds the i-th from the start and the i-th from the
end, so that under a causal mask all peers have the same work.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.comm.collective_log import CollectiveLog
from pipeloom.executor.parallel.tensor.peers import InFlight
from pipeloom.simulator.base.errors import InputError


class ContextPeers(NamedTuple):
    """Without a group, a peer gets back what it sends. That does for timing its ops."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None
    log: CollectiveLog | None = None

    def pieces_of(self, rank: int) -> tuple[int, int]:
        return rank, 2 * self.size - 1 - rank

    def share(self, tokens: int) -> int:
        """Return how many of a sequence's tokens a peer holds."""
        if self.size > 1 and tokens % (2 * self.size):
            raise InputError(
                f"cp {self.size} needs {2 * self.size} to divide the sequence length, {tokens}. "
                f"Pad the sequence to a multiple of {2 * self.size}.",
                "cp",
            )
        return tokens // self.size

    def own_tokens(self, whole: Tensor, dim: int = 1) -> Tensor:
        if self.size == 1:
            return whole
        pieces = whole.split(self.share(whole.size(dim)) // 2, dim)
        return torch.cat([pieces[piece] for piece in self.pieces_of(self.rank)], dim)

    def own_targets(self, targets: Tensor) -> Tensor:
        if targets.ndim < 2:
            raise InputError(
                f"under cp, each target is [batch, tokens, ...], not {list(targets.shape)}.", "cp"
            )
        return self.own_tokens(targets)

    def start_all_to_all(
        self, sent: Tensor, sent_rows: list[int] | None = None, rows: list[int] | None = None
    ) -> InFlight:
        """Trade equally many rows with each peer, or a ring's. The result is outside autograd."""
        sent = sent.detach().contiguous()
        if self.group is None:
            return InFlight(sent, None)
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(received, sent, rows, sent_rows, self.group, async_op=True)
        name = "cp_all_to_all" if rows is None else "cp_ring"
        return InFlight(received, self.log.watch(name, work) if self.log else work)

    def __deepcopy__(self, memo: object) -> "ContextPeers":
        """A copy of a stage talks to the same peers."""
        return self
