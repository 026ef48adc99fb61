"""Judges one placement's orders by the simulator's own rules, whoever proposed them."""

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


class Entry(NamedTuple):
    contest: "Candidates"
    draft: Draft
    step_ms: float
    peaks_gib: list[float]

    @property
    def standing(self) -> tuple[float, float, float, int]:
        """Lower is better. Times that differ only by rounding are a tie."""
        peaks, stages = self.peaks_gib, len(self.draft.stages)
        return float(f"{self.step_ms:.10g}"), max(peaks), round(sum(peaks), 6), stages


class Candidates:
    """Orders compete without overlapped pairs, which take long to choose. Finalists get theirs."""

    def __init__(self, placement: Draft, limit_gib: float) -> None:
        self.placement, self._limit_gib = placement, limit_gib
        self.problem = make_problem(placement, limit_gib)
        self.best = Entry(self, placement, inf, [inf])
        self._solver_bound_ms = 0.0
        self._takes_pairs = may_pair(placement.setup)
        self._finalists: list[Entry] = []

    def enter(self, jobs: JobLists) -> Entry | None:
        """Return the order's entry, unless it is over the limit."""
        entry = self._judge(replace(self.placement, jobs=jobs))
        if entry and entry.standing < self.best.standing:
            self.best = entry
        return entry

    def final(self, entry: Entry, leader: Entry | None) -> Entry:
        """Give an entry its pairs, and return it or the leader, whichever is better."""
        if self._takes_pairs:
            had_its_turn = any(entry is other for other in self._finalists)
            if leader and (had_its_turn or self._paired_floor_ms(entry.draft) > leader.step_ms):
                return leader
            self._finalists.append(entry)
            entry = self._judge(add_pairs(entry.draft)) or entry
        return leader if leader and leader.standing <= entry.standing else entry

    def raise_bound(self, solver_bound_ms: float) -> None:
        self._solver_bound_ms = max(self._solver_bound_ms, solver_bound_ms)

    @property
    def bound_ms(self) -> float:
        """What no order beats without pairs."""
        return max(self._counted_bound_ms, self._solver_bound_ms)

    def final_bound_ms(self) -> float:
        """Return what no order beats, however it is paired."""
        if not self._takes_pairs:
            return self.bound_ms
        hidden = replace(self.placement, costs=self._compute_costs)
        return lower_bound_ms(make_problem(hidden, self._limit_gib))

    def _paired_floor_ms(self, draft: Draft) -> float:
        """Return the step's time if every job that could be in a pair had no collectives."""
        hidden = self._compute_costs
        least_ms = {job: hidden.job_ms(job) for jobs in draft.jobs for job in pairable(jobs)}
        return score(replace(draft, costs=replace(draft.costs, measured_ms=least_ms)))

    def _judge(self, draft: Draft) -> Entry | None:
        peaks = peak_memory_gib(draft)
        return Entry(self, draft, score(draft), peaks) if max(peaks) <= self._limit_gib else None

    @cached_property
    def _counted_bound_ms(self) -> float:
        return lower_bound_ms(self.problem)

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
