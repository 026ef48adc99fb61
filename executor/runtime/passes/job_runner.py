"""The computing of one step: forwards, backwards and their halves, and overlapped pairs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from pipeloom.executor.autograd.leaves import leaves_behind
from pipeloom.executor.autograd.weight_grads import Deferred
from pipeloom.executor.base.trees import Layout, Tree, layout_of, leaves
from pipeloom.executor.comm.transport import Wire
from pipeloom.executor.parallel.fsdp.marks import is_gathered
from pipeloom.executor.runtime.interpreter import Fetch
from pipeloom.executor.runtime.passes.batch_graph import StepBatch
from pipeloom.executor.runtime.passes.boundaries import StageGraph
from pipeloom.executor.runtime.passes.loss import StepLoss
from pipeloom.executor.runtime.passes.shapes import ShapeMemory
from pipeloom.executor.runtime.program import Instruction
from pipeloom.executor.runtime.rank_state import RankState
from pipeloom.simulator.plan.actions import Message
from pipeloom.simulator.schedules.jobs import Job, Pair


class PairedForward(Protocol):
    """What the built-in model's `pair_with` returns."""

    def under_backward(self, backward_stage: Any) -> AbstractContextManager[object]:
        """Run all chunks but the last under the collectives of the backward inside this."""

    def finish(self) -> Any:
        """Run the last chunk, and return the output or the loss."""


