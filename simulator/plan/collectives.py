"""The collectives that a plan lists, and the optimizer step among them.

A new collective is a `Purpose`, and a row in `_step_end` if it follows the last job. FSDP's stand
beside their jobs, and any other may stand anywhere in a program.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.mesh import REPLICA_AXES, Axis, CollectiveKind
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.parameters import BlockSpec, block_modules, shared_parameters
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.zero import has_own_expert_replicas, zero_of

# Those that the executor has an implementation for.
RunPurpose = Literal[
    "gradients",
    "expert_gradients",
    "tied_embedding",
    "grad_norm",
    "parameters",
    "expert_parameters",
]
FsdpPurpose = Literal["unshard", "reduce_grad"]  # As torch's pipelining names them.
Purpose = Literal[RunPurpose, FsdpPurpose]

EXPERT_REPLICAS: tuple[Axis, ...] = ("expert_dp",)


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
    with_experts = sorted({stage.rank for stage in stages_with_own_experts(setup, stages)})
    # The experts' time is counted with these, so they are listed even for a group of one.
    replicated, zero = setup.mesh.size(replicas) > 1 or with_experts, zero_of(setup)
    reduces = replicated and not zero.gradients
    gathers = replicated and zero.optimizer_state and not zero.weights
    reduction: CollectiveKind = "reduce_scatter" if replicated and setup.zero else "all_reduce"
    tied = setup.model and ends[0] != ends[1] and shared_parameters(setup.model)
    tied = tied and not setup.lora_rank  # A frozen weight has no gradient to sum.
    return [
        (Collective("gradients", reduction, replicas), everyone if reduces else ()),
        (
            Collective("expert_gradients", reduction, EXPERT_REPLICAS),
            with_experts if reduces else (),
        ),
        (Collective("tied_embedding", "all_reduce", ("pp",)), ends if tied else ()),
        (Collective("grad_norm", "all_reduce", ("pp",)), everyone),
        (Optimizer(), everyone),
        (Collective("parameters", "all_gather", replicas), everyone if gathers else ()),
        (
            Collective("expert_parameters", "all_gather", EXPERT_REPLICAS),
            with_experts if gathers else (),
        ),
    ]


def stages_with_own_experts(setup: Setup, stages: Sequence[Stage]) -> list[Stage]:
    """Return the stages whose experts have other replicas than their dense weights, and several."""
    model = setup.model
    if model is None or not has_own_expert_replicas(setup):
        return []
    in_layers, in_head = _holds_experts(model)
    return [
        stage
        for stage in stages
        if (stage.has_head and in_head) or any(in_layers[layer] for layer in stage.layers)
    ]


@lru_cache(maxsize=16)
def _holds_experts(model: Model) -> tuple[list[bool], bool]:
    """Return that for each layer, and for the head."""

    def holds(block: BlockSpec) -> bool:
        return any("ep" in module.sharding for module in block_modules(model, block))

    return list(model.layer_specs.map(holds)), holds("head")


def closing_steps(setup: Setup, stages: Sequence[Stage]) -> list[ClosingStep]:
    """Return the actions that follow the last job, in order."""
    return [(action, ranks) for action, ranks in _step_end(setup, stages) if ranks]


def closing_actions(steps: Sequence[ClosingStep], rank: int) -> list[GroupAction]:
    return [action for action, ranks in steps if rank in ranks]


def closing_order(setup: Setup, stages: Sequence[Stage]) -> dict[str, GroupAction]:
    """Return all that can follow the last job, by purpose and in order, needed here or not."""
    return {action.purpose: action for action, _ in _step_end(setup, stages)}
