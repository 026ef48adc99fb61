"""Times the collectives and the optimizer that end a step."""

from collections.abc import Sequence

from pipeloom.simulator.costs.step import RankCost, StepCosts
from pipeloom.simulator.engine.timeline import OPTIMIZER, ClosingSpan
from pipeloom.simulator.plan.collectives import ClosingStep


def closing_ms(purpose: str, cost: RankCost) -> float:
    return cost.optimizer_ms if purpose == OPTIMIZER else cost.collective_ms.get(purpose, 0.0)


def time_closing(
    steps: Sequence[ClosingStep], costs: StepCosts, finished_ms: Sequence[float]
) -> list[list[ClosingSpan]]:
    """Return each rank's closing spans, given when it finished its jobs."""
    clocks = list(finished_ms)
    spans: list[list[ClosingSpan]] = [[] for _ in clocks]
    for action, ranks in steps:
        name = action.purpose
        all_ready_ms = max(clocks[rank] for rank in ranks) if action.joins_pipeline else 0.0
        for rank in ranks:
            ms = closing_ms(name, costs.ranks[rank])
            start_ms = max(clocks[rank], all_ready_ms)
            clocks[rank] = start_ms + ms
            if ms or name == OPTIMIZER:
                spans[rank].append(ClosingSpan(name, start_ms, clocks[rank]))
    return spans
