"""The collectives that a plan lists, and the optimizer step among them.

A new collective is a `Purpose`, and a row in `_step_end` if it follows the last job. Any other may
stand anywhere in a program. The executor has one implementation for each purpose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.mesh import REPLICA_AXES, Axis, CollectiveKind
from pipeloom.simulator.spec.setup import Setup

Purpose = Literal["gradients", "tied_embedding", "grad_norm", "parameters"]


@dataclass(frozen=True, slots=True)
class Collective:
    """Along `pp`, it joins the ranks whose programs list it. Along other axes, all peers."""

    purpose: Purpose
    kind: CollectiveKind
    axes: tuple[Axis, ...]

    def __str__(self) -> str:
        return f"{self.purpose}:{self.kind}@{','.join(self.axes)}"

    @property
    def joins_pipeline(self) -> bool:
        return "pp" in self.axes


@dataclass(frozen=True, slots=True)
class Optimizer:
    """The weight update. It starts when every rank has reached it."""

    purpose: ClassVar[str] = "optimizer"
    joins_pipeline: ClassVar[bool] = True

    def __str__(self) -> str:
        return self.purpose


GroupAction = Collective | Optimizer
ClosingStep = tuple[GroupAction, Sequence[int]]  # With the pipeline ranks that take it.


def _step_end(setup: Setup, stages: Sequence[Stage]) -> list[ClosingStep]:
    everyone, ends = range(setup.pp), (stages[0].rank, stages[-1].rank)
    replicas = setup.mesh.listed(REPLICA_AXES)
    replicated = setup.mesh.size(replicas) > 1
    sharded = replicated and setup.zero
    reduction: CollectiveKind = "reduce_scatter" if sharded else "all_reduce"
    tied = setup.model and setup.model.tied_embeddings and ends[0] != ends[1]
    return [
        (Collective("gradients", reduction, replicas), everyone if replicated else ()),
        (Collective("tied_embedding", "all_reduce", ("pp",)), ends if tied else ()),
        (Collective("grad_norm", "all_reduce", ("pp",)), everyone),
        (Optimizer(), everyone),
        (Collective("parameters", "all_gather", replicas), everyone if sharded else ()),
    ]


def closing_steps(setup: Setup, stages: Sequence[Stage]) -> list[ClosingStep]:
    """Return the actions that follow the last job, in order."""
    return [(action, ranks) for action, ranks in _step_end(setup, stages) if ranks]


def closing_actions(steps: Sequence[ClosingStep], rank: int) -> list[GroupAction]:
    return [action for action, ranks in steps if rank in ranks]


def closing_order(setup: Setup, stages: Sequence[Stage]) -> dict[str, GroupAction]:
    """Return all that can follow the last job, by purpose and in order, needed here or not."""
    return {action.purpose: action for action, _ in _step_end(setup, stages)}
