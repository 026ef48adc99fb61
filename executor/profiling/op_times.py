"""Times a stage op by op. The times are only shares: a graph cut at every op runs slower."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor

from pipeloom.executor.autograd.weight_grads import Deferred, WeightGrads
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.stage import TransformerStage
from pipeloom.executor.models.steps import Step
from pipeloom.executor.runtime.recording import Recording


def time_ops(
    stage: TransformerStage, inputs: Tensor, loss: Callable[[Tensor], Tensor] | None
) -> dict[str, float]:
    """Return the microseconds that one pass spends in the ops of each name."""
    steps = list(stage.steps)
    if loss is not None:
        steps.append(Step("loss", lambda _, logits: (loss(logits),)))
    return time_steps(stage, steps, stage.make_context(inputs), (inputs,))


def time_steps(
    stage: TransformerStage, steps: Iterable[Step], context: Context, state: State
) -> dict[str, float]:
    recording = Recording(state[0].device, may_serialize=True)
    tape = []
    for step in steps:
        given = tuple(each.detach().requires_grad_(each.is_floating_point()) for each in state)
        with recording.during("closing", step.name):
            state = step.run(context, *given)
        tape.append((step.name, given, state))
    grads: list[Tensor | None] = [torch.randn_like(each) for each in state]
    while tape:
        name, given, made = tape.pop()
        outputs, seeds = zip(*(pair for pair in zip(made, grads) if pair[1] is not None))
        with _deferring(stage) as deferred, recording.during("closing", f"{name}_grad"):
            torch.autograd.backward(outputs, seeds)
        with torch.no_grad(), recording.during("closing", f"{name}_weight_grad"):
            for each in deferred:
                each.work()
        grads = [each.grad for each in given]
    times_us: defaultdict[str, float] = defaultdict(float)
    for mark, following in pairwise(recording.marks()):
        if mark.state == "closing":
            times_us[mark.subject.description] += 1e3 * (following.time_ms - mark.time_ms)
    return dict(times_us)


@contextmanager
def _deferring(stage: TransformerStage) -> Iterator[list[Deferred]]:
    """Keep the weight gradients back, as an I job does."""
    owners = (getattr(layer, "weight_grads", None) for layer in stage.modules())
    shared = next(owner for owner in owners if isinstance(owner, WeightGrads))
    shared.in_step, shared.kept = True, []
    try:
        yield shared.kept
    finally:
        shared.in_step, shared.kept = False, None
