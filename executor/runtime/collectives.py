"""What the executor does for each collective of a plan, and for its optimizer step.

The plan says when they run. A new one is a function and a row in `IMPLEMENTATIONS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pipeloom.executor.runtime.gradients.norm import global_grad_norm
from pipeloom.executor.runtime.program import FsdpAction
from pipeloom.executor.runtime.rank_state import RankState
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator.plan.collectives import Collective, GroupAction


@dataclass
class CollectiveRunner:
    """Runs them for one step. `optimizer_step` takes the gradient's norm."""

    state: RankState
    recording: Recording
    optimizer_step: Callable[[Tensor], object] | None = None
    norm: Tensor | None = None

    def __call__(self, action: GroupAction | FsdpAction) -> None:
        if isinstance(action, FsdpAction):
            self._run_beside_job(action)
            return
        with self.recording.during("closing", action.purpose, peers_in(action, self.state)):
            IMPLEMENTATIONS[action.purpose].run(self)

    def _run_beside_job(self, action: FsdpAction) -> None:
        sharded, (purpose, job, has_job) = self.state.sharded, action
        if has_job and purpose == "unshard":
            sharded.begin_job(job)
        elif has_job:
            self.recording.mark("reducing", job)
            sharded.end_job(job)
            self.recording.mark("finished", job)
        elif purpose == "reduce_grad" or not sharded.reduces_in(job):
            doing = f"joining the other replicas' {job}"
            with self.recording.during("waiting", doing, self.state.replicas.peers):
                sharded.stand_in_for(job)


class Implementation(NamedTuple):
    run: Callable[[CollectiveRunner], None]
    # Whether a user's stages or options need it where the plan, unaware of them, does not list it.
    is_needed: Callable[[RankState], bool] | None = None
    # The ranks that it may wait for, where the action's axes do not tell.
    peers: Callable[[RankState], Sequence[int]] | None = None


def _reduce_gradients(step: CollectiveRunner) -> None:
    step.state.gradients.sums.update(step.state.sharded.finish())
    step.state.reducer.finish(step.state.gradients.sums)


def _reduce_expert_gradients(step: CollectiveRunner) -> None:
    step.state.reducer.finish_experts(step.state.gradients.sums)


def _sum_tied_gradients(step: CollectiveRunner) -> None:
    state = step.state
    for tie in state.parameters.ties:
        rows = state.parameters.owned_rows(tie.copies[0])
        tie.sum_grads(state.gradients.sums, rows, state.groups.pp)


def _tied_peers(state: RankState) -> list[int]:
    return [*{state.groups.pp.ranks[peer] for tie in state.parameters.ties for peer in tie.peers}]


def _compute_norm(step: CollectiveRunner) -> None:
    parameters = step.state.parameters
    step.norm = global_grad_norm(parameters.replicas, parameters, step.state.groups)


def _step_optimizer(step: CollectiveRunner) -> None:
    assert step.optimizer_step is not None and step.norm is not None
    step.optimizer_step(step.norm)


def _gather_parameters(step: CollectiveRunner) -> None:
    step.state.gather_parameters(wait=not step.state.plan.setup.dp_overlap)


IMPLEMENTATIONS = {
    "gradients": Implementation(
        _reduce_gradients,
        is_needed=lambda state: state.reducer.has_work or bool(state.sharded.units),
        peers=lambda state: state.replicas.peers or state.groups.tp.peers,
    ),
    "expert_gradients": Implementation(
        _reduce_expert_gradients, is_needed=lambda state: state.reducer.has_expert_work
    ),
    "tied_embedding": Implementation(
        _sum_tied_gradients, is_needed=lambda state: bool(state.parameters.ties), peers=_tied_peers
    ),
    "grad_norm": Implementation(_compute_norm),
    "optimizer": Implementation(_step_optimizer),
    "parameters": Implementation(
        _gather_parameters,
        is_needed=lambda state: state.parameters.zero and state.replicas.size > 1,
    ),
    # A forward needs the weights layer by layer, so `parameters` has started these among its own.
    "expert_parameters": Implementation(lambda step: None),
}


def peers_in(action: GroupAction, state: RankState) -> tuple[int, ...]:
    if peers := IMPLEMENTATIONS[action.purpose].peers:
        return tuple(peers(state))
    return state.groups.along(action.axes).peers if isinstance(action, Collective) else ()


def needed_purposes(state: RankState) -> set[str]:
    return {name for name, own in IMPLEMENTATIONS.items() if own.is_needed and own.is_needed(state)}
