"""The computing of one step: forwards, backwards and their halves, and overlapped pairs."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from pipeloom.executor.autograd.leaves import leaves_behind
from pipeloom.executor.autograd.weight_grads import Deferred, WeightGrads
from pipeloom.executor.base.trees import Layout, Tree, layout_of, leaves
from pipeloom.executor.comm.transport import Wire
from pipeloom.executor.parallel.data.weight_gather import WeightGather
from pipeloom.executor.runtime.gradients.step_gradients import Gradients
from pipeloom.executor.runtime.interpreter import Fetch, Instruction
from pipeloom.executor.runtime.passes.absent_grads import AbsentGrads
from pipeloom.executor.runtime.passes.batch_graph import StepBatch
from pipeloom.executor.runtime.passes.boundaries import Tape
from pipeloom.executor.runtime.passes.loss import LossFunction, StepLoss
from pipeloom.executor.runtime.passes.shapes import ShapeMemory
from pipeloom.executor.runtime.passes.stages import StageRunner
from pipeloom.simulator.plan.actions import Message
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job, Pair


class PairedForward(Protocol):
    """What the built-in model's `pair_with` returns."""

    def under_backward(self, backward_stage: Any) -> AbstractContextManager[object]:
        """Run all chunks but the last under the collectives of the backward inside this."""

    def finish(self) -> Any:
        """Run the last chunk, and return the output or the loss."""


@dataclass(frozen=True)
class Workshop:
    """What a rank's passes use in every step."""

    plan: Plan
    runners: Mapping[int, StageRunner]
    loss_fn: LossFunction
    weight_grads: WeightGrads
    gradients: Gradients
    absent: AbsentGrads
    gather: WeightGather


