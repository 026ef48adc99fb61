"""Prices a step from given costs or the cost model, then applies slow ranks and links."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from pipeloom.simulator.costs.given import price_given
from pipeloom.simulator.costs.modelled import is_looping, price_modelled
from pipeloom.simulator.costs.step import StageCost, StepCosts
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup


def price(setup: Setup, stages: Sequence[Stage]) -> StepCosts:
    if setup.costs is not None:
        costs = price_given(setup.costs, stages, setup.pp)
    else:
        costs = price_modelled(setup, stages)
    slow_ranks, slow_links = dict(setup.slow_ranks), dict(setup.slow_links)
    return replace(
        costs,
        stages=tuple(
            _slowed(cost, slow_ranks[stage.rank]) if stage.rank in slow_ranks else cost
            for stage, cost in zip(stages, costs.stages)
        ),
        ranks=tuple(
            cost._replace(optimizer_ms=cost.optimizer_ms * slow_ranks.get(rank, 1.0))
            for rank, cost in enumerate(costs.ranks)
        ),
        transfer_ms=tuple(
            0.0 if link is None else ms * slow_links.get(link, 1.0)
            for link, ms in zip(boundary_links(stages, setup.pp), costs.transfer_ms)
        ),
    )


def boundary_links(stages: Sequence[Stage], pp: int) -> list[int | None]:
    """Return the link under each boundary between stages, or None where both share a rank.

    Link `r` joins rank `r` to the next, in both directions. The last leads round to rank 0.
    """
    loops = is_looping(stages, pp)
    links: list[int | None] = []
    for before, after in pairwise(stages):
        if before.rank == after.rank:
            links.append(None)
        else:
            links.append(after.rank if after.rank == before.rank - 1 and not loops else before.rank)
    return links


def _slowed(cost: StageCost, factor: float) -> StageCost:
    return cost._replace(jobs={kind: job.slowed(factor) for kind, job in cost.jobs.items()})
