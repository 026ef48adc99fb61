"""`Pipeline` runs a plan on this rank's stages."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.autograd.weight_grads import WeightGrads
from pipeloom.executor.base.trees import Tree, to_device
from pipeloom.executor.comm.agreement import check_same_plan
from pipeloom.executor.comm.collectives import largest_of_all
from pipeloom.executor.comm.faults import Activity, naming_faults
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.mesh import DEFAULT_TIMEOUT_S, build_mesh, rank_grid
from pipeloom.executor.comm.transport import Transport, Wire
from pipeloom.executor.parallel.data.weight_gather import WeightGather
from pipeloom.executor.parallel.tied import as_members, find_ties
from pipeloom.executor.runtime.gradients.step_gradients import Gradients
from pipeloom.executor.runtime.interpreter import (
    Instruction,
    Interpreter,
    instructions,
    links_of,
    with_earlier_receives,
)
from pipeloom.executor.runtime.measured_timeline import measure_timeline
from pipeloom.executor.runtime.passes.absent_grads import AbsentGrads
from pipeloom.executor.runtime.passes.batch_graph import StepBatch
from pipeloom.executor.runtime.passes.batches import split_batch
from pipeloom.executor.runtime.passes.loss import CountFunction, LossFunction, StepLoss, Totals
from pipeloom.executor.runtime.passes.shapes import ShapeMemory
from pipeloom.executor.runtime.passes.stages import StageRunner, deferring, in_eval_mode
from pipeloom.executor.runtime.passes.worker import Passes, Workshop
from pipeloom.executor.runtime.recording import Recording
from pipeloom.executor.runtime.stage_modules import build_stages, move_to_device, stages_problem
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.plan.plan import Plan


class Pipeline:
    """Every rank of the world makes one together, after `init_process_group`.

    Args:
        build_stage: Returns a stage's module by its index. Called for this rank's stages only.
        loss_fn: Takes the last stage's output and the target. Returns the micro-batch's mean,
            or `(sum, count)`.
        count: Takes a micro-batch's target, and returns the count that `loss_fn` will. With it,
            the backwards of a `(sum, count)` loss start at their final scale.
        mesh: Has axes named pp, dp and tp. By default tp peers are neighbours, and pp is outermost.
        tied: Groups of `(stage, parameter name)` that are copies of one weight.
        device: Where the stages go. By default the current GPU under NCCL, else where they are.
        strict: Make every transfer block, and verify its identity and shape.
        timeout_s: How long to wait for another rank.
        shard_gradients: For an optimizer that shards its state: see `owned_rows`.
        record: Keep the times that `timeline` needs.
    """

    def __init__(
        self,
        plan: Plan,
        build_stage: Callable[[int], nn.Module],
        loss_fn: LossFunction,
        *,
        count: CountFunction | None = None,
        mesh: DeviceMesh | None = None,
        tied: Iterable[Iterable[tuple[int, str]]] | None = None,
        device: torch.device | str | None = None,
        strict: bool = False,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        shard_gradients: bool = False,
        record: bool = True,
    ) -> None:
        _check_runnable(plan)
        setup, members = plan.setup, as_members(tied)
        if count is not None and not callable(count):
            raise InputError(f"count= takes a function of the target, not {type(count).__name__}.")
        options = {"tied": members, "shard_gradients": shard_gradients, "count=": count is not None}
        check_same_plan(plan, options)
        grid = rank_grid(setup, mesh)
        self.plan = plan
        place: list[int] = (grid == dist.get_rank()).nonzero()[0].tolist()
        self.rank, replica, _ = place
        own_loss = loss_fn if plan.stages[-1].rank == self.rank else None
        tp_ranks = grid[self.rank, replica].tolist()
        self.stages = build_stages(plan, self.rank, build_stage, own_loss, tp_ranks)
        self.device = move_to_device(self.stages, device)
        weight_grads = WeightGrads()
        runners = {
            index: StageRunner(plan, index, module, self.device, weight_grads)
            for index, module in self.stages.items()
        }
        self.mesh = build_mesh(setup, self.device.type, timeout_s) if mesh is None else mesh
        self._groups = groups = Groups(grid, self.device, timeout_s)
        self.backend = str(groups.backend)
        # Sequence shards are 1/tp of the tensor already.
        scatters = setup.scatter_gather and not setup.sequence_parallel
        wire = Wire(groups, setup.fp32_residual, scatters)
        self._transport = Transport(groups, links_of(plan), wire)
        self._unchecked_wire = wire if scatters and setup.tp > 1 else None
        ties = find_ties(plan, groups, self.stages, members)
        self._gradients = gradients = Gradients(
            plan, groups, self.stages, own_loss, ties, weight_grads, shard_gradients
        )
        self._gather = WeightGather(groups.dp)
        absent = AbsentGrads(plan, groups.pp)
        self._shop = Workshop(plan, runners, loss_fn, weight_grads, gradients, absent, self._gather)
        self._count_fn = count
        self._guesses_count = False  # Whether the loss was seen to need a `count=` that it lacks.
        self._changed_in_place: dict[str, set[str]] = {"step": set(), "evaluate": set()}
        self._shapes = {use: ShapeMemory(groups.pp, use, strict) for use in ("step", "evaluate")}
        self._programs: dict[str, tuple[object, list[Instruction]]] = {}
        dtypes = (parameter.dtype for parameter in self.parameters())
        self._loss_dtype = reduce(torch.promote_types, dtypes, torch.float32).to_real()
        self.recording = Recording(self.device, record)
        self.count = torch.zeros((), device=self.device)

    def step(self, inputs: Any, targets: Any = None, *, loss_scale: float | Tensor = 1.0) -> Tensor:
        """Add the gradient of the mean loss over all replicas to `.grad`, and return that loss.

        Every rank passes its replica's batch: tensors to split along their first dimension, alone
        or in a tuple or dict, or lists of ready micro-batches. The backwards run at `loss_scale`
        times the gradient, and `.grad` gets the result divided by it.
        """
        gradients = self._gradients
        is_scaled = isinstance(loss_scale, Tensor) or loss_scale != 1
        with self._naming_faults():
            self._adopt_new_parameters()
            with gradients.step():
                with torch.enable_grad(), deferring(self._shop.runners.values()):
                    loss = self._run_program("step", inputs, targets, loss_scale, is_scaled)
                gradients.reduce(self.recording)
                totals = self._share(loss)
                gradients.reduce_outside(self.recording)
                if is_scaled or self._count_fn is None:
                    gradients.scale(totals.grad_factor)
        return totals.mean.to(self._loss_dtype)

    def evaluate(self, inputs: Any, targets: Any = None) -> Tensor:
        """Return the loss as `step` does, from the forwards alone, in evaluation mode."""
        with self._naming_faults(), torch.no_grad(), in_eval_mode(self.stages.values()):
            loss = self._run_program("evaluate", inputs, targets)
            return self._share(loss).mean.to(self._loss_dtype)

    def parameters(self, *, outside: bool = False) -> list[nn.Parameter]:
        """Return the parameters that this rank's stages have now, each once.

        With `outside`, also those of a `loss_fn` that is a module, and any other weight that a
        step has given a gradient.
        """
        own = (parameter for stage in self.stages.values() for parameter in stage.parameters())
        others: list[Any] = self._gradients.outside.parameters() if outside else []
        return list(dict.fromkeys([*own, *others]))

    def grad_norm(self, *, outside: bool = False) -> Tensor:
        """Return the 2-norm of the gradient of all ranks' `parameters`. They call this together.

        Tied and replicated parameters count once.
        """
        return self._gradients.norm(self.parameters(outside=outside))

    def owned_rows(self, parameter: Tensor) -> slice:
        """Return the rows whose gradient is here. With `shard_gradients`, the others are 0."""
        return self._gradients.owned_rows(parameter)

    def gather_parameters(self, *, wait: bool = True) -> None:
        """With `shard_gradients`, give every replica the rows that the others have updated.

        Without `wait`, the gather runs on under the next forward. Call `wait_for_parameters`
        before any use of the weights other than `step`, `evaluate` or a stage's state dict.
        """
        self._gather.wait()
        if not self._gradients.sharded:
            return
        buckets = self._gradients.parameters.weight_buckets()
        if wait:
            self._gather.run(buckets)
        else:
            self._gather.start(buckets, self.stages.values())

    def wait_for_parameters(self) -> None:
        """Finish `gather_parameters(wait=False)`. Each rank may call this by itself."""
        self._gather.wait()

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Add what happens inside, such as the "optimizer", to the last step's timeline."""
        peers = {"grad_norm": self._groups.pp.peers, "parameters": self._groups.dp.peers}
        with self._naming_faults(), self.recording.during("closing", name, peers.get(name, ())):
            yield

    def timeline(self, recording: Recording | None = None) -> Timeline:
        """Return what this replica did in the last step, or in an earlier `.recording`.

        Every rank calls this together. On CUDA it waits for the step to finish.
        """
        recording = recording or self.recording
        if not recording.has_times:
            raise InputError("there is no recorded step. Run one first, with record=True.")
        return measure_timeline(self.plan, self._groups, recording)

    @property
    def activity(self) -> Activity | None:
        """What this rank is doing or waiting for; None between steps. Any thread may read it."""
        return self.recording.activity(self.plan, self._groups.pp.ranks)

    @property
    def micro_batch(self) -> int | None:
        """The micro-batch that one of the user's stages is computing or recomputing right now."""
        running = (runner.micro_batch for runner in self._shop.runners.values())
        return next((index for index in running if index is not None), None)

    def _naming_faults(self) -> AbstractContextManager[None]:
        return naming_faults(str(self._groups), lambda: self.activity)

    def _adopt_new_parameters(self) -> None:
        if (found := self._gradients.parameters.changes()) is None:
            return
        if problem := stages_problem(self.stages, self._groups.tp.ranks):
            raise InputError(problem)
        self._gather.wait()
        for runner in self._shop.runners.values():
            runner.adopt_parts()
        self._gradients.adopt(found)

    def _run_program(
        self,
        use: str,
        inputs: Tree,
        targets: Tree,
        loss_scale: float | Tensor = 1.0,
        is_scaled: bool = False,
    ) -> StepLoss:
        groups, shapes = self._groups, self._shapes[use]
        self.recording = Recording(self.device, self.recording.timed)
        trains, last_rank = use == "step", self.plan.stages[-1].rank
        batch = StepBatch(self.plan, self.rank, inputs, targets, self._changed_in_place[use])
        micro_batches = split_batch(
            to_device(inputs, self.device) if 0 in self.stages else inputs,
            to_device(targets, self.device) if last_rank == self.rank else targets,
            self.plan.setup.micro_batches,
        )
        modes = [stage.training for stage in self.stages.values()]
        autocasts = torch.is_autocast_enabled(self.device.type)
        state = self._gradients.parameters.trainable, modes, autocasts, self._shop.absent.surprises
        first = self.plan.jobs[self.rank][0]
        with self.recording.during("meeting", f"waiting to start {first}", groups.pp.peers):
            shapes.begin_step(inputs, micro_batches, state)
        with self.recording.during("meeting", "waiting for the other replicas", groups.dp.peers):
            count = self._count_fn if trains else None
            loss = StepLoss(groups, last_rank, micro_batches, loss_scale, count)
            if not self._gather.pending:  # Else its sum is queued behind the whole gather.
                loss.await_count()
        # Walking each forward's graph takes time, so it is done where a leaf's gradient may change.
        finds_leaves = trains and (
            shapes.strict or is_scaled or self._guesses_count or groups.dp.size > 1
        )
        self._gradients.outside.add_batch(batch.trained)
        if finds_leaves:
            self._gradients.outside.add_held_by_loss()
        batch.begin(micro_batches, shapes.strict)
        program = self._program(use, list(micro_batches), shapes.strict)
        wire, self._unchecked_wire = self._unchecked_wire, None
        passes = Passes(self._shop, program, batch, shapes, loss, wire, finds_leaves)
        Interpreter(self.plan, self._transport, passes, self.recording, shapes.strict).run(program)
        passes.finish()
        if trains:
            self._guesses_count |= loss.guessed
            if shapes.strict:
                self._guesses_count = any(
                    largest_of_all([self._guesses_count], groups.pp.host_group)
                )
        return loss

    def _program(self, use: str, micro_batches: list[int], strict: bool) -> list[Instruction]:
        if use not in self._programs or self._programs[use][0] != (micro_batches, strict):
            kept = instructions(self.plan, self.rank, set(micro_batches), use == "evaluate")
            early = not strict and self._groups.backend.name == "gloo"
            program = with_earlier_receives(kept) if early else list(kept)
            self._programs[use] = (micro_batches, strict), program
        return self._programs[use][1]

    def _share(self, loss: StepLoss) -> Totals:
        peers = self._groups.pp.peers + self._groups.dp.peers
        with self.recording.during("meeting", "waiting for the loss after its last job", peers):
            totals = loss.finish()
        self.count = totals.counted
        return totals


def _check_runnable(plan: Plan) -> None:
    if not isinstance(plan, Plan):
        raise InputError(
            f"Pipeline takes a Plan, not a {type(plan).__name__}. Make one with make_plan."
        )
    if plan.setup.mode != "training":
        raise InputError(f"Pipeline runs training plans, not mode: {plan.setup.mode}.", "mode")
