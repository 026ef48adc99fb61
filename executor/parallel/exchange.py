"""A collective whose gradient is another, as both experts and context-parallel peers start."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pipeloom.executor.autograd.function import Function, once_differentiable
from pipeloom.executor.parallel.tensor.peers import InFlight, Peers

Start = Callable[[Tensor], InFlight]


def start_exchange(sent: Tensor, there: Start, back: Start, pauses: Peers) -> InFlight:
    """Start a collective whose gradient is `back`. A pair takes its turn through `pauses`."""
    started = there(sent.detach())
    return InFlight(_Exchanged.apply(sent, (started.result,), back, pauses), started.work)


class _Exchanged(Function):
    """The result comes in a tuple, so that autograd takes it for an output only."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, result: tuple[Tensor], back: Start, pauses: Peers) -> Tensor:
        ctx.back, ctx.pauses = back, pauses
        return result[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.pauses.wait_in_backward(ctx.back(grad)), None, None, None
