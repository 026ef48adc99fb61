"""`Pipeline` runs a plan on this rank's stages."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.agreement import check_same_plan
from pipeloom.executor.faults import Activity, naming_faults
from pipeloom.executor.gradients.summing import Gradients
from pipeloom.executor.gradients.tied import as_members, find_ties
from pipeloom.executor.groups import Groups
from pipeloom.executor.interpreter import (
    Instruction,
    Interpreter,
    instructions,
    links_of,
    with_earlier_receives,
)
from pipeloom.executor.measuring import measure_timeline
from pipeloom.executor.mesh import DEFAULT_TIMEOUT_S, build_mesh, rank_grid, world_has_nccl
from pipeloom.executor.passes.batches import split_batch
from pipeloom.executor.passes.loss import LossFunction, StepLoss, Totals
from pipeloom.executor.passes.shapes import ShapeMemory
from pipeloom.executor.passes.stages import StageRunner, in_eval_mode
from pipeloom.executor.passes.worker import Passes, Workshop
from pipeloom.executor.recording import Recording
from pipeloom.executor.transport import Transport, Wire
from pipeloom.executor.trees import Tree, to_device
from pipeloom.executor.weight_grads import WeightGrads
from pipeloom.simulator.errors import InputError
from pipeloom.simulator.plan import Plan
from pipeloom.simulator.timeline import Timeline


class Pipeline:
    """Every rank of the world makes one together, after `init_process_group`.

    Args:
        build_stage: Returns a stage's module by its index. Called for this rank's stages only.
        loss_fn: Takes the last stage's output and the target. Returns the micro-batch's mean,
            or `(sum, count)`.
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
        check_same_plan(plan, {"tied": members, "shard_gradients": shard_gradients})
        grid = rank_grid(setup, mesh)
        self.plan = plan
        self.rank = int((grid == dist.get_rank()).nonzero()[0, 0])
        self.stages = _build_stages(plan, self.rank, build_stage)
        self.device = _move_to_device(self.stages, device)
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
        self._gradients = Gradients(plan, groups, self.stages, ties, weight_grads, shard_gradients)
        self._shop = Workshop(plan, runners, loss_fn, weight_grads, self._gradients)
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
        with self._naming_faults(), self._gradients.step():
            with torch.enable_grad():
                loss = self._run_program("step", inputs, targets, loss_scale)
            self._gradients.reduce(self.recording)
            totals = self._share(loss)
            self._gradients.scale(totals.grad_factor)
        return totals.mean.to(self._loss_dtype)

    def evaluate(self, inputs: Any, targets: Any = None) -> Tensor:
        """Return the loss as `step` does, from the forwards alone, in evaluation mode."""
        with self._naming_faults(), torch.no_grad(), in_eval_mode(self.stages.values()):
            loss = self._run_program("evaluate", inputs, targets, 1.0)
            return self._share(loss).mean.to(self._loss_dtype)

    def parameters(self) -> list[nn.Parameter]:
        """Return this rank's parameters, each once."""
        return list(self._gradients.parameters)

    def grad_norm(self) -> Tensor:
        """Return the 2-norm of the whole model's gradient. Every rank calls this together.

        Tied and replicated parameters count once.
        """
        return self._gradients.norm()

    def owned_rows(self, parameter: Tensor) -> slice:
        """Return the rows whose gradient is here. With `shard_gradients`, the others are 0."""
        return self._gradients.owned_rows(parameter)

    def gather_parameters(self) -> None:
        """With `shard_gradients`, give every replica the rows that the others have updated."""
        self._gradients.gather_parameters()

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

    def _run_program(
        self, use: str, inputs: Tree, targets: Tree, loss_scale: float | Tensor
    ) -> StepLoss:
        groups, shapes = self._groups, self._shapes[use]
        self.recording = Recording(self.device, self.recording.timed)
        micro_batches = split_batch(
            to_device(inputs, self.device) if 0 in self.stages else inputs,
            to_device(targets, self.device) if self.plan.stages[-1].rank == self.rank else targets,
            self.plan.setup.micro_batches,
        )
        modes = [stage.training for stage in self.stages.values()]
        state = self._gradients.trainable, modes, torch.is_autocast_enabled(self.device.type)
        first = self.plan.jobs[self.rank][0]
        with self.recording.during("meeting", f"waiting to start {first}", groups.pp.peers):
            shapes.begin_step(inputs, micro_batches, state)
        with self.recording.during("meeting", "waiting for the other replicas", groups.dp.peers):
            loss = StepLoss(groups, self.plan.stages[-1].rank, micro_batches, loss_scale)
        program = self._program(use, list(micro_batches), shapes.strict)
        wire, self._unchecked_wire = self._unchecked_wire, None
        passes = Passes(self._shop, program, micro_batches, shapes, loss, wire)
        Interpreter(self.plan, self._transport, passes, self.recording, shapes.strict).run(program)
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


def _build_stages(
    plan: Plan, rank: int, build_stage: Callable[[int], nn.Module]
) -> dict[int, nn.Module]:
    stages = {index: build_stage(index) for index, at in enumerate(plan.placement) if at == rank}
    for index, module in stages.items():
        if not isinstance(module, nn.Module):
            raise InputError(
                f"build_stage({index}) returned a {type(module).__name__}, not an nn.Module."
            )
    return stages


def _move_to_device(
    stages: Mapping[int, nn.Module], wanted: torch.device | str | None
) -> torch.device:
    tensors = [*chain(*(chain(stage.parameters(), stage.buffers()) for stage in stages.values()))]
    if wanted is None:
        default = "cuda" if world_has_nccl() else "cpu"
        wanted = next((tensor.device for tensor in tensors if tensor.is_cuda), default)
    device = torch.empty(0, device=wanted).device  # Fills in the current GPU's index.
    if any(tensor.device != device for tensor in tensors):
        for stage in stages.values():
            stage.to(device)
    return device
