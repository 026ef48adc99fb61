"""One training or evaluation step on a rank, from its batch to the loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipeloom.executor.base.packed import inputs_to_device
from pipeloom.executor.base.trees import Tree, map_leaves, to_device
from pipeloom.executor.comm.collectives import largest_of_all
from pipeloom.executor.comm.transport import Transport, Wire
from pipeloom.executor.parallel.context.peers import ContextPeers
from pipeloom.executor.parallel.expert.peers import joins_replicas
from pipeloom.executor.parallel.tensor.vocab import IGNORED
from pipeloom.executor.runtime.collectives import CollectiveRunner, needed_purposes
from pipeloom.executor.runtime.interpreter import Interpreter, run_step_end
from pipeloom.executor.runtime.passes.batch_graph import StepBatch
from pipeloom.executor.runtime.passes.batches import MicroBatch, filled_up, split_batch
from pipeloom.executor.runtime.passes.job_runner import JobRunner
from pipeloom.executor.runtime.passes.loss import CountFunction, StepLoss, Totals
from pipeloom.executor.runtime.passes.shapes import ShapeMemory
from pipeloom.executor.runtime.passes.stages import deferring, in_eval_mode
from pipeloom.executor.runtime.program import (
    Instruction,
    StepEnd,
    instructions,
    links_of,
    with_earlier_receives,
)
from pipeloom.executor.runtime.rank_state import RankState
from pipeloom.executor.runtime.recording import Recording

_USES = ("step", "evaluate")


class StepRunner:
    """Every rank of the world makes this together."""

    def __init__(
        self, state: RankState, count: CountFunction | None, strict: bool, record: bool
    ) -> None:
        plan, groups, setup = state.plan, state.groups, state.plan.setup
        self.recording = Recording(groups.device, record)
        self.step_end = StepEnd(plan, groups.pp.position)
        self.shapes = {use: ShapeMemory(groups.pp, use, strict) for use in _USES}
        # Sequence shards are 1/tp of the tensor already.
        scatters = setup.scatter_gather and not setup.sequence_parallel
        wire = Wire(groups, setup.fp32_residual, scatters)
        self.transport = Transport(groups, links_of(plan), wire)
        self._unchecked_wire = wire if scatters and setup.tp > 1 else None
        self._state = state
        self._count_fn = count
        self._guesses_count = False  # Whether the loss was seen to need a `count=` that it lacks.
        self._changed_in_place: dict[str, set[str]] = {use: set() for use in _USES}
        self._programs: dict[str, tuple[object, list[Instruction]]] = {}

    def train(self, inputs: Tree, targets: Tree, loss_scale: float | Tensor) -> Totals:
        """Run the program up to the gradient's norm."""
        state, gradients = self._state, self._state.gradients
        is_scaled = isinstance(loss_scale, Tensor) or loss_scale != 1
        state.adopt_new_parameters()
        with gradients.step(), state.reducer.step(), state.sharded.step():
            with torch.enable_grad(), deferring(state.runners.values()):
                loss = self._run_jobs("step", inputs, targets, loss_scale, is_scaled)
            state.sharded.check_gradients()
            gradients.take_unreplicated()
            reductions, _ = self.step_end.split(needed_purposes(state))
            run_step_end(reductions, CollectiveRunner(state, self.recording))
            totals = self._share(loss)
            self._sum_outside_gradients()
            state.sharded.check_outside(gradients.sums)
            if is_scaled or self._count_fn is None:
                gradients.scale(totals.grad_factor)
        return totals

    def update(self, optimizer_step: Callable[[Tensor], object]) -> Tensor:
        """Run the rest of the program, and return the gradient's norm."""
        self._state.gather.wait()
        runner = CollectiveRunner(self._state, self.recording, optimizer_step)
        _, rest = self.step_end.split(needed_purposes(self._state))
        run_step_end(rest, runner)
        assert runner.norm is not None
        return runner.norm

    def evaluate(self, inputs: Tree, targets: Tree) -> Totals:
        state = self._state
        with torch.no_grad(), in_eval_mode(state.stages.values()), state.sharded.step():
            return self._share(self._run_jobs("evaluate", inputs, targets))

    def _run_jobs(
        self,
        use: str,
        inputs: Tree,
        targets: Tree,
        loss_scale: float | Tensor = 1.0,
        is_scaled: bool = False,
    ) -> StepLoss:
        state, shapes = self._state, self.shapes[use]
        plan, pp, device = state.plan, state.groups.pp, state.groups.device
        recording = self.recording = Recording(device, self.recording.timed)
        for log in state.collective_logs:
            log.mark = recording.mark if recording.timed else None
        trains, last_rank = use == "step", plan.stages[-1].rank
        if plan.setup.cp > 1:  # The last stage has only this peer's tokens.
            peers = ContextPeers(plan.setup.cp, state.groups.along("cp").position)
            targets = map_leaves(Tensor, peers.own_targets, targets)
        batch = StepBatch(plan, pp.position, inputs, targets, self._changed_in_place[use])
        micro_batches = split_batch(
            inputs_to_device(inputs, device) if 0 in state.stages else inputs,
            to_device(targets, device) if last_rank == pp.position else targets,
            plan.setup.micro_batches,
        )
        if joins_replicas(plan.setup):
            micro_batches = self._as_many_as_other_replicas(micro_batches)
        modes = [stage.training for stage in state.stages.values()]
        autocasts = torch.is_autocast_enabled(device.type)
        conditions = state.parameters.trainable, modes, autocasts, state.absent.unannounced
        with recording.during("waiting", f"waiting to start {plan.jobs[pp.position][0]}", pp.peers):
            shapes.begin_step(inputs, micro_batches, conditions)
        with recording.during("waiting", "waiting for the other replicas", state.replicas.peers):
            state.sharded.compare_batches(micro_batches)
            count = self._count_fn if trains else None
            loss = StepLoss(state.groups, last_rank, micro_batches, loss_scale, count)
            if not state.gather.pending:  # Else its sum is queued behind the whole gather.
                loss.await_count()
        # Walking each forward's graph takes time, so it is done where a leaf's gradient may change.
        finds_leaves = trains and (
            shapes.strict or is_scaled or self._guesses_count or state.replicas.size > 1
        )
        state.outside.add_batch(batch.trained)
        if finds_leaves:
            state.outside.add_held_by_loss()
        batch.begin(micro_batches, shapes.strict)
        program = self._program(use, list(micro_batches), shapes.strict)
        wire, self._unchecked_wire = self._unchecked_wire, None
        jobs = JobRunner(state, program, batch, shapes, loss, wire, finds_leaves)
        collectives = CollectiveRunner(state, recording)
        Interpreter(plan, self.transport, jobs, collectives, recording, shapes.strict).run(program)
        jobs.finish()
        state.sharded.end_jobs()
        if trains:
            self._guesses_count |= loss.guessed
            if shapes.strict:
                self._guesses_count = any(largest_of_all([self._guesses_count], pp.host_group))
        return loss

    def _as_many_as_other_replicas(self, own: dict[int, MicroBatch]) -> dict[int, MicroBatch]:
        """A replica with a short batch must still run its experts for the others' tokens."""
        setup, groups = self._state.plan.setup, self._state.groups
        tokens = torch.zeros(1, setup.seq_len, dtype=torch.long, device=groups.device)
        filler = MicroBatch(tokens, torch.full_like(tokens[:, :: setup.cp], IGNORED), weight=0)
        with self.recording.during("waiting", "waiting for the other replicas", groups.dp.peers):
            return filled_up(own, filler, groups.dp.host_group, setup.micro_batches)

    def _program(self, use: str, micro_batches: list[int], strict: bool) -> list[Instruction]:
        if use not in self._programs or self._programs[use][0] != (micro_batches, strict):
            plan, groups = self._state.plan, self._state.groups
            kept = instructions(plan, groups.pp.position, set(micro_batches), use == "evaluate")
            early = not strict and groups.backend.name == "gloo"
            program = with_earlier_receives(kept) if early else list(kept)
            self._programs[use] = (micro_batches, strict), program
        return self._programs[use][1]

    def _share(self, loss: StepLoss) -> Totals:
        peers = self._state.groups.pp.peers + self._state.replicas.peers
        with self.recording.during("waiting", "waiting for the loss after its last job", peers):
            return loss.finish()

    def _sum_outside_gradients(self) -> None:
        state, doing = self._state, "summing the gradients outside its stages"
        if state.replicas.size == 1:
            state.gradients.sums.update(state.outside.take_sums())
            return
        with self.recording.during("waiting", doing, state.replicas.peers):
            state.gradients.sums.update(state.outside.take_sums())
