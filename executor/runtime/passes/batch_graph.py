"""Keeps a step's passes apart from the user's batch, and from the autograd graph behind it.

Micro-batches are views of one tensor. Changing one in place would change the batch, and spoil what
autograd saved of the others. The graph behind them can run only once, and does so after all jobs.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from pipeloom.executor.autograd.leaves import leaves_behind
from pipeloom.executor.base.trees import Tree, leaves, map_leaves
from pipeloom.executor.runtime.passes.batches import MicroBatch
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.plan import Plan


class StepBatch:
    """`changed` lasts from step to step, and holds "inputs" or "targets" once they need copies."""

    def __init__(
        self, plan: Plan, rank: int, inputs: Tree, targets: Tree, changed: set[str]
    ) -> None:
        self.micro_batches: Mapping[int, MicroBatch] = {}
        self.cuts: dict[Tensor, Tensor] = {}  # From each new leaf to the tensor that it stands for.
        first, last = plan.stages[0].rank, plan.stages[-1].rank
        of_inputs, of_targets = _trained(inputs), _trained(targets)
        if (
            first != last
            and of_targets
            and set(leaves_behind(of_inputs)) & set(leaves_behind(of_targets))
        ):
            raise InputError(
                "the inputs and the targets both lead back to one trained tensor, but their "
                "gradients arise on different ranks. Detach one of them, or use a schedule that "
                "ends on its first rank, such as ZBV."
            )
        # The tensors whose gradients arise on this rank.
        self.trained = of_inputs * (rank == first) + of_targets * (rank == last)
        self._changed = changed
        self._copies: dict[str, list[Tensor]] = {}

    def begin(self, micro_batches: Mapping[int, MicroBatch], strict: bool) -> None:
        """A strict step copies everything, to see what is changed."""
        self.micro_batches = micro_batches
        self._copies = {part: [] for part in (("inputs", "targets") if strict else self._changed)}

    def inputs(self, micro_batch: int) -> Tree:
        inputs = self.micro_batches[micro_batch].inputs
        return self._separated("inputs", inputs) if self.trained or self._copies else inputs

    def targets(self, micro_batch: int) -> Tree:
        targets = self.micro_batches[micro_batch].targets
        return self._separated("targets", targets) if self.trained or self._copies else targets

    def finish(self) -> None:
        """Hand the gradients of all micro-batches to whatever made the batch."""
        for part, copies in self._copies.items():
            # Inference mode keeps no count of changes.
            if any(copy.is_inference() or copy._version for copy in copies):
                self._changed.add(part)
        cuts = self.cuts.items()
        if reached := [(source, leaf.grad) for leaf, source in cuts if leaf.grad is not None]:
            sources, grads = zip(*reached)
            torch.autograd.backward(sources, grads)

    def _separated(self, part: str, tree: Tree) -> Tree:
        if not self.trained and part not in self._copies:
            return tree
        return map_leaves(Tensor, partial(self._separate, part), tree)

    def _separate(self, part: str, tensor: Tensor) -> Tensor:
        if self.trained and tensor.requires_grad:
            source, tensor = tensor, tensor.detach().requires_grad_()
            self.cuts[tensor] = source
        if part in self._copies:
            tensor = tensor.clone()
            if part not in self._changed:
                self._copies[part].append(tensor)
        return tensor


def _trained(tree: Tree) -> list[Tensor]:
    tensors = leaves(Tensor, tree) if torch.is_grad_enabled() else []
    return [tensor for tensor in tensors if tensor.requires_grad]
