"""The end of a step: gradient collectives, then the optimizer."""

from collections.abc import Sequence

from pipeloom.simulator.plan.actions import Collective, Optimizer
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.mesh import CollectiveKind
from pipeloom.simulator.spec.setup import Setup

ClosingStep = tuple[Collective | Optimizer, Sequence[int]]


def closing_steps(setup: Setup, stages: Sequence[Stage]) -> list[ClosingStep]:
    """Return the actions that follow the last job, in order, each with the ranks that take it."""
    everyone = range(setup.pp)
    ends = (stages[0].rank, stages[-1].rank)
    shards_optimizer = setup.zero and setup.dp > 1
    steps: list[ClosingStep] = []
    if setup.dp > 1:
        reduction: CollectiveKind = "reduce_scatter" if shards_optimizer else "all_reduce"
        steps.append((Collective("gradients", reduction, "dp"), everyone))
    if setup.model and setup.model.tied_embeddings and ends[0] != ends[1]:
        steps.append((Collective("tied_embedding", "all_reduce", "pp"), ends))
    steps.append((Collective("grad_norm", "all_reduce", "pp"), everyone))
    steps.append((Optimizer(), everyone))
    if shards_optimizer:
        steps.append((Collective("parameters", "all_gather", "dp"), everyone))
    return steps


def closing_actions(steps: Sequence[ClosingStep], rank: int) -> list[Collective | Optimizer]:
    return [action for action, ranks in steps if rank in ranks]
