"""An expert layer's ends under tensor parallelism, where every peer holds the whole sequence.

Either each peer routes a run of the tokens, and the runs are gathered afterwards; or all route
every token through their own part of each expert, and the results are summed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.autograd.function import Function
from pipeloom.executor.parallel.tensor.peers import InFlight, Peers


def own_run(whole: Tensor, peers: Peers) -> Tensor:
    """Return this peer's tokens of [batch, tokens, hidden]. The last peers may have fewer."""
    run: Tensor = _Entered.apply(whole, partial(run_of, peers=peers), _start_gather, peers)
    return run


def with_summed_grad(whole: Tensor, peers: Peers) -> Tensor:
    same: Tensor = _Entered.apply(whole, Tensor.detach, _start_sum, peers)
    return same


def start_gather(run: Tensor, tokens: int, peers: Peers) -> InFlight:
    """Undo `own_run`."""
    started = _start_gather(run.detach(), tokens, peers)
    return InFlight(_Gathered.apply(run, (started.result,), peers), started.work)


def run_of(whole: Tensor, peers: Peers) -> Tensor:
    each = -(-whole.size(1) // peers.size)
    run = whole[:, peers.rank * each : (peers.rank + 1) * each]
    return run.clone(memory_format=torch.contiguous_format)


def _start_gather(run: Tensor, tokens: int, peers: Peers) -> InFlight:
    missing = -(-tokens // peers.size) - run.size(1)
    whole, work = peers.start_gather(functional.pad(run, (0, 0, 0, missing)) if missing else run)
    return InFlight(whole[:, :tokens], work)


def _start_sum(grad: Tensor, _: int, peers: Peers) -> InFlight:
    return peers.start_reduce(grad.clone(memory_format=torch.contiguous_format))


class _Entered(Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, take: Any, start_grad: Any, peers: Peers) -> Tensor:
        ctx.start_grad, ctx.tokens, ctx.peers = start_grad, whole.size(1), peers
        taken: Tensor = take(whole)
        return taken

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        started = ctx.start_grad(grad, ctx.tokens, ctx.peers)
        return ctx.peers.wait_in_backward(started), None, None, None


class _Gathered(Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, whole: tuple[Tensor], peers: Peers) -> Tensor:
        ctx.peers = peers
        return whole[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return run_of(grad, ctx.peers), None, None
