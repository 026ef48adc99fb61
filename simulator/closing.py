"""The end of a step: gradient collectives, then the optimizer."""

from collections.abc import Sequence

from pipeloom.simulator.actions import Collective, CollectiveKind, Optimizer
from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.setup import Setup
from pipeloom.simulator.stages import Stage
from pipeloom.simulator.timeline import OPTIMIZER, ClosingSpan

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


def time_closing(
    steps: Sequence[ClosingStep], costs: StepCosts, finished_ms: Sequence[float]
) -> list[list[ClosingSpan]]:
    """Return each rank's closing spans, given when it finished its jobs."""
    clocks = list(finished_ms)
    spans: list[list[ClosingSpan]] = [[] for _ in clocks]
    for action, ranks in steps:
        joint = isinstance(action, Optimizer) or action.axis == "pp"
        all_ready_ms = max(clocks[rank] for rank in ranks) if joint else 0.0
        for rank in ranks:
            cost = costs.ranks[rank]
            if isinstance(action, Optimizer):
                name, ms = OPTIMIZER, cost.optimizer_ms
            else:
                name, ms = action.purpose, cost.collective_ms.get(action.purpose, 0.0)
            start_ms = max(clocks[rank], all_ready_ms)
            clocks[rank] = start_ms + ms
            if ms or name == OPTIMIZER:
                spans[rank].append(ClosingSpan(name, start_ms, clocks[rank]))
    return spans
