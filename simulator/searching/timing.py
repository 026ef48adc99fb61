"""The last levels of the search: a draft is timed, made safe if it is not, and given its pairs."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial

from pipeloom.simulator.costs.fit import memory_limits
from pipeloom.simulator.engine.memory import draft_fit, peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.packed_draft import is_large, packed_if_large
from pipeloom.simulator.planning.drafts import draft_jobs
from pipeloom.simulator.planning.fitting import fit_recompute, fit_split
from pipeloom.simulator.planning.overlap.pairs import add_pairs, may_pair
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import JobLists
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.searching import pairs
from pipeloom.simulator.searching.bounds import Bound
from pipeloom.simulator.searching.branches import Branch, Level, Opening
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.spec.setup import Setup

# Budgets are counts, not times, so that a search always gives the same answer.
_LIST_PLANNER_WORK, _LARGE_LIST_PLANNER_WORK = 700_000, 400_000  # In `pairs.planner_work`.
_WINNER_PLANNER_WORK = 3_000_000  # Up to this, planning goes on for plans that may win.
_WINNER_PLANS = 3  # However slow they are to plan.
_MENDS = 12

FREED_BY_SPLIT = 0.12  # The share of the safe limit that moving layers is taken to free at most.
_MOVING_COST = 0.05  # The share of the step that this costs, over the share of memory freed.


class Timing:
    def __init__(self, space: Space, estimates_pairs: bool, is_large: bool) -> None:
        self._space, self._is_large = space, is_large
        self.estimates_pairs = estimates_pairs
        self.scored = 0
        self.planned = 0  # How often the overlap planner ran.
        self.ranked_without_pairs = False
        self._planner_work = 0
        self._safe_gib = memory_limits(space.question.base).safe_gib
        self._mends_left = _MENDS * any(map(space.may_mend, ("layer_split", "recompute")))
        # Job lists are large, so few are kept, and a branch that waits its turn holds none.
        self._jobs = lru_cache(maxsize=32)(_jobs)
        self._many_jobs = lru_cache(maxsize=1)(_jobs)

    @property
    def gave_up_on_pairs(self) -> bool:
        """For the list and the frontier."""
        budget = _LARGE_LIST_PLANNER_WORK if self._is_large else _LIST_PLANNER_WORK
        return self.estimates_pairs and self._planner_work >= budget

    @property
    def gave_up_on_winning_pairs(self) -> bool:
        spent = self._planner_work >= _WINNER_PLANNER_WORK and self.planned >= _WINNER_PLANS
        return self.estimates_pairs and spent

    @property
    def may_mend(self) -> bool:
        return self._mends_left > 0

    def branch(self, level: Level, setup: Setup, bound: Bound, opening: Opening | None) -> Branch:
        """Return the branch of a single candidate."""
        is_optional = self._space.only_adds_pairs(setup)
        return Branch(level, setup, (setup.schedule,), 1, bound, is_optional, opening)

    def time(
        self, draft: Draft, wider: Bound, savings: pairs.Savings | None = None
    ) -> Iterator[Branch]:
        """`draft` may lack its jobs. `wider` is its bound so far."""
        setup, whole = draft.setup, self._with_jobs(draft)
        self.scored += 1
        if not may_pair(setup):
            bound = Bound(score(whole), gib := max(peak_memory_gib(whole)))
            yield self.branch(Level.TIMED, setup, bound, partial(self._keep, draft, bound))
        elif self.estimates_pairs:
            savings = savings or pairs.savings_ms(setup, draft.stages, estimates=True)
            unpaired_ms, gib, *likely = pairs.likely(whole, savings)
            bound = Bound(*likely)
            if bound.ms < unpaired_ms or not self._space.only_adds_pairs(setup):
                opening = partial(self._plan_or_wait, draft, Bound(unpaired_ms, gib))
                yield self.branch(Level.TIMED, setup, bound, opening)
        else:
            gib = max(peak_memory_gib(whole))  # Only another order of the jobs needs less.
            bound = Bound(wider.ms, wider.gib if setup.ep_overlap else gib)
            yield self.branch(Level.TIMED, setup, bound, partial(self._plan, draft))
        if gib > self._safe_gib:
            yield from self._offer_to_mend(draft, wider._replace(ms=bound.ms, gib=gib))

    def _offer_to_mend(self, draft: Draft, unsafe: Bound) -> Iterator[Branch]:
        setup, excess_gib = draft.setup, unsafe.gib - self._safe_gib
        is_near = excess_gib <= FREED_BY_SPLIT * self._safe_gib
        moves = self._space.may_mend("layer_split") and setup.pp > 1 and is_near
        recomputes = self._space.may_mend("recompute") and setup.recompute == "none"
        cost_ms = unsafe.redo_ms * excess_gib / max(excess_gib, unsafe.gib - unsafe.resident_gib)
        if moves:
            cost_ms = min(cost_ms, _MOVING_COST * unsafe.ms * excess_gib / unsafe.gib)
        if moves or recomputes:
            opening = partial(self._mend, draft, moves, recomputes)
            yield self.branch(Level.MENDING, setup, Bound(unsafe.ms + cost_ms, 0.0), opening)

    def _mend(self, draft: Draft, moves: bool, recomputes: bool) -> Iterator[Branch]:
        self._mends_left -= 1
        whole = self._with_jobs(draft)
        moved = fit_split(whole, quick=self._is_large) if moves else None
        recompute = self._recompute_evenly if self._space.recomputes_evenly else fit_recompute
        for mended in filter(None, (moved, recompute(whole) if recomputes else None)):
            yield from self.time(mended, Bound(0.0, 0.0))

    def _recompute_evenly(self, draft: Draft) -> Draft | None:
        """Return the draft with the fewest recomputed layers in every stage that make it safe."""
        order = draft.setup.schedule, draft.setup.virtual_stages
        if (setup := self._space.plan(draft.setup.replace(recompute="full"), order)) is None:
            return None
        placement = [stage.rank for stage in draft.stages]

        @cache
        def recomputing(count: int) -> Draft:
            return draft_jobs(setup.replace(recompute_layers=count), placement, draft.jobs)

        counts = range(1, max(len(stage.layers) for stage in draft.stages))
        index = bisect_left(counts, True, key=lambda count: draft_fit(recomputing(count)) == "safe")
        return recomputing(counts[index]) if index < len(counts) else None

    def _plan_or_wait(self, draft: Draft, unpaired: Bound) -> Iterator[Branch]:
        """Past the budget, a fixed `ep_overlap` waits for its turn by its time without pairs."""
        setup = draft.setup
        if self.gave_up_on_pairs and setup.ep_overlap and not self._space.only_adds_pairs(setup):
            self.ranked_without_pairs = True
            yield self.branch(Level.TIMED, setup, unpaired, partial(self._plan, draft))
        else:
            yield from self._plan(draft)

    def _plan(self, draft: Draft) -> Iterator[Branch]:
        self.planned += 1
        self._planner_work += pairs.planner_work(draft.setup)
        paired = add_pairs(self._with_jobs(draft))
        if paired.pairs or not self._space.only_adds_pairs(draft.setup):
            yield from self._keep(paired, Bound(score(paired), max(peak_memory_gib(paired))))

    def _keep(self, draft: Draft, bound: Bound) -> Iterator[Branch]:
        leaf = self.branch(Level.TIMED, draft.setup, bound, None)
        yield leaf._replace(is_optional=False, draft=packed_if_large(self._with_jobs(draft)))

    def _with_jobs(self, draft: Draft) -> Draft:
        setup = draft.setup
        jobs = self._many_jobs if is_large(setup) else self._jobs
        return draft if draft.jobs else replace(draft, jobs=jobs(setup.schedule, setup.shape))


def _jobs(schedule: str, shape: Shape) -> JobLists:
    return SCHEDULES[schedule].jobs(shape)
