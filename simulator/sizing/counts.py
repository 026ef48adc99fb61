"""Searches one GPU count after another, and remembers each answer."""

from collections.abc import Callable
from itertools import takewhile
from math import ceil, prod

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_GPUS
from pipeloom.simulator.results.gpu_counts import fewest, gpu_counts, roundest
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.searching import best_plan, search
from pipeloom.simulator.sizing.answer import meets
from pipeloom.simulator.spec.mesh import AXES
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup

_DEADLINE_SEARCHES = 24
_IDLE_DOUBLINGS = 2  # After so many that hardly shorten the training, more GPUs are no use.
_WORTHWHILE = 0.97
_EFFICIENCY_SLACK = 0.95  # An untried count may need this share of the fewest GPU hours seen.


class Counts:
    def __init__(
        self, scenario: Scenario, base: Setup, framework: str | None, report: Callable[[int], None]
    ) -> None:
        self._scenario, self._base, self._framework = scenario, base, framework
        self._report = report
        self._unit = prod(getattr(scenario, axis) for axis in AXES)  # Of the fixed degrees.
        self.plans: dict[int, Result | None] = {}
        self.refusals: dict[int, InputError] = {}
        self.notes: list[str] = []

    def plan(self, gpus: int) -> Result | None:
        """Return what `search` recommends, or None if nothing fits or no layout has that count."""
        if gpus not in self.plans:
            self._report(gpus)
            self.plans[gpus] = None
            try:
                self.plans[gpus] = best_plan(self._scenario, gpus, framework=self._framework)
            except InputError as error:
                self.refusals[gpus] = error
        return self.plans[gpus]

    def leanest(self, gpus: int) -> Result:
        """Return the plan that comes nearest, for a count on which none fits."""
        return search(self._scenario, gpus, framework=self._framework, top=1).results[0]

    def fewest_to_fit(self) -> int | None:
        found = fewest(self._base, lambda gpus: bool(self.plan(gpus)), unit=self._unit)
        return min((gpus for gpus, plan in self.plans.items() if plan), default=found)

    def fewest_safe(self, least: int) -> int | None:
        def is_safe(gpus: int) -> bool:
            return (plan := self.plan(gpus)) is not None and plan.fit == "safe"

        found = fewest(self._base, is_safe, least, self._unit)
        return min(filter(is_safe, list(self.plans)), default=found)

    def doubled(self, gpus: int) -> int | None:
        """Return the roundest count above `gpus`, up to twice as many."""
        counts = gpu_counts(self._base, gpus + 1, self._unit)
        if (first := next(counts, None)) is None:
            return None
        return roundest([first, *takewhile(lambda count: count <= 2 * gpus, counts)])

    def for_deadline(self, days: float, least: int) -> int:
        """Return the fewest GPUs that meet the deadline, or else those that come nearest."""
        self._grow(days, least)
        if (best := self._fewest_meeting(days)) is None:
            return min(self._fitting(), key=lambda plan: plan.days or 0.0).setup.gpus
        too_few = 0  # A rounder count that failed, below which no count is likely to succeed.
        for left in range(_DEADLINE_SEARCHES, -1, -1):
            if not (untried := self._untried(days, least, best)):
                break
            if not left:
                self.notes.append(
                    f"{len(untried)} counts from {untried[0]:,} to {untried[-1]:,} were not tried "
                    "for the deadline. Name them in gpus to try them."
                )
                break
            likely = [gpus for gpus in untried if gpus > too_few]
            gpus = roundest(likely or untried)
            if (plan := self.plan(gpus)) and meets(plan, days):
                best = gpus
            elif plan and likely:
                too_few = gpus
        return best

    def _grow(self, days: float, gpus: int) -> None:
        """Add GPUs until a count meets the deadline, or they stop helping."""
        idle = 0
        while self._fewest_meeting(days) is None and idle < _IDLE_DOUBLINGS:
            quickest = min(plan.days or 0.0 for plan in self._fitting())
            # Skip the counts that perfect scaling rules out, but not all at once: it may not hold.
            if not (larger := self.doubled(max(gpus, min(self._floor(days), 8 * gpus)))):
                return
            plan, gpus = self.plan(larger), larger
            idle = 0 if plan and (plan.days or 0.0) < _WORTHWHILE * quickest else idle + 1

    def _untried(self, days: float, least: int, below: int) -> list[int]:
        counts = gpu_counts(self._base, max(least, self._floor(days)), self._unit)
        return [n for n in takewhile(lambda n: n < below, counts) if n not in self.plans]

    def _floor(self, days: float) -> int:
        """Return the count below which even the most efficient plan seen would be late."""
        gpu_days = min((plan.days or 0.0) * plan.setup.gpus for plan in self._fitting())
        return ceil(min(MAX_GPUS, _EFFICIENCY_SLACK * gpu_days / days))

    def _fitting(self) -> list[Result]:
        return [plan for plan in self.plans.values() if plan]

    def _fewest_meeting(self, days: float) -> int | None:
        return min((plan.setup.gpus for plan in self._fitting() if meets(plan, days)), default=None)
