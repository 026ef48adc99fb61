"""Tells the previous stage's rank which of a stage's inputs got no gradient.

That rank has posted its receive already, so zeros travel in their place. Taken as a gradient, they
would leave zeros in parameters where one process leaves None, and an optimizer would decay those.

Flags go from host to host with every gradient of a strict step, and with every one of several
tensors. A lone tensor goes without them until its stage has once left it unused.
"""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.base.trees import Tree
from pipeloom.executor.comm.groups import AxisGroup
from pipeloom.executor.comm.host_flags import receive_flags, send_flags
from pipeloom.executor.runtime.passes.boundaries import as_tree
from pipeloom.simulator.plan.plan import Plan


class AbsentGrads:
    """A boundary is named here by the stage after it, which sends the gradient."""

    def __init__(self, plan: Plan, pipeline: AxisGroup) -> None:
        self.unannounced = 0  # Gradients that were absent without flags. Each forces a strict step.
        self._pipeline = pipeline
        self._placement = plan.placement
        self._seen: set[int] = set()  # Boundaries at which this rank had no gradient to send.
        self._agreed: set[int] = set()  # Those that both ends know of.
        self._flagged: set[int] = set()  # In this step.
        self._sends: list[dist.Work] = []

    def begin_step(self, strict: bool) -> None:
        self._flagged = set(range(len(self._placement)) if strict else self._agreed)

    def message(
        self,
        stage: int,
        micro_batch: int,
        grads: Sequence[Tensor | None],
        input_leaves: Sequence[Tensor],
    ) -> Tree:
        """Return what to send for the gradients of a stage's `input_leaves`."""
        if len(grads) == 1 and grads[0] is not None and stage not in self._flagged:
            return grads[0]
        self._announce(stage, micro_batch, grads)
        return as_tree(
            [i.new_zeros(i.shape) if g is None else g for i, g in zip(input_leaves, grads)]
        )

    def restore(self, stage: int, micro_batch: int, message: Tree) -> Sequence[Tensor | None]:
        """Return what `stage` has sent, with None for the zeros that stand for no gradient."""
        if type(message) is not list and stage not in self._flagged:
            return [message]
        grads = message if type(message) is list else [message]
        if not self._has_flags(stage, len(grads)):
            return grads
        peer, topic = self._placement[stage], self._topic(stage, micro_batch)
        seen, *present = receive_flags(1 + len(grads), self._pipeline, peer, topic)
        if seen:
            self._agreed.add(stage)
        return [grad if is_present else None for grad, is_present in zip(grads, present)]

    def end_step(self) -> None:
        while self._sends:
            self._sends.pop().wait()

    def _announce(self, stage: int, micro_batch: int, grads: Sequence[Tensor | None]) -> None:
        present = [grad is not None for grad in grads]
        if not all(present):
            self._seen.add(stage)
        if not self._has_flags(stage, len(grads)):
            self.unannounced += not all(present)
            return
        if stage in self._seen:
            self._agreed.add(stage)
        flags, peer = [stage in self._seen, *present], self._placement[stage - 1]
        self._sends.append(send_flags(flags, self._pipeline, peer, self._topic(stage, micro_batch)))

    def _has_flags(self, stage: int, tensors: int) -> bool:
        return tensors > 1 or (tensors == 1 and stage in self._flagged)

    def _topic(self, stage: int, micro_batch: int) -> int:
        """Two stages may take their backwards in different orders. Topic 0 is the ties'."""
        return micro_batch * len(self._placement) + stage
