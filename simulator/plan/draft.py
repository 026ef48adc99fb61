"""A draft is a job order with its costs: a plan before its transfers are placed.

Search, Auto and the overlap planner score many drafts and lower only the one that wins.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.plan.plan import Bound
from pipeloom.simulator.schedules.jobs import Job, JobLists, Pair
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup


@dataclass(frozen=True, repr=False)
class Draft:
    setup: Setup
    stages: tuple[Stage, ...]
    jobs: JobLists
    costs: StepCosts
    pairs: Mapping[Job, Pair] = field(default_factory=dict)  # Priced in `costs.pairs`.
    bound: Bound | None = None
