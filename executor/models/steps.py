"""A forward pass as a list of steps, one per op of the cost model, that can stop between any two.

A step maps some tensors to others. In a layer the first of them is the residual stream. A step that
is a collective only starts it; whoever runs the next step waits for it first.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.function import Function
from pipeloom.executor.models.compiled_steps import Fusable, run_fused
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.remade_input import remaking

_AS_USUAL: AbstractContextManager[object] = nullcontext()


class Step(NamedTuple):
    name: str
    run: Callable[..., State]  # Takes the context, then the state's tensors.


class Segment(NamedTuple):
    steps: Sequence[Step]
    # If set, the steps save only their inputs and run again in the backward. It owns their weights.
    recomputed: nn.Module | None = None
    # If set, the second input is this norm of the first, and is made again in place of being saved.
    norm: nn.Module | None = None


def with_inputs(change: Callable[..., State], steps: Sequence[Step]) -> list[Step]:
    """Return the steps, with the first of them starting from `change(*state)`."""
    name, run = steps[0]
    return [Step(name, lambda context, *state: run(context, *change(*state))), *steps[1:]]


def walk(
    segments: Sequence[Segment], context: Context, state: State, cuts: Collection[int] = ()
) -> Iterator[State]:
    """Run one step at a time, and yield its result. The last may leave a collective in flight.

    Steps that are compiled together all run with the last of them, but never across one of the
    `cuts`, which count the steps before them.
    """
    for steps, recomputed, norm in _fuse(segments, context, cuts) if context.compiles else segments:
        saves = recomputed is None or not torch.is_grad_enabled()
        inputs = () if saves else state
        # Neither these hooks nor a grad mode last across a yield: they belong to the thread.
        saving = remaking(norm, *state) if norm and torch.is_grad_enabled() else _AS_USUAL
        for step in steps:
            context.wait()
            if not saves:
                with torch.no_grad():
                    state = step.run(context, *state)
                if step is steps[-1]:
                    with saving:
                        state = _redone(Segment(steps, recomputed), context, inputs, state)
            elif norm:
                with saving:
                    state = step.run(context, *state)
            else:
                state = step.run(context, *state)
            yield state


def run_all(segments: Sequence[Segment], context: Context, state: State) -> State:
    return deque(walk(segments, context, state), maxlen=1)[0]


def announcing_start(block: int, segments: Sequence[Segment]) -> list[Segment]:
    """Return a block's segments, whose first step calls `Context.starts_block`.

    That step is fused with no other, since the block before gives up its weights there.
    """
    first, *others = segments[0].steps

    def run(context: Context, *state: Tensor) -> State:
        if context.starts_block is not None:
            context.starts_block(block, state)
        if context.compiles and isinstance(first.run, Fusable) and first.run.fuses(context):
            return run_fused([first.run], context, *state)
        return first.run(context, *state)

    return [segments[0]._replace(steps=[first._replace(run=run), *others]), *segments[1:]]


def _fuse(
    segments: Sequence[Segment], context: Context, cuts: Collection[int]
) -> Iterator[Segment]:
    """Yield the same steps, with each run of fusable ones as idle steps and one compiled step."""
    done = count()
    for (recomputed, norm), alike in groupby(segments, lambda own: (own.recomputed, own.norm)):
        steps: list[Step] = []
        parts: list[Fusable] = []
        for name, run in (step for segment in alike for step in segment.steps):
            if next(done) in cuts:
                parts = []
            if not (isinstance(run, Fusable) and run.fuses(context)):
                steps.append(Step(name, run))
                parts = []
                continue
            if parts:
                steps[-1] = steps[-1]._replace(run=lambda _, *state: state)
            parts = [*parts, run]
            steps.append(Step(name, partial(run_fused, parts)))
        yield Segment(steps, recomputed, norm)


def _redone(segment: Segment, context: Context, inputs: State, outputs: State) -> State:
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
