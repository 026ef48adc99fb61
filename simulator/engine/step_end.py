"""Times the collectives and the optimizer that end a step."""

from collections.abc import Sequence

from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.engine.timeline import OPTIMIZER, ClosingSpan
from pipeloom.simulator.plan.actions import Optimizer
from pipeloom.simulator.plan.step_end import ClosingStep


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
