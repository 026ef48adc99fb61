"""Scores one placement's orders by the simulator's own rules, whoever proposed them."""

from dataclasses import replace
from functools import cached_property
from math import inf
from typing import NamedTuple

from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.costs.step import StageCost, StepCosts
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.cuts import as_paired
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.auto.bounds import lower_bound_ms
from pipeloom.simulator.planning.auto.problem import make_problem
from pipeloom.simulator.planning.overlap.pairs import add_pairs, may_pair, pairable
from pipeloom.simulator.schedules.jobs import JobLists


class Candidate(NamedTuple):
    search: "PlacementSearch"
    draft: Draft
    step_ms: float
    peaks_gib: list[float]

    @property
    def sort_key(self) -> tuple[float, float, float, int]:
        """Lower is better. Times that differ only by rounding are a tie."""
        peaks, stages = self.peaks_gib, len(self.draft.stages)
        return float(f"{self.step_ms:.10g}"), max(peaks), round(sum(peaks), 6), stages


class PlacementSearch:
    """Orders are scored without overlapped pairs, which are slow to plan. The best get theirs."""

    def __init__(self, placement: Draft, limit_gib: float) -> None:
        self.placement, self._limit_gib = placement, limit_gib
        self.problem = make_problem(placement, limit_gib)
        self.best = Candidate(self, placement, inf, [inf])
        self._solver_bound_ms = 0.0
        self._takes_pairs = may_pair(placement.setup)
        self._paired: list[Candidate] = []

    def add(self, jobs: JobLists) -> Candidate | None:
        """Return the order's candidate, unless it is over the limit."""
        candidate = self._evaluate(replace(self.placement, jobs=jobs))
        if candidate and candidate.sort_key < self.best.sort_key:
            self.best = candidate
        return candidate

    def pair_and_compare(self, candidate: Candidate, incumbent: Candidate | None) -> Candidate:
        """Give a candidate its pairs, and return it or the incumbent, whichever is better."""
        if self._takes_pairs:
            was_paired = any(candidate is other for other in self._paired)
            if incumbent and (
                was_paired or self._paired_floor_ms(candidate.draft) > incumbent.step_ms
            ):
                return incumbent
            self._paired.append(candidate)
            candidate = self._evaluate(add_pairs(candidate.draft)) or candidate
        return incumbent if incumbent and incumbent.sort_key <= candidate.sort_key else candidate

    def raise_bound(self, solver_bound_ms: float) -> None:
        self._solver_bound_ms = max(self._solver_bound_ms, solver_bound_ms)

    @property
    def bound_ms(self) -> float:
        """What no order beats without pairs."""
        return max(self._counted_bound_ms, self._solver_bound_ms)

    def paired_bound_ms(self) -> float:
        """Return what no order beats, however it is paired."""
        return self._hidden_bound_ms if self._takes_pairs else self.bound_ms

    def _paired_floor_ms(self, draft: Draft) -> float:
        """Return the step's time if every job that could be in a pair had no collectives."""
        if draft.setup.ep_overlap:  # Pairing may then change the order.
            return self._hidden_bound_ms
        hidden = self._compute_costs
        least_ms = {job: hidden.job_ms(job) for jobs in draft.jobs for job in pairable(jobs)}
        return score(replace(draft, costs=replace(draft.costs, measured_ms=least_ms)))

    def _evaluate(self, draft: Draft) -> Candidate | None:
        peaks = peak_memory_gib(draft)
        return (
            Candidate(self, draft, score(draft), peaks) if max(peaks) <= self._limit_gib else None
        )

    @cached_property
    def _counted_bound_ms(self) -> float:
        return lower_bound_ms(self.problem)

    @cached_property
    def _hidden_bound_ms(self) -> float:
        hidden = replace(self.placement, costs=self._compute_costs)
        return lower_bound_ms(make_problem(hidden, self._limit_gib))

    @cached_property
    def _compute_costs(self) -> StepCosts:
        """The costs if pairs hid every collective."""
        draft = self.placement
        # Priced without overlap, since compute that runs beside a collective is slower.
        plain = price(as_paired(draft.setup), draft.stages)
        return replace(draft.costs, stages=tuple(map(_without_collectives, plain.stages)))


def _without_collectives(cost: StageCost) -> StageCost:
    jobs = {kind: job._replace(ms=job.ms - job.collective_ms) for kind, job in cost.jobs.items()}
    return cost._replace(jobs=jobs)
