"""Keeps the best order so far. Whoever proposes one, it counts only as the simulator scores it."""

from dataclasses import replace
from functools import cached_property
from math import inf

from pipeloom.simulator.auto.bounds import lower_bound_ms
from pipeloom.simulator.auto.problem import make_problem
from pipeloom.simulator.costs.pricing import price
from pipeloom.simulator.costs.step import StageCost
from pipeloom.simulator.draft import Draft
from pipeloom.simulator.jobs import JobLists
from pipeloom.simulator.memory import peak_memory_gib
from pipeloom.simulator.overlap.pairing import add_pairs
from pipeloom.simulator.scoring import score


class Contest:
    """The orders for one placement, under one limit on every rank's peak."""

    def __init__(self, placement: Draft, limit_gib: float) -> None:
        self.placement, self._limit_gib = placement, limit_gib
        self._solver_bound_ms = 0.0
        self.problem = make_problem(placement, limit_gib)
        self.best = placement
        self.step_ms = inf
        self.peaks_gib = [inf]

    @property
    def standing(self) -> tuple[float, float, float]:
        return _standing(self.step_ms, self.peaks_gib)

    def enter(self, jobs: JobLists) -> None:
        alone = replace(self.placement, jobs=jobs)
        peaks = peak_memory_gib(alone)
        if max(peaks) > self._limit_gib:
            return
        draft = add_pairs(alone)
        if draft.pairs:
            paired_peaks = peak_memory_gib(draft)
            if max(paired_peaks) <= self._limit_gib:
                peaks = paired_peaks
            else:
                draft = alone
        step_ms = score(draft)
        if _standing(step_ms, peaks) < self.standing:
            self.best, self.step_ms, self.peaks_gib = draft, step_ms, peaks

    @property
    def unpaired_bound_ms(self) -> float:
        """What no order beats without overlapped pairs, and so where the search can stop."""
        return max(self._counted_bound_ms, self._solver_bound_ms)

    def raise_bound(self, solver_bound_ms: float) -> None:
        self._solver_bound_ms = max(self._solver_bound_ms, solver_bound_ms)

    @property
    def lower_bound_ms(self) -> float:
        """What no order beats, however it is paired."""
        setup = self.placement.setup
        if setup.tp == 1 or setup.tp_overlap not in ("paddle", "best"):
            return self.unpaired_bound_ms
        return self._compute_bound_ms

    @cached_property
    def _counted_bound_ms(self) -> float:
        return lower_bound_ms(self.problem)

    @cached_property
    def _compute_bound_ms(self) -> float:
        """The bound if pairs hid every collective."""

        def compute_only(cost: StageCost) -> StageCost:
            jobs = {k: job._replace(ms=job.ms - job.collective_ms) for k, job in cost.jobs.items()}
            return cost._replace(jobs=jobs)

        draft = self.placement
        # Priced without overlap, since compute that runs beside a collective is slower.
        plain = price(replace(draft.setup, tp_overlap="none"), draft.stages)
        costs = replace(draft.costs, stages=tuple(map(compute_only, plain.stages)))
        return lower_bound_ms(make_problem(replace(draft, costs=costs), self._limit_gib))


def _standing(step_ms: float, peaks_gib: list[float]) -> tuple[float, float, float]:
    """Lower is better. Times that differ only by rounding are a tie, which less memory wins."""
    return float(f"{step_ms:.10g}"), max(peaks_gib), round(sum(peaks_gib), 6)
