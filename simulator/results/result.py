"""`Result` and `simulate`: a plan's predicted step time, memory and throughput."""

from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from pipeloom.simulator.costs import throughput
from pipeloom.simulator.costs.fit import Fit, fit_of, memory_limits
from pipeloom.simulator.engine.memory import usable_gib
from pipeloom.simulator.engine.simulation import run_engine
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.packed_draft import PackedDraft, is_large
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.planning.planner import draft_of, make_draft
from pipeloom.simulator.results.breakdown import breakdown_ms
from pipeloom.simulator.results.budget import budget
from pipeloom.simulator.results.notes import notes_on
from pipeloom.simulator.results.remedy import Remedy, find_remedy
from pipeloom.simulator.results.step_figures import StepFigures, job_timeline, step_figures
from pipeloom.simulator.spec.models.parameters import active_parameter_count
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.typical_error import memory_error, typical_error


@dataclass(frozen=True)
class Result:
    """A simulated plan. The properties carry the names that `to_dict` gives them.

    A result from `scored` holds only its figures and a packed draft. It makes each of the three
    fields when that is first read, and then keeps it: to keep nothing, read it from a `copy`.
    """

    plan: Plan
    timeline: Timeline
    draft: Draft = field(repr=False)  # Internal: may change between releases.

    _packed: ClassVar[PackedDraft | None] = None
    _figures: ClassVar[StepFigures | None] = None

    if not TYPE_CHECKING:  # Type checkers would take any misspelt name for a field.

        def __getattr__(self, name: str) -> object:
            if name == "draft":
                value = self._packed.unpack()
            elif name == "plan":
                value = lower(self.draft)
            elif name == "timeline":
                value = run_engine(self.plan, self.draft)
            else:
                return object.__getattribute__(self, name)
            return vars(self).setdefault(name, value)

    @property
    def outline(self) -> Draft:
        """Internal: the draft, for a reader that needs neither its jobs nor its pairs."""
        return self._packed.outline if self._packed else self.draft

    @property
    def setup(self) -> Setup:
        """Internal: `plan.setup`, without making the plan."""
        return self.outline.setup

    @property
    def _layers(self) -> tuple[int, ...]:
        return tuple(len(stage.layers) for stage in self.outline.stages)

    def job_timeline(self) -> Timeline:
        """Internal: a timeline that has at least the jobs and closing spans, made quickly."""
        return job_timeline(copy(self).draft) if self._packed else self.timeline

    @property
    def schedule(self) -> str:
        return self.setup.schedule

    @property
    def scenario(self) -> Scenario:
        return self.setup.to_scenario(self._layers) if self._packed else self.plan.scenario

    @property
    def step_ms(self) -> float:
        return (self._figures or self.timeline).step_ms

    @property
    def rank_span_ms(self) -> float:
        return (self._figures or self.timeline).rank_span_ms

    @property
    def bubble(self) -> float:
        return (self._figures or self.timeline).bubble

    @property
    def peak_memory_gib(self) -> list[float]:
        return list((self._figures or self.timeline).peak_memory_gib)

    @property
    def headroom_gib(self) -> float:
        """What the fullest rank has left, after the reserve. Negative when it does not fit."""
        return round(usable_gib(self.outline) - max(self.peak_memory_gib), 6)

    @property
    def fits(self) -> bool:
        return max(self.peak_memory_gib) <= usable_gib(self.outline)

    @property
    def fit(self) -> Fit:
        """`safe`, `tight` (it fits, but within the memory model's error) or `no`."""
        return fit_of(self.setup, max(self.peak_memory_gib))

    @property
    def rank_fit(self) -> list[Fit]:
        """The same for each pipeline rank."""
        return list(map(memory_limits(self.setup).fit, self.peak_memory_gib))

    @property
    def memory_error(self) -> float:
        """The error to expect in `peak_memory_gib`, as a share."""
        return memory_error(self.setup)

    @property
    def layer_split(self) -> list[int] | None:
        return list(self._layers) if self.setup.model else None

    @cached_property
    def breakdown_ms(self) -> dict[str, float]:
        if self._figures:
            return self._figures.breakdown_ms
        return breakdown_ms(self.timeline, self.draft.costs)

    @property
    def jobs(self) -> list[list[str]]:
        if self._packed:
            return self._packed.job_names()
        return [[str(job) for job in listed] for listed in self.plan.jobs]

    @property
    def parameters(self) -> int | None:
        model = self.setup.model
        return throughput.parameter_count(model) if model else None

    @property
    def active_parameters(self) -> int | None:
        """Those that one token uses."""
        model = self.setup.model
        return active_parameter_count(model) if model else None

    @property
    def typical_error(self) -> float | None:
        """The error to expect in `step_ms`, as a share. None where the times were given."""
        return None if self.setup.costs else typical_error(self.setup)

    @property
    def days(self) -> float | None:
        """The length of the whole training. It needs the scenario's `tokens`."""
        return budget(self.setup, self.step_ms).get("days")

    @property
    def gpu_hours(self) -> float | None:
        return budget(self.setup, self.step_ms).get("gpu_hours")

    @property
    def cost(self) -> float | None:
        """In the currency of the scenario's `gpu_hour_price`."""
        return budget(self.setup, self.step_ms).get("cost")

    @property
    def mfu(self) -> float | None:
        setup = self.setup
        if setup.model is None or self.step_ms == 0:
            return None
        return throughput.mfu(setup, setup.model, self.step_ms)

    @property
    def tokens_per_s(self) -> float | None:
        if self.setup.model is None or self.step_ms == 0:
            return None
        return throughput.tokens_per_s(self.setup, self.step_ms)

    @property
    def lower_bound_ms(self) -> float | None:
        return self.outline.bound and self.outline.bound.lower_bound_ms

    @cached_property
    def remedy(self) -> Remedy | None:
        """For a plan that does not fit, the change that makes it fit at the least cost in time."""
        return None if self.fits else find_remedy(copy(self).draft)

    @cached_property
    def safer(self) -> Remedy | None:
        """For a tight plan, the change that makes it safe on the same GPUs at the least cost."""
        return find_remedy(copy(self).draft) if self.fit == "tight" else None

    @cached_property
    def notes(self) -> list[str]:
        """Warnings about the figures, such as settings that had no effect."""
        needs_jobs = self._packed and self._packed.has_pairs
        notes = notes_on(copy(self).draft if needs_jobs else self.outline)
        if self.setup.layer_split == "fit" and self.fit != "safe":
            notes.append("layer_split: fit found no split that is safe, and took the leanest.")
        return notes

    def to_dict(self, jobs: bool = True, remedy: bool = True) -> dict[str, Any]:
        """Return what `pipeloom simulate --json` prints. The flags leave out the costly parts."""
        costs, bound = self.outline.costs, self.outline.bound
        document: dict[str, Any] = {
            "schedule": self.schedule,
            "scenario": self.scenario.to_dict(),
            **{name: getattr(self, name) for name in _FIGURES},
            "reserve_gib": costs.reserve_gib,
        }
        if self.setup.model is not None:
            document |= {name: getattr(self, name) for name in _MODEL_FIGURES}
            document |= budget(self.setup, self.step_ms)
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
    "fit",
    "rank_fit",
    "memory_error",
    "headroom_gib",
    "layer_split",
    "breakdown_ms",
    "notes",
)
_MODEL_FIGURES = ("parameters", "active_parameters", "mfu", "tokens_per_s", "typical_error")


def simulate(plan: Plan | Scenario) -> Result:
    """Simulate one step of a plan, or of the plan that a scenario gives."""
    if isinstance(plan, Scenario):
        draft = make_draft(resolve(plan))
        return scored(draft) if is_large(draft.setup) else simulate_draft(draft)
    draft = draft_of(plan)
    return Result(plan, run_engine(plan, draft), draft)


def simulate_draft(draft: Draft) -> Result:
    plan = lower(draft)
    return Result(plan, run_engine(plan, draft), draft)


def scored(draft: Draft) -> Result:
    """Return the same result as `simulate_draft`, in a tenth of the time and far less memory."""
    result = object.__new__(Result)
    vars(result).update(_figures=step_figures(draft), _packed=PackedDraft(draft))
    return result