class Passes:
    """The interpreter's worker, for one step.

    With `wire`, it checks that its outputs survive scattering. With `finds_leaves`, it tells
    `Gradients` of every leaf that a forward reaches.
    """

    def __init__(
        self,
        shop: Workshop,
        program: Sequence[Instruction],
        batch: StepBatch,
        shapes: ShapeMemory,
        loss: StepLoss,
        wire: Wire | None,
        finds_leaves: bool,
    ) -> None:
        self._shop = shop
        self._batch = batch
        self._micro_batches = batch.micro_batches
        self._shapes = shapes
        self._loss = loss
        self._wire = wire
        self._finds_leaves = finds_leaves
        self._is_plain_loss = not (finds_leaves or shop.gather.pending)
        self._logits: list[Tensor] = []  # The built-in model's output, until its leaves are found.
        self._last_stage = len(shop.plan.stages) - 1
        self._final_jobs = {job.stage: job for job in program if isinstance(job, Job)}
        # All three are by stage and micro-batch.
        self._tapes: dict[tuple[int, int], Tape] = {}
        self._deferred: dict[tuple[int, int], list[Deferred]] = {}
        self._paired: dict[tuple[int, int], PairedForward] = {}
        self._unfetched: Tree = None  # A pair's input, if its backward ran no forward chunk.
        shop.absent.begin_step(shapes.strict)

    def layout(self, message: Message) -> Layout:
        if message.direction == "F":
            return self._shapes.layout(message)
        return self._tapes[message.target_stage, message.micro_batch].grad_layout

    def run(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        if job.kind == "F":
            return self._forward(job, received)
        stage, kind, micro_batch = job
        gradients, weight_grads = self._shop.gradients, self._shop.weight_grads
        deferred = self._deferred.pop((stage, micro_batch)) if kind == "W" else None
        if kind == "I":
            weight_grads.kept = self._deferred[stage, micro_batch] = []
        weight_grads.in_step = True
        work = (
            partial(self._backward, job, received, fetch)
            if deferred is None
            else partial(self._run_deferred, deferred)
        )
        try:
            if job != self._final_jobs[stage]:
                return work()
            with gradients.final_job(stage, deferred):
                return work()
        finally:
            weight_grads.kept, weight_grads.in_step = None, False

    def finish(self) -> None:
        self._shop.absent.end_step()
        self._shop.gather.wait()
        self._batch.finish()

    def _forward(self, job: Job, received: Tree) -> Tree:
        stage, _, micro_batch = job
        runner = self._shop.runners[stage]
        if paired := self._paired.pop((stage, micro_batch), None):
            self._unfetched = received
            output, self._unfetched = paired.finish(), None
        else:
            inputs, gather = self._enter(job, received), self._shop.gather
            loss_fn, targets = None, None
            if stage == self._last_stage:
                loss_fn = self._shop.loss_fn if self._is_plain_loss else self._apply_loss
                targets = self._batch.targets(micro_batch)
            if gather.pending:
                with gather.under_forward(runner.module):
                    output = runner.forward(inputs, micro_batch, loss_fn, targets)
            else:
                output = runner.forward(inputs, micro_batch, loss_fn, targets)
        tape = self._tapes[stage, micro_batch]
        if self._shapes.strict or runner.needs_copies:
            runner.needs_copies |= tape.needed_copies()
        if not torch.is_grad_enabled():
            del self._tapes[stage, micro_batch]
        if stage == self._last_stage:
            output, seed = self._loss.add(output, self._micro_batches[micro_batch].weight)
        if self._finds_leaves:
            self._find_leaves(stage, tape, output)
        if stage == self._last_stage:
            tape.end_in_loss(output, seed)
            return None
        tape.end_in(output)
        if stage + 1 not in self._shop.runners:
            self._shapes.note(Message(stage, "F", micro_batch), layout_of(output))
            if self._wire:
                self._wire.check_replicated(output)
        return output

    def _find_leaves(self, stage: int, tape: Tape, output: Tree) -> None:
        """The built-in model reaches only its own parameters, so its graph is not walked."""
        logits, self._logits = self._logits, []
        if logits or not self._is_built_in(stage):
            inlets, cuts = set(tape.inlets), self._batch.cuts
            found = leaves_behind(leaves(Tensor, output), stops=logits)
            self._shop.gradients.outside.add(
                leaf for leaf in found if leaf not in inlets and leaf not in cuts
            )

    def _is_built_in(self, stage: int) -> bool:
        return hasattr(self._shop.runners[stage].module, "recomputes")

    def _enter(self, forward: Job, received: Tree) -> Tree:
        stage, _, micro_batch = forward
        tape = self._tapes[stage, micro_batch] = Tape()
        if stage == 0:
            return self._batch.inputs(micro_batch)
        if self._shapes.strict and stage - 1 not in self._shop.runners:
            self._shapes.note(Message(stage - 1, "F", micro_batch), layout_of(received))
        return tape.enter(received, self._shapes.strict or self._shop.runners[stage].needs_copies)

    def _apply_loss(self, output: Tree, targets: Tree) -> Any:
        if self._shop.gather.pending:  # The loss may use any stage's weights.
            self._shop.gather.wait()
        if self._finds_leaves and self._is_built_in(self._last_stage):
            self._logits = leaves(Tensor, output)
        return self._shop.loss_fn(output, targets)

    def _backward(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        """Within a rank, gradients pass as a list that has None for an absent one."""
        shop, (stage, _, micro_batch) = self._shop, job
        tape, grads = self._tapes.pop((stage, micro_batch)), received
        if stage != self._last_stage and stage + 1 not in shop.runners:
            grads = shop.absent.restore(stage + 1, micro_batch, received)
        pair = shop.plan.pairs.get(job)
        if pair and pair.forward.micro_batch in self._micro_batches and tape.has_backward:
            with self._overlap(pair, fetch):
                input_grads = tape.backward(grads)
        else:
            input_grads = tape.backward(grads)
        shop.gradients.unshare_new_grads(stage)
        if stage == 0 or stage - 1 in shop.runners:
            return input_grads
        message = shop.absent.message(stage, micro_batch, input_grads, tape.inlets)
        if self._wire:
            self._wire.check_replicated(message)
        return message

    def _run_deferred(self, deferred: list[Deferred]) -> None:
        deferred.reverse()
        with torch.no_grad():
            while deferred:  # Each layer's tensors go as soon as it is done.
                self._shop.weight_grads.run(deferred.pop())

    def _overlap(self, pair: Pair, fetch: Fetch) -> AbstractContextManager[object]:
        stage, _, micro_batch = pair.forward

        def fetch_input() -> Tree:
            in_backward = (stage, micro_batch) in self._paired
            received = fetch(pair.forward) if in_backward else self._unfetched
            with torch.enable_grad():
                return self._enter(pair.forward, received)

        def apply_loss(output: Tree) -> Any:
            return self._apply_loss(output, self._batch.targets(micro_batch))

        then = apply_loss if stage == self._last_stage else None
        module: Any = self._shop.runners[stage].module
        if self._shop.gather.pending:
            self._shop.gather.wait_for(module)
        paired: PairedForward = module.pair_with(pair, fetch_input, then=then)
        self._paired[stage, micro_batch] = paired
        return paired.under_backward(self._shop.runners[pair.backward.stage].module)
