"""Joins neighbouring steps into one compiled function, which all layers and micro-batches share.

Collectives and linear layers stay outside. The first must start and end where the plan says. The
second are one library call each, and their own backward leaves the weight gradient to the W job.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn

from pipeloom.executor.autograd.weight_grads import grad_dtype
from pipeloom.executor.base.compilation import compiled
from pipeloom.executor.models.context import Context, State

Operands = tuple[Any, ...]


@dataclass(frozen=True)
class Fusable:
    """A step's work as `function(*operands(context), *state)`.

    Layers share the function. What differs between them or between passes, such as weights and
    dropout masks, is an operand. `fuses` is false for a pass that would compile again and again.
    """

    function: Callable[..., State]
    operands: Callable[[Context], Operands] = lambda _: ()
    fuses: Callable[[Context], bool] = lambda _: True

    def __call__(self, context: Context, *state: Tensor) -> State:
        return self.function(*self.operands(context), *state)


def run_fused(parts: Sequence[Fusable], context: Context, *state: Tensor) -> State:
    chain = _compiled_chain(tuple(part.function for part in parts))
    return chain([[*map(_traceable, part.operands(context))] for part in parts], state)


def _traceable(operand: object) -> object:
    """torch cannot trace a 16-bit parameter with an fp32 gradient. These are only vectors."""
    if isinstance(operand, nn.Parameter) and grad_dtype(operand) != operand.dtype:
        return operand.clone()
    return operand


@cache
def _compiled_chain(functions: tuple[Callable[..., State], ...]) -> Callable[..., State]:
    def chain(operands: list[Operands], state: State) -> State:
        for function, own in zip(functions, operands):
            state = function(*own, *state)
        return state

    # torch files graphs and the shapes that it has seen under the code. With one code for all
    # chains, a call would try every chain's graphs, and all shapes would count as changing.
    name = "+".join(function.__name__.strip("_") for function in functions)
    chain.__code__ = chain.__code__.replace(co_name=name)
    return compiled(chain)
