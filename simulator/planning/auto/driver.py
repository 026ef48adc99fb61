"""Spends Auto's budget: on the named schedules, then on the heuristic, then on the solver.

Each stops by a rule that does not read the clock, which can only cut it short. A search that is not
cut short gives the same order every time.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from statistics import fmean
from time import monotonic
from typing import NamedTuple

from pipeloom.simulator.costs.fit import memory_limits
from pipeloom.simulator.engine.memory import draft_fit, usable_gib
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.plan import Bound
from pipeloom.simulator.planning.auto.candidates import Candidate, PlacementSearch
from pipeloom.simulator.planning.auto.heuristic import climb
from pipeloom.simulator.planning.auto.placements import (
    describe,
    find_placements,
    least_peak_gib,
    named_schedules,
    smallest_order,
)
from pipeloom.simulator.spec.setup import Setup

_ROUNDING = 1e-9
_CLOSE_ENOUGH = 1e-6  # A gap that is not worth anyone's wait.
_ALWAYS_TRIED_JOBS = 10_000  # Up to here, the heuristic has one try whatever the budget.
_SOLVER_JOBS = 2_000  # Past this, the heuristic makes better use of the time.
_HEURISTIC_JOBS_PER_S = 40_000  # Per second of budget; a quarter of it, when the solver follows.
_SOLVER_START_S = 0.5  # Importing the solver and building its model.
_SEARCH_SHARE = 0.85  # Of the budget. The rest is for the process to start and to print.
# In passes, a pass being the time that it took to write down and score one named schedule:
_TRY_PASSES = 8
_SIMULATION_PASSES = 16


class _Named(NamedTuple):
    """The best named schedule, and timings that size this problem up on this machine."""

    incumbent: Candidate | None
    pass_s: float
    pairing_s: float


def draft_auto(setup: Setup, *, use_solver: bool = True) -> Draft:
    """Return the fastest order found that fits, or else the fastest with the least memory."""
    start_s = monotonic()
    searches = _searches(setup)
    named = _try_named(searches)
    finishing_s = _SIMULATION_PASSES * named.pass_s + len(searches) * named.pairing_s
    deadline_s = start_s + _SEARCH_SHARE * setup.auto_budget_s - finishing_s
    solvable = [each for each in searches if use_solver and each.problem.job_count <= _SOLVER_JOBS]
    effort_jobs = _HEURISTIC_JOBS_PER_S * setup.auto_budget_s if solvable else inf
    _run_heuristic(searches, effort_jobs, last_start_s=deadline_s - _TRY_PASSES * named.pass_s)
    for search in searches:
        if search.best.step_ms == inf and (search in solvable or _best_ms(searches) == inf):
            search.add(smallest_order(search.placement, setup.micro_batches))
    _run_solver(solvable, searches, deadline_s)
    winner = named.incumbent
    for candidate in sorted(
        (search.best for search in searches), key=lambda candidate: candidate.sort_key
    ):
        if candidate.step_ms < inf:
            winner = candidate.search.pair_and_compare(candidate, winner)
    assert winner is not None  # The smallest order is within every search's limit.
    return _with_bound(winner)


def _searches(setup: Setup) -> list[PlacementSearch]:
    """Where nothing fits, the limit rises to the least peak that any placement allows."""
    placements = find_placements(setup)
    least_gib = [least_peak_gib(placement) for placement in placements]
    safe_gib, limit_gib = memory_limits(setup)
    if setup.layer_split == "fit" and min(least_gib) <= safe_gib:
        limit_gib = safe_gib
    elif min(least_gib) > limit_gib:
        limit_gib = min(least_gib) * (1 + _ROUNDING) + _ROUNDING
    return [
        PlacementSearch(placement, limit_gib)
        for placement, least in zip(placements, least_gib)
        if least <= limit_gib
    ]


def _try_named(searches: Sequence[PlacementSearch]) -> _Named:
    """The later ones tend to be faster, and a fast incumbent spares the others their pairing."""
    incumbent, pass_s, pairing_s = None, 0.0, 0.0
    for search in reversed(searches):
        passes_s = []
        for schedule in reversed(named_schedules(search.placement)):
            start_s = monotonic()
            candidate = search.add(schedule.jobs(search.placement.setup.shape))
            added_s = monotonic()
            if candidate is not None:
                incumbent = search.pair_and_compare(candidate, incumbent)
            passes_s.append(added_s - start_s)
            pairing_s = max(pairing_s, monotonic() - added_s)
        pass_s = max(pass_s, fmean(passes_s or [0.0]))
    return _Named(incumbent, pass_s, pairing_s)


def _run_heuristic(
    searches: Sequence[PlacementSearch], effort_jobs: float, last_start_s: float
) -> None:
    """Give the placements one try each in turn, for as long as each could still win."""
    climbs = deque(
        (search, climb(search.problem), search.problem.job_count <= _ALWAYS_TRIED_JOBS)
        for search in searches
    )
    while climbs:
        search, tries, owed = climbs.popleft()
        in_time = owed or (effort_jobs > 0 and monotonic() < last_start_s)
        if not in_time or not _beats(search.bound_ms, _best_ms(searches)):
            continue
        try:
            order = next(tries)
        except StopIteration:
            continue
        effort_jobs -= search.problem.job_count
        if order is not None:
            search.add(order.jobs)
        climbs.append((search, tries, False))


def _run_solver(
    solvable: Sequence[PlacementSearch], searches: Sequence[PlacementSearch], deadline_s: float
) -> None:
    """Take the most promising placement first, and leave a third of the time for the others."""
    waiting = sorted(solvable, key=lambda search: search.best.sort_key)
    while waiting := [c for c in waiting if _beats(c.bound_ms, _best_ms(searches))]:
        left_s = deadline_s - monotonic()
        if left_s < _SOLVER_START_S:
            return
        search = waiting.pop(0)
        until_s = deadline_s - (left_s / 3 if waiting else 0.0)
        from pipeloom.simulator.planning.auto.solver import solve  # OR-Tools is slow to import.

        best = search.best
        solved = solve(search.problem, best.draft.jobs, best.step_ms, search.bound_ms, until_s)
        search.raise_bound(solved.lower_bound_ms)
        search.add(solved.jobs)


def _with_bound(winner: Candidate) -> Draft:
    holds_for = describe(winner.draft)
    if max(winner.peaks_gib) > usable_gib(winner.draft):
        holds_for += ", at the least memory of any order"
    elif winner.draft.setup.layer_split == "fit" and draft_fit(winner.draft) == "safe":
        holds_for += ", with safe memory"
    # The two are summed in different orders, so the bound can come out a rounding error higher.
    bound_ms = min(winner.search.paired_bound_ms(), winner.step_ms)
    return replace(winner.draft, bound=Bound(bound_ms, holds_for))


def _best_ms(searches: Sequence[PlacementSearch]) -> float:
    return min(search.best.step_ms for search in searches)


def _beats(bound_ms: float, step_ms: float) -> bool:
    return bound_ms < step_ms * (1 - _CLOSE_ENOUGH) - _ROUNDING
