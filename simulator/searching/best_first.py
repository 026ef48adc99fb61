"""Takes plans from the tree in order of speed, and opens only the branches that could matter.

When an exact plan comes to the top of the heap, every other plan is at least as slow. So the
first plans that fit are the best, and each one that needs less memory than all before it is on
the frontier.
"""

from collections.abc import Callable, Hashable, Iterable
from heapq import heappop, heappush
from itertools import count
from math import inf
from operator import attrgetter
from typing import NamedTuple

from pipeloom.simulator.costs.fit import Fit, memory_limits
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.packed_draft import PackedDraft, packed_if_large
from pipeloom.simulator.results.choice import Standing, in_order, near_tie
from pipeloom.simulator.searching.bounds import Bound, Want
from pipeloom.simulator.searching.branches import Branch, Level
from pipeloom.simulator.searching.timing import FREED_BY_SPLIT
from pipeloom.simulator.searching.tree import Tree
from pipeloom.simulator.spec.setup import Setup

FRONTIER_STEP = 0.9  # Each plan on the frontier needs at most this share of the last one's memory.
FRONTIER_SLOWEST = 1.5  # In a large search, it ends at this multiple of the best plan's time.
_LEANER_GIB = 1e-6
_ALMOST_DONE = 0.99
_VARIANT_KEYS = attrgetter("cp", "ep", "virtual_stages", "micro_batch_size", "recompute")


class Progress(NamedTuple):
    scored: int
    total: int
    best_ms: float | None
    share: float  # Of the candidates, those that are taken or ruled out.


class Found(NamedTuple):
    kept: Draft | PackedDraft
    ms: float
    gib: float

    @classmethod
    def of(cls, draft: Draft) -> "Found":
        return cls(packed_if_large(draft), score(draft), max(peak_memory_gib(draft)))

    @classmethod
    def at(cls, leaf: Branch) -> "Found":
        assert leaf.draft is not None and isinstance(leaf.bound, Bound)
        return cls(leaf.draft, leaf.bound.ms, leaf.bound.gib)

    @property
    def draft(self) -> Draft:
        return self.kept.unpack() if isinstance(self.kept, PackedDraft) else self.kept

    @property
    def outline(self) -> Draft:
        """The draft, for a reader that needs neither its jobs nor its pairs."""
        return self.kept.outline if isinstance(self.kept, PackedDraft) else self.kept

    @property
    def preference(self) -> tuple[float, float]:
        return self.ms / self.outline.setup.global_batch_size, self.gib

    def standing(self) -> Standing:
        return Standing.of(self.outline.setup, self.ms, self.gib)


Family = Callable[[Setup, str], Hashable]  # Of a layout under a schedule.