class JobRunner:
    """The interpreter's worker, for one step.

    With `wire`, it checks that its outputs survive scattering. With `finds_leaves`, it tells
    `OutsideLeaves` of every leaf that a forward reaches.
    """

    def __init__(
        self,
        state: RankState,
        program: Sequence[Instruction],
        batch: StepBatch,
        shapes: ShapeMemory,
        loss: StepLoss,
        wire: Wire | None,
        finds_leaves: bool,
    ) -> None:
        self._state = state
        self._batch = batch
        self._micro_batches = batch.micro_batches
        self._shapes = shapes
        self._loss = loss
        self._wire = wire
        self._finds_leaves = finds_leaves
        self._is_plain_loss = not (finds_leaves or state.gather.pending)
        self._logits: list[Tensor] = []  # The built-in model's output, until its leaves are found.
        self._last_stage = len(state.plan.stages) - 1
        self._final_jobs = {job.stage: job for job in program if type(job) is Job}
        # All three are by stage and micro-batch.
        self._graphs: dict[tuple[int, int], StageGraph] = {}
        self._deferred: dict[tuple[int, int], list[Deferred]] = {}
        self._paired: dict[tuple[int, int], PairedForward] = {}
        self._unfetched: Tree = None  # A pair's input, if its backward ran no forward chunk.
        state.absent.begin_step(shapes.strict)

    def layout(self, message: Message) -> Layout:
        if message.direction == "F":
            return self._shapes.layout(message)
        return self._graphs[message.target_stage, message.micro_batch].grad_layout

    def run(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        sharded = self._state.sharded
        if not sharded.units:
            return self._run(job, received, fetch)
        sharded.wait_for_first_block(job)
        output = self._run(job, received, fetch)
        if not sharded.reduces_in(job):
            sharded.end_job(job)
        return output

    def _run(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        if job.kind == "F":
            return self._forward(job, received)
        stage, kind, micro_batch = job
        weight_grads = self._state.weight_grads
        deferred = self._deferred.pop((stage, micro_batch)) if kind == "W" else None
        if kind == "I":
            weight_grads.kept = self._deferred[stage, micro_batch] = []
        weight_grads.in_step = True
        work = (
            partial(self._backward, job, received, fetch)
            if deferred is None
            else partial(self._run_deferred, job, deferred)
        )
        try:
            if job != self._final_jobs[stage]:
                return work()
            with self._state.reducer.final_job(stage, deferred):
                return work()
        finally:
            weight_grads.kept, weight_grads.in_step = None, False

    def finish(self) -> None:
        self._state.absent.end_step()
        self._state.gather.wait()
        self._batch.finish()

    def _forward(self, job: Job, received: Tree) -> Tree:
        stage, _, micro_batch = job
        runner = self._state.runners[stage]
        if paired := self._paired.pop((stage, micro_batch), None):
            self._unfetched = received
            output, self._unfetched = paired.finish(), None
        else:
            inputs, gather = self._enter(job, received), self._state.gather
            loss_fn, targets, positions = None, None, self._micro_batches[micro_batch].positions
            if stage == self._last_stage:
                loss_fn = self._state.loss_fn if self._is_plain_loss else self._apply_loss
                targets = self._batch.targets(micro_batch)
            if gather.pending:
                with gather.under_forward(runner.module):
                    output = runner.forward(inputs, micro_batch, loss_fn, targets, positions)
            else:
                output = runner.forward(inputs, micro_batch, loss_fn, targets, positions)
        graph = self._graphs[stage, micro_batch]
        if self._shapes.strict or runner.needs_copies:
            runner.needs_copies |= graph.needed_copies()
        if not torch.is_grad_enabled():
            del self._graphs[stage, micro_batch]
        if stage == self._last_stage:
            output, seed = self._loss.add(output, self._micro_batches[micro_batch].weight)
        if self._finds_leaves:
            self._find_leaves(stage, graph, output)
        if stage == self._last_stage:
            graph.end_in_loss(output, seed)
            return None
        graph.end_in(output)
        if stage + 1 not in self._state.runners:
            self._shapes.note(Message(stage, "F", micro_batch), layout_of(output))
            if self._wire:
                self._wire.check_replicated(output)
        return output

    def _find_leaves(self, stage: int, graph: StageGraph, output: Tree) -> None:
        """The built-in model reaches only its own parameters, so its graph is not walked."""
        logits, self._logits = self._logits, []
        if logits or not self._is_built_in(stage):
            input_leaves, cuts = set(graph.input_leaves), self._batch.cuts
            found = leaves_behind(leaves(Tensor, output), stops=logits)
            self._state.outside.add(
                leaf
                for leaf in found
                if leaf not in input_leaves and leaf not in cuts and not is_gathered(leaf)
            )

    def _is_built_in(self, stage: int) -> bool:
        return hasattr(self._state.runners[stage].module, "recomputes")

    def _enter(self, forward: Job, received: Tree) -> Tree:
        stage, _, micro_batch = forward
        graph = self._graphs[stage, micro_batch] = StageGraph()
        if stage == 0:
            return self._batch.inputs(micro_batch)
        if self._shapes.strict and stage - 1 not in self._state.runners:
            self._shapes.note(Message(stage - 1, "F", micro_batch), layout_of(received))
        return graph.enter(received, self._shapes.strict or self._state.runners[stage].needs_copies)

    def _apply_loss(self, output: Tree, targets: Tree) -> Any:
        if self._state.gather.pending:  # The loss may use any stage's weights.
            self._state.gather.wait()
        if self._finds_leaves and self._is_built_in(self._last_stage):
            self._logits = leaves(Tensor, output)
        return self._state.loss_fn(output, targets)

    def _backward(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        """Within a rank, gradients pass as a list that has None for an absent one."""
        state, (stage, _, micro_batch) = self._state, job
        graph, grads = self._graphs.pop((stage, micro_batch)), received
        if stage != self._last_stage and stage + 1 not in state.runners:
            grads = state.absent.restore(stage + 1, micro_batch, received)
        # Replicas that differ in their pairs would gather weights in different orders.
        pair = state.plan.pairs.get(job) if state.sharded.is_even else None
        if pair and pair.forward.micro_batch in self._micro_batches and graph.has_backward:
            with self._overlap(pair, fetch):
                input_grads = graph.backward(grads)
        else:
            input_grads = graph.backward(grads)
        state.gradients.unshare_new_grads(stage)
        if stage == 0 or stage - 1 in state.runners:
            return input_grads
        message = state.absent.message(stage, micro_batch, input_grads, graph.input_leaves)
        if self._wire:
            self._wire.check_replicated(message)
        return message

    def _run_deferred(self, job: Job, deferred: list[Deferred]) -> None:
        sharded = self._state.sharded
        deferred.reverse()
        torch._C._set_grad_enabled(False)  # `no_grad` would add a dozen calls to each W.
        try:
            while deferred:  # Each layer's tensors go as soon as it is done.
                if sharded.units:
                    sharded.before_weight_grad(job, deferred[-1].parameters)
                self._state.weight_grads.run(deferred.pop())
        finally:
            torch._C._set_grad_enabled(True)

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
        module: Any = self._state.runners[stage].module
        if self._state.gather.pending:
            self._state.gather.wait_for(module)
        self._state.sharded.wait_for_first_block(pair.forward)
        positions = self._micro_batches[micro_batch].positions
        paired: PairedForward = module.pair_with(pair, fetch_input, then, positions)
        self._paired[stage, micro_batch] = paired
        return paired.under_backward(self._state.runners[pair.backward.stage].module)
