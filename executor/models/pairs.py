"""Runs a forward in the chunks that a plan's cuts give, under another micro-batch's backward.

Autograd cannot be stepped from outside. So the backward runs as usual, and each time it has started
a collective it calls back. At a cut, the forward runs its next chunk before the backward waits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeloom.executor.models.steps import walk
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.plan.cuts import as_paired
from pipeloom.simulator.schedules.jobs import Kind, Pair
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup

if TYPE_CHECKING:
    from pipeloom.executor.models.stage import TransformerStage


class PairedForward:
    def __init__(
        self,
        stage: "TransformerStage",
        pair: Pair,
        fetch: Callable[[], Tensor],
        then: Callable[[Tensor], Any] | None,
        positions: Tensor | None,
    ) -> None:
        self._pair = pair
        self._results: list[Any] = []
        self._ops = _ops(stage, pair, fetch, then, positions, self._results)
        self._issued = 0

    @contextmanager
    def under_backward(self, backward_stage: "TransformerStage") -> Iterator[None]:
        """Run every chunk but the last inside the backward that runs in this block.

        A backward that ends early, at frozen layers, leaves its chunks to `finish`.
        """
        backward, cuts = self._pair.backward, self._pair.cuts
        pauses = iter(_pauses(backward_stage.setup, backward_stage.stage, backward.kind))
        forward_cut_at = dict(zip(cuts.backward, cuts.forward))

        def pause() -> None:
            if (cut := forward_cut_at.get(next(pauses))) is not None:
                self._issue(cut - self._issued)
                self._issued = cut

        backward_stage.peers.pause = pause
        backward_stage.peers.pair_hides = as_paired(backward_stage.setup).tp_overlap == "none"
        try:
            # On CUDA, autograd's own thread would have none of this thread's settings.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            backward_stage.peers.pause = None

    def finish(self) -> Any:
        """Run the last chunk. Return the stage's output, or what `then` made of it."""
        self._issue(None)
        return self._results.pop()

    def _issue(self, count: int | None) -> None:
        with torch.enable_grad():
            for _ in islice(self._ops, count):
                pass


def _ops(
    stage: "TransformerStage",
    pair: Pair,
    fetch: Callable[[], Tensor],
    then: Callable[[Tensor], Any] | None,
    positions: Tensor | None,
    results: list[Any],
) -> Iterator[None]:
    """Yield after each op. The input is not asked for until the first of them."""
    state: tuple[Tensor, ...] = (fetch(),)
    micro_batch, packed = pair.forward.micro_batch, positions is not None
    context = stage.make_context(state[0], micro_batch, positions, packed=packed)
    for state in walk(stage.segments, context, state, pair.cuts.forward):  # noqa: B007, B020
        yield
    output = stage.output(context, state)
    results.append(output if then is None else then(output))


@lru_cache(maxsize=256)
def _pauses(setup: Setup, stage: Stage, kind: Kind) -> tuple[int, ...]:
    """Return the index that follows each of the backward's collectives."""
    ops = stage_ops(as_paired(setup), stage, kind)
    return tuple(index + 1 for index, op in enumerate(ops) if op.collective)
