"""`Pipeline` runs a plan on this rank's stages."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.comm.agreement import check_same_plan
from pipeloom.executor.comm.faults import Activity, naming_faults
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.mesh import DEFAULT_TIMEOUT_S, build_mesh, rank_grid
from pipeloom.executor.parallel.data.buckets import rows_of_shard
from pipeloom.executor.parallel.tied import as_members
from pipeloom.executor.runtime.collectives import peers_in
from pipeloom.executor.runtime.gradients.norm import global_grad_norm
from pipeloom.executor.runtime.measured_timeline import measure_timeline
from pipeloom.executor.runtime.passes.loss import CountFunction, LossFunction, Totals
from pipeloom.executor.runtime.rank_state import RankState
from pipeloom.executor.runtime.recording import Recording
from pipeloom.executor.runtime.stage_modules import build_stages, move_to_device
from pipeloom.executor.runtime.step import StepRunner
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.runnable import check_runnable


class Pipeline:
    """Every rank of the world makes one together, after `init_process_group`.

    If the plan has `zero` 2 or 3, the stages' parameters are replaced by DTensors that are sharded
    over their replicas. Make the optimizer afterwards, from `parameters`.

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
        _check_plan(plan)
        setup, members = plan.setup, as_members(tied)
        if count is not None and not callable(count):
            raise InputError(f"count= takes a function of the target, not {type(count).__name__}.")
        options = {"tied": members, "shard_gradients": shard_gradients, "count=": count is not None}
        check_same_plan(plan, options)
        grid = rank_grid(setup, mesh)
        self.plan = plan
        place = grid.flatten().tolist().index(dist.get_rank())
        self.rank = setup.mesh.coordinate(place, "pp")
        own_loss = loss_fn if plan.stages[-1].rank == self.rank else None
        tp_ranks = grid.flatten()[setup.mesh.group("tp", place)].tolist()
        self.stages = build_stages(plan, self.rank, build_stage, own_loss, tp_ranks)
        self.device = move_to_device(self.stages, device, shards=setup.zero > 1)
        self.mesh = build_mesh(setup, self.device.type, timeout_s) if mesh is None else mesh
        self._groups = Groups(setup.mesh, self.device, timeout_s, grid)
        self.backend = str(self._groups.backend)
        self._state = RankState(plan, self._groups, self.stages, loss_fn, members, shard_gradients)
        # With `zero` 2 and 3: this rank's rows of what `load_parameter` gave in a wider type.
        self.unrounded = self._state.sharded.unrounded
        self._steps = StepRunner(self._state, count, strict, record)
        dtypes = (parameter.dtype for parameter in self.parameters())
        self._loss_dtype = reduce(torch.promote_types, dtypes, torch.float32).to_real()
        self.count = torch.zeros((), device=self.device)

    def step(self, inputs: Any, targets: Any = None, *, loss_scale: float | Tensor = 1.0) -> Tensor:
        """Add the gradient of the mean loss over all replicas to `.grad`, and return that loss.

        Every rank passes its replica's batch: tensors to split along their first dimension, alone
        or in a tuple or dict, or lists of ready micro-batches. The backwards run at `loss_scale`
        times the gradient, and `.grad` gets the result divided by it.
        """
        with self._naming_faults():
            return self._mean(self._steps.train(inputs, targets, loss_scale))

    def finish_step(self, optimizer_step: Callable[[Tensor], object]) -> Tensor:
        """Run the rest of the plan, and return the gradient's norm.

        That is the norm, `optimizer_step(norm)`, and with `shard_gradients` the gather of the
        weights, which under `dp_overlap` is `gather_parameters(wait=False)`.
        """
        with self._naming_faults():
            return self._steps.update(optimizer_step)

    def evaluate(self, inputs: Any, targets: Any = None) -> Tensor:
        """Return the loss as `step` does, from the forwards alone, in evaluation mode."""
        with self._naming_faults():
            return self._mean(self._steps.evaluate(inputs, targets))

    def parameters(self, *, outside: bool = False) -> list[nn.Parameter]:
        """Return the parameters that this rank's stages have now, each once.

        With `outside`, also those of a `loss_fn` that is a module, and any other weight that a
        step has given a gradient.
        """
        own = (parameter for stage in self.stages.values() for parameter in stage.parameters())
        others: list[Any] = self._state.outside.parameters() if outside else []
        return list(dict.fromkeys([*own, *others]))

    def grad_norm(self, *, outside: bool = False) -> Tensor:
        """Return the 2-norm of the gradient of all ranks' `parameters`. They call this together.

        Tied and replicated parameters count once.
        """
        return global_grad_norm(
            self.parameters(outside=outside), self._state.parameters, self._groups
        )

    def owned_rows(self, parameter: Tensor) -> slice:
        """Return the rows whose gradient is here. With `shard_gradients`, the others are 0."""
        state = self._state
        if parameter not in state.parameters and parameter in set(state.outside.parameters()):
            return rows_of_shard(parameter, 0, 1)
        return state.parameters.owned_rows(parameter)

    def gather_parameters(self, *, wait: bool = True) -> None:
        """With `shard_gradients`, give every replica the rows that the others have updated.

        Without `wait`, the gather runs on under the next forward. Call `wait_for_parameters`
        before any use of the weights other than `step`, `evaluate` or a stage's state dict.
        """
        self._state.gather_parameters(wait)

    def wait_for_parameters(self) -> None:
        """Finish `gather_parameters(wait=False)`. Each rank may call this by itself."""
        self._state.gather.wait()

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Add what happens inside, such as the "optimizer", to the last step's timeline."""
        action = self._steps.step_end.known.get(name)
        peers = peers_in(action, self._state) if action else ()
        with self._naming_faults(), self.recording.during("closing", name, peers):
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
    def recording(self) -> Recording:
        """The times of the last step. Each step makes a new one."""
        return self._steps.recording

    @property
    def activity(self) -> Activity | None:
        """What this rank is doing or waiting for; None between steps. Any thread may read it."""
        return self.recording.activity(self.plan, self._groups.pp.ranks)

    @property
    def micro_batch(self) -> int | None:
        """The micro-batch that one of the user's stages is computing or recomputing right now."""
        running = (runner.micro_batch for runner in self._state.runners.values())
        return next((index for index in running if index is not None), None)

    def _naming_faults(self) -> AbstractContextManager[None]:
        return naming_faults(str(self._groups), lambda: self.activity)

    def _mean(self, totals: Totals) -> Tensor:
        self.count = totals.counted
        return totals.mean.to(self._loss_dtype)


def _check_plan(plan: Plan) -> None:
    if not isinstance(plan, Plan):
        raise InputError(
            f"Pipeline takes a Plan, not a {type(plan).__name__}. Make one with make_plan."
        )
    if plan.setup.mode != "training":
        raise InputError(f"Pipeline runs training plans, not mode: {plan.setup.mode}.", "mode")
    check_runnable(plan.setup)
