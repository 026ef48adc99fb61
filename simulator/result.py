"""The answer to "what will this plan do?"."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeloom.simulator.advice import Remedy, find_remedy, notes_on
from pipeloom.simulator.breakdown import breakdown_ms
from pipeloom.simulator.costs import throughput
from pipeloom.simulator.draft import Draft
from pipeloom.simulator.engine import run_engine
from pipeloom.simulator.lowering import lower
from pipeloom.simulator.memory import usable_gib
from pipeloom.simulator.plan import Plan
from pipeloom.simulator.planner import draft_of, make_draft
from pipeloom.simulator.resolving import resolve
from pipeloom.simulator.scenario import Scenario
from pipeloom.simulator.timeline import Timeline


@dataclass(frozen=True)
class Result:
    """A simulated plan. The properties carry the names that `to_dict` gives them."""

    plan: Plan
    timeline: Timeline
    draft: Draft = field(repr=False)  # Internal: may change between releases.

    @property
    def schedule(self) -> str:
        return self.plan.setup.schedule

    @property
    def scenario(self) -> Scenario:
        return self.plan.scenario

    @property
    def step_ms(self) -> float:
        return self.timeline.step_ms

    @property
    def rank_span_ms(self) -> float:
        return self.timeline.rank_span_ms

    @property
    def bubble(self) -> float:
        return self.timeline.bubble

    @property
    def peak_memory_gib(self) -> list[float]:
        return list(self.timeline.peak_memory_gib)

    @property
    def headroom_gib(self) -> float:
        """What the fullest rank has left, after the reserve. Negative when it does not fit."""
        return round(usable_gib(self.draft) - max(self.peak_memory_gib), 6)

    @property
    def fits(self) -> bool:
        return max(self.peak_memory_gib) <= usable_gib(self.draft)

    @property
    def layer_split(self) -> list[int] | None:
        return list(self.plan.layer_split) if self.plan.setup.model else None

    @cached_property
    def breakdown_ms(self) -> dict[str, float]:
        return breakdown_ms(self.timeline, self.draft.costs)

    @property
    def jobs(self) -> list[list[str]]:
        return [[str(job) for job in listed] for listed in self.plan.jobs]

    @property
    def parameters(self) -> int | None:
        model = self.plan.setup.model
        return throughput.parameter_count(model) if model else None

    @property
    def mfu(self) -> float | None:
        setup = self.plan.setup
        if setup.model is None or self.step_ms == 0:
            return None
        return throughput.mfu(setup, setup.model, self.step_ms)

    @property
    def tokens_per_s(self) -> float | None:
        if self.plan.setup.model is None or self.step_ms == 0:
            return None
        return throughput.tokens_per_s(self.plan.setup, self.step_ms)

    @property
    def lower_bound_ms(self) -> float | None:
        return self.plan.bound and self.plan.bound.lower_bound_ms

    @cached_property
    def remedy(self) -> Remedy | None:
        """For a plan that does not fit, the change that makes it fit at the least cost in time."""
        return None if self.fits else find_remedy(self.draft)

    @cached_property
    def notes(self) -> list[str]:
        """What a reader of the figures should also know."""
        return notes_on(self.draft)

    def to_dict(self, jobs: bool = True, remedy: bool = True) -> dict[str, Any]:
        """Return what `pipeloom simulate --json` prints. The flags leave out the costly parts."""
        costs, bound = self.draft.costs, self.plan.bound
        document: dict[str, Any] = {
            "schedule": self.schedule,
            "scenario": self.scenario.to_dict(),
            **{name: getattr(self, name) for name in _FIGURES},
            "reserve_gib": costs.reserve_gib,
        }
        if self.plan.setup.model is not None:
            document |= {name: getattr(self, name) for name in _MODEL_FIGURES}
            document["resident_gib"] = [dict(rank.resident_gib) for rank in costs.ranks]
            document["cost_sources"] = dict(costs.sources)
        if bound is not None:
            gap = 1 - bound.lower_bound_ms / self.step_ms if self.step_ms else 0.0
            document["lower_bound_ms"], document["bound_holds_for"] = bound
            document["gap"] = max(0.0, gap)
        if remedy and not self.fits:
            document["remedy"] = self.remedy and self.remedy._asdict()
        return document | ({"jobs": self.jobs} if jobs else {})


_FIGURES = (
    "step_ms",
    "rank_span_ms",
    "bubble",
    "peak_memory_gib",
    "fits",
    "headroom_gib",
    "layer_split",
    "breakdown_ms",
    "notes",
)
_MODEL_FIGURES = ("parameters", "mfu", "tokens_per_s")


def simulate(plan: Plan | Scenario) -> Result:
    """Simulate one step of a plan, or of the plan that a scenario gives."""
    if isinstance(plan, Scenario):
        return simulate_draft(make_draft(resolve(plan)))
    draft = draft_of(plan)
    return Result(plan, run_engine(plan, draft), draft)


def simulate_draft(draft: Draft) -> Result:
    plan = lower(draft)
    return Result(plan, run_engine(plan, draft), draft)
