"""Differentiable collectives, where a tensor changes from partial or sharded to whole, or back."""

from typing import Any

from torch import Tensor

from pipeloom.executor.autograd.function import Function
from pipeloom.executor.parallel.tensor.peers import InFlight, Peers


def start_sum(partial: Tensor, peers: Peers) -> InFlight:
    """Start adding up the peers' partial results, which may overwrite `partial`."""
    started = peers.start_reduce(partial)
    if not peers.sequence_parallel:
        return started
    return InFlight(_ToShard.apply(partial, (started.result,), peers), started.work)


def summed(partial: Tensor, peers: Peers) -> Tensor:
    return start_sum(partial, peers).wait().contiguous()


def split_sequence(whole: Tensor, peers: Peers) -> Tensor:
    """Return this peer's shard of a tensor that all of them hold."""
    shard: Tensor = _ToShard.apply(whole, (peers.own_tokens(whole.detach()).clone(),), peers)
    return shard


def gather_sequence(shard: Tensor, peers: Peers) -> Tensor:
    """Return the whole sequence, for work that every peer repeats."""
    whole: Tensor = _ToWhole.apply(shard, peers)
    return whole


class _ToShard(Function):
    """Ties a ready-made shard to its source, whose gradient is every peer's put together.

    The shard comes in a tuple, so that autograd takes it for an output only.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, shard: tuple[Tensor], peers: Peers) -> Tensor:
        ctx.peers = peers
        return shard[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        peers: Peers = ctx.peers
        return peers.wait_in_backward(peers.start_gather(grad)), None, None


class _ToWhole(Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.start_gather(shard).wait().contiguous().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.peers.own_tokens(grad), None
