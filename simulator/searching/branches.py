"""The search tree. Opening a branch gives narrower ones with tighter bounds, down to exact plans.

layout -> stages, split and priced -> a schedule's outline -> its score -> its memory
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.packed_draft import PackedDraft, is_large, packed_if_large
from pipeloom.simulator.planning.drafts import draft_schedule
from pipeloom.simulator.planning.layer_split import split_layers
from pipeloom.simulator.planning.overlap.pairs import add_pairs, may_pair
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import JobLists
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.schedules.stages import make_stages
from pipeloom.simulator.searching import pairs
from pipeloom.simulator.searching.bounds import Bound, Priced, layout_bound
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.spec.scenario import SplitRule
from pipeloom.simulator.spec.setup import Setup

# Both in `planner_work`. They are counts, not times, so that a search always gives the same answer.
_SMALL_SPACE = 40_000_000  # Over all candidates, most of which will be pruned.
_PLANNER_BUDGET = 900_000


class Branch(NamedTuple):
    setups: tuple[Setup, ...]  # Its plans. At the root, only their layout.
    size: int  # How many candidates it stands for.
    bound: Bound
    open: Callable[[], Iterator["Branch"]] | None
    # In place of `open`, when the bound is this plan's true figures.
    draft: Draft | PackedDraft | None = None
    is_root: bool = False


class Tree:
    def __init__(self, space: Space) -> None:
        self._space = space
        sizes = {
            each: len(space.orders(each)) * len(space.splits(each)) for each in space.layouts()
        }
        self.candidates = sum(sizes.values())
        self.scored = 0
        self.planned = 0  # How often the overlap planner ran.
        self.ranked_without_pairs = False
        work = sum(size * pairs.planner_work(layout) for layout, size in sizes.items())
        self._estimates_pairs = work > _SMALL_SPACE
        self._share_saved = pairs.USUAL_SHARE_SAVED if self._estimates_pairs else 1.0
        self._pairs_are_optional = not (
            "tp_overlap" in space.question.fixed or space.question.base.ep_overlap
        )
        self._planner_work = 0
        # Job lists are large, so few are kept, and a branch that waits its turn holds none.
        self._jobs = lru_cache(maxsize=16)(_jobs)
        self._many_jobs = lru_cache(maxsize=1)(_jobs)
        self.roots = [self._root(layout, size) for layout, size in sizes.items()]

    def is_optional_pairing(self, branch: Branch) -> bool:
        """Say whether a branch only adds overlapped pairs to the plans of another."""
        return self._pairs_are_optional and may_pair(branch.setups[0])

    @property
    def gave_up_on_pairs(self) -> bool:
        spent = self._planner_work >= _PLANNER_BUDGET
        return spent and self._estimates_pairs and self._pairs_are_optional

    def _root(self, layout: Setup, size: int) -> Branch:
        bound = layout_bound(layout, self._share_saved)
        return Branch((layout,), size, bound, partial(self._place, layout), is_root=True)

    def _place(self, layout: Setup) -> Iterator[Branch]:
        space = self._space
        for variant in space.transfers(layout):
            by_placement: dict[tuple[int, ...], list[Setup]] = {}
            for setup in filter(
                None, (space.plan(variant, order) for order in space.orders(layout))
            ):
                if setup.own_jobs is None:
                    placement = SCHEDULES[setup.schedule].placement(setup.shape)
                    by_placement.setdefault(placement, []).append(setup)
                else:
                    for rule in space.splits(layout):
                        yield from self._plan(draft_schedule(replace(setup, layer_split=rule)))
            for placement, setups in by_placement.items():
                yield from self._price(tuple(setups), placement)

    def _price(self, setups: tuple[Setup, ...], placement: tuple[int, ...]) -> Iterator[Branch]:
        """Price the stages once for all the schedules that place and split them alike."""
        splits = set()
        for rule in self._space.splits(setups[0]):
            setup = replace(setups[0], layer_split=rule)
            if (split := split_layers(setup, placement)) in splits:
                continue
            splits.add(split)
            stages = make_stages(placement, split)
            paired = may_pair(setup)
            savings = pairs.savings_ms(setup, stages, self._share_saved) if paired else None
            priced = Priced(setup, stages, price(setup, stages), savings, self._estimates_pairs)
            opening = partial(self._warm_up, setups, rule, priced)
            yield Branch(setups, len(setups), priced.bound, opening)

    def _warm_up(
        self, setups: tuple[Setup, ...], rule: SplitRule, priced: Priced
    ) -> Iterator[Branch]:
        for setup in setups:
            bound = priced.warm_up_bound(setup.schedule)
            yield Branch((setup,), 1, bound, partial(self._outline, setup, rule, priced))

    def _outline(self, setup: Setup, rule: SplitRule, priced: Priced) -> Iterator[Branch]:
        if priced.savings_ms and self._pairs_are_optional and not priced.can_pair(setup.schedule):
            return
        draft = Draft(replace(setup, layer_split=rule), priced.stages, (), priced.costs)
        bound = priced.schedule_bound(setup.schedule)
        if not priced.savings_ms:
            opening = partial(self._score, draft, bound)
        elif self._estimates_pairs:
            opening = partial(self._estimate, draft, bound, priced.savings_ms)
        else:
            opening = partial(self._plan, draft)
        yield Branch((setup,), 1, bound, opening)

    def _score(self, draft: Draft, bound: Bound) -> Iterator[Branch]:
        self.scored += 1
        ms = score(self._with_jobs(draft))
        yield Branch((draft.setup,), 1, bound._replace(ms=ms), partial(self._measure, draft, ms))

    def _estimate(self, draft: Draft, bound: Bound, savings: pairs.Savings) -> Iterator[Branch]:
        whole = self._with_jobs(draft)
        bound, opening = (
            bound._replace(ms=pairs.likely_ms(whole, savings)),
            partial(self._plan, draft),
        )
        if draft.setup.ep_overlap:  # Pairs hardly save memory.
            bound = bound._replace(gib=max(peak_memory_gib(whole)))
            opening = partial(self._plan_or_wait, draft, bound)
        yield Branch((draft.setup,), 1, bound, opening)

    def _plan_or_wait(self, draft: Draft, bound: Bound) -> Iterator[Branch]:
        """Past the planner's budget, a plan waits for its turn by its time without pairs."""
        if self._planner_work < _PLANNER_BUDGET:
            yield from self._plan(draft)
            return
        self.ranked_without_pairs = True
        unpaired = bound._replace(ms=score(self._with_jobs(draft)))
        yield Branch((draft.setup,), 1, unpaired, partial(self._plan, draft))

    def _plan(self, draft: Draft) -> Iterator[Branch]:
        self.scored += 1
        self.planned += may_pair(draft.setup)
        self._planner_work += pairs.planner_work(draft.setup)
        paired = add_pairs(self._with_jobs(draft))
        if paired.pairs or not (may_pair(draft.setup) and self._pairs_are_optional):
            yield from self._measure(paired, score(paired))

    def _measure(self, draft: Draft, ms: float) -> Iterator[Branch]:
        draft = self._with_jobs(draft)
        bound = Bound(ms, max(peak_memory_gib(draft)))
        yield Branch((draft.setup,), 1, bound, None, packed_if_large(draft))

    def _with_jobs(self, draft: Draft) -> Draft:
        setup = draft.setup
        jobs = self._many_jobs if is_large(setup) else self._jobs
        return draft if draft.jobs else replace(draft, jobs=jobs(setup.schedule, setup.shape))


def _jobs(schedule: str, shape: Shape) -> JobLists:
    return SCHEDULES[schedule].jobs(shape)
