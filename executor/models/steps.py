"""A forward pass as a list of steps, one per op of the cost model, that can stop between any two.

A step maps some tensors to others. In a layer the first of them is the residual stream. A step that
is a collective only starts it; whoever runs the next step waits for it first.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeloom.executor.models.cache import Cache
from pipeloom.executor.models.seeding import Dropout
from pipeloom.executor.parallel.function import Function
from pipeloom.executor.parallel.peers import InFlight, Peers

State = tuple[Tensor, ...]


@dataclass(slots=True)
class Context:
    """What all the steps of one micro-batch's pass share."""

    peers: Peers
    positions: Tensor  # [batch or 1, tokens]
    rotation: tuple[Tensor, Tensor] | None
    visible: Tensor | None  # [batch or 1, 1, tokens, keys]. None: every earlier key is.
    cache: Cache | None
    dropout: Dropout | None
    in_flight: InFlight | None = None

    def wait(self) -> None:
        if self.in_flight is not None:
            self.in_flight.wait()
            self.in_flight = None


class Step(NamedTuple):
    name: str
    run: Callable[..., State]  # Takes the context, then the state's tensors.


class Segment(NamedTuple):
    steps: Sequence[Step]
    # If set, the steps save only their inputs and run again in the backward. It owns their weights.
    recomputed: nn.Module | None = None


def walk(segments: Sequence[Segment], context: Context, state: State) -> Iterator[State]:
    """Run one step at a time, and yield its result. The last may leave a collective in flight."""
    for steps, recomputed in segments:
        inputs = state
        saves = recomputed is None or not torch.is_grad_enabled()
        for step in steps:
            context.wait()
            if saves:
                state = step.run(context, *state)
            else:
                with torch.no_grad():  # Never across a yield: grad mode belongs to the thread.
                    state = step.run(context, *state)
                if step is steps[-1]:
                    state = _redone_in_backward(Segment(steps, recomputed), context, inputs, state)
            yield state


def as_one_step(name: str, steps: Sequence[Step], owner: nn.Module) -> Step:
    """Join steps without collectives into one that saves only its inputs."""

    def run(context: Context, *state: Tensor) -> State:
        for state in walk([Segment(steps, owner)], context, state):  # noqa: B007, B020
            pass
        return state

    return Step(name, run)


def _redone_in_backward(segment: Segment, context: Context, inputs: State, outputs: State) -> State:
    assert segment.recomputed is not None
    # Autograd must visit the segment for its weights' sake, even if no input needs a gradient.
    trains = any(parameter.requires_grad for parameter in segment.recomputed.parameters())
    anchor = torch.empty(0, requires_grad=trains)
    joined: State = _Recomputed.apply(segment.steps, context, outputs, anchor, *inputs)
    return joined


class _Recomputed(Function):
    """Joins outputs that were made without a graph to their inputs.

    Unlike `torch.utils.checkpoint`, it need not be around the forward, which can thus be paused.
    """

    @staticmethod
    def forward(
        ctx: Any,
        steps: Sequence[Step],
        context: Context,
        outputs: State,
        _: Tensor,
        *inputs: Tensor,
    ) -> State:
        ctx.steps, ctx.context = steps, context
        ctx.save_for_backward(*inputs)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        context: Context = ctx.context
        inputs = [saved.detach().requires_grad_(saved.requires_grad) for saved in ctx.saved_tensors]
        state = tuple(inputs)
        for step in ctx.steps:
            with torch.enable_grad():
                state = step.run(context, *state)
            if context.in_flight is not None:
                context.peers.wait_in_backward(context.in_flight)
                context.in_flight = None
        pending = [(output, grad) for output, grad in zip(state, grads) if output.requires_grad]
        if pending:
            torch.autograd.backward(*zip(*pending))
        return None, None, None, None, *(tensor.grad for tensor in inputs)
