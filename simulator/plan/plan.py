"""A plan is the data that both the simulator and the executor interpret."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pipeloom.simulator.plan.actions import Program
from pipeloom.simulator.schedules.jobs import Job, Pair
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup


class Bound(NamedTuple):
    """What Auto proved: no job order beats `lower_bound_ms` on the placement it describes."""

    lower_bound_ms: float
    holds_for: str


@dataclass(frozen=True, repr=False)
class Plan:
    """Made by `make_plan` or `load_plan`, both of which check it."""

    setup: Setup
    stages: tuple[Stage, ...]
    programs: tuple[Program, ...]  # One per rank.
    pairs: Mapping[Job, Pair] = field(default_factory=dict)  # By their backward job.
    bound: Bound | None = None
    notes: tuple[str, ...] = field(default=(), compare=False)  # For whoever reads its file.

    @cached_property
    def scenario(self) -> Scenario:
        """The resolved scenario, which is valid as input."""
        return self.setup.to_scenario(self.layer_split)

    @cached_property
    def jobs(self) -> tuple[tuple[Job, ...], ...]:
        """Each rank's jobs, in order."""
        return tuple(
            tuple(action for action in program if isinstance(action, Job))
            for program in self.programs
        )

    @property
    def placement(self) -> tuple[int, ...]:
        """Each stage's rank."""
        return tuple(stage.rank for stage in self.stages)

    @property
    def layer_split(self) -> tuple[int, ...]:
        """Each stage's number of layers; zeros without a model."""
        return tuple(len(stage.layers) for stage in self.stages)

    def __repr__(self) -> str:
        return f"Plan({self.setup!r})"