class Walk:
    """Finds the plans from which the winner, the best of `top` families and the frontier come."""

    def __init__(self, tree: Tree, base: Setup, top: int, family: Family, frontier: bool) -> None:
        self._tree, self._top, self._family, self._has_frontier = tree, top, family, frontier
        self._limits, self._near_tie = memory_limits(base), near_tie(base)
        self._taken: list[Found] = []
        self._families: dict[Fit, set[Hashable]] = {"safe": set(), "tight": set()}
        self._wants = [Want(self._limits.usable_gib)]  # For the winner and a faster tight plan.
        self._frontier_wants: list[Want] = []
        self._mended_want = Want(self._limits.safe_gib * (1 + FREED_BY_SPLIT), mends=True)
        self._heap: list[tuple[float, int, int, Branch]] = []
        self._turns = count()
        self._undecided = 0

    def run(self, report: Callable[[Progress], None]) -> list[Found]:
        tree = self._tree
        for root in tree.roots(self._limits.usable_gib):
            self._push(root)
            report(Progress(0, tree.candidates, None, 0.0))
        share = 0.0
        while self._heap:
            pushed, _, _, branch = heappop(self._heap)
            self._undecided -= branch.size
            rank, want = self._rank(branch)
            if rank > pushed:  # Less is wanted of it than when it was pushed.
                self._push(branch)
            elif branch.draft is not None:
                self._take(Found.at(branch))
            else:
                for narrower in branch.opened(want):
                    self._push(narrower)
                share = max(share, min(1 - self._undecided / tree.candidates, _ALMOST_DONE))
                best_ms = self._taken[0].ms if self._taken else None
                report(Progress(tree.timing.scored, tree.candidates, best_ms, share))
        return self._taken

    def _push(self, branch: Branch) -> None:
        if (rank := self._rank(branch)[0]) < inf:
            # Of equal plans the plainest comes first, and it leaves no want for the others.
            heappush(self._heap, (rank, branch.is_optional, next(self._turns), branch))
            self._undecided += branch.size

    def _rank(self, branch: Branch) -> tuple[float, Want | None]:
        """Return the least time per sequence of any plan in the branch that is still wanted."""
        timing, level = self._tree.timing, branch.level
        if branch.is_optional and timing.gave_up_on_winning_pairs:
            return inf, None
        wants = [self._mended_want] if level < Level.TIMED and timing.may_mend else []
        if level != Level.MENDING:
            wants += self._wants
            if not (branch.is_optional and timing.gave_up_on_pairs):
                wants += self._frontier_wants
                wants += self._list_wants(branch)
        least_ms, bound = branch.least_ms, branch.bound
        best: tuple[float, Want | None] = inf, None
        for want in wants:
            if least_ms > want.limit_ms or not (want.mends or bound.gib <= want.cap_gib):
                continue
            if (ms := branch.ms_for(want)) < best[0] and ms <= want.limit_ms:
                best = ms, want
        return best

    def _list_wants(self, branch: Branch) -> list[Want]:
        """Tight plans fill the list only if there are too few safe ones."""
        safe, tight = self._families.values()
        if len(safe) >= self._top or branch.bound.gib > self._limits.usable_gib:
            return []
        families: set[Hashable] = {None}  # Any of several.
        if branch.level >= Level.PLACED or self._family is not variant:
            families = {self._family(branch.layout, name) for name in branch.schedules}
        if not (unlisted := families - safe):
            return []
        has_place = len(safe | tight) < self._top and not unlisted <= tight
        return [Want(self._limits.usable_gib if has_place else self._limits.safe_gib)]

    def _take(self, found: Found) -> None:
        setup, (safe_gib, usable_gib) = found.outline.setup, self._limits
        self._taken.append(found)
        self._families[self._limits.fit(found.gib)].add(self._family(setup, setup.schedule))
        best = in_order(self._taken, Found.standing)[0]
        is_safe = best.gib <= safe_gib
        fastest_ms = min(
            each.preference[0] for each in self._taken if each.gib <= safe_gib or not is_safe
        )
        # A plan that is leaner and all but as fast takes the winner's place.
        self._wants = [Want(best.gib - _LEANER_GIB, fastest_ms * (1 + self._near_tie + 1e-9))]
        if not is_safe:
            self._wants.append(Want(safe_gib))
            return
        self._mended_want = self._mended_want._replace(limit_ms=fastest_ms)
        if not any(each.gib > safe_gib for each in self._taken):
            self._wants.append(Want(usable_gib, best.preference[0] * (1 - 1e-9)))
        if self._has_frontier:
            limit_ms = FRONTIER_SLOWEST * fastest_ms if self._tree.is_large else inf
            self._frontier_wants = [
                Want(_next_cap_gib(frontier_of(best, self._taken)[-1]), limit_ms)
            ]


def layout_and_schedule(layout: Setup, schedule: str) -> Hashable:
    return layout.tp, layout.pp, schedule


def variant(layout: Setup, schedule: str) -> Hashable:
    return layout.tp, layout.pp, schedule, _VARIANT_KEYS(layout)


def frontier_of(best: Found, plans: list[Found], is_large: bool = False) -> list[Found]:
    """Estimates can bring plans up a little out of turn, so they are sorted."""
    frontier, limit_ms = [best], FRONTIER_SLOWEST * best.preference[0] if is_large else inf
    for found in sorted(plans, key=lambda found: found.preference):
        if found.gib <= _next_cap_gib(frontier[-1]) and found.preference[0] <= limit_ms:
            frontier.append(found)
    return frontier


def least_memory(tree: Tree, report: Callable[[Progress], None]) -> Found | None:
    """Return the plan that needs the least memory, by the same walk in order of memory."""
    heap: list[tuple[float, int, Branch]] = []
    turns = count()

    def push(branches: Iterable[Branch]) -> None:
        for branch in branches:
            if branch.bound.gib < inf and not branch.is_optional and branch.level != Level.MENDING:
                # Of equals, the latest is the nearest to a plan.
                heappush(heap, (branch.bound.gib, -next(turns), branch))

    push(tree.roots(inf))
    while heap:
        branch = heappop(heap)[-1]
        if branch.draft is not None:
            return Found.at(branch)
        push(branch.opened(None))
        report(Progress(tree.timing.scored, tree.candidates, None, _ALMOST_DONE))
    return None


def _next_cap_gib(found: Found) -> float:
    return FRONTIER_STEP * found.gib if found.gib else -inf
