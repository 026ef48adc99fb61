"""Takes plans from the tree in order of speed, and opens only the branches that could matter.

When an exact plan comes to the top of the heap, every other plan is at least as slow. So the
first plans that fit are the best, and each one that needs less memory than all before it is on
the frontier.
"""

from collections.abc import Callable, Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.packed_draft import PackedDraft, packed_if_large
from pipeloom.simulator.searching.branches import Branch, Tree
from pipeloom.simulator.spec.setup import Setup

FRONTIER_STEP = 0.9  # Each plan on the frontier needs at most this share of the last one's memory.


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


class Walk:
    """Finds the fastest plans that fit: the best of `top` families, and the frontier."""

    def __init__(
        self, tree: Tree, usable_gib: float, top: int, family: Callable[[Setup], Hashable]
    ) -> None:
        self._tree, self._usable_gib, self._top, self._family = tree, usable_gib, top, family
        self._best: dict[Hashable, Found] = {}
        self._frontier: list[Found] = []
        self._frontier_cap_gib = usable_gib
        self._heap: list[tuple[float, float, int, Branch]] = []
        self._turns = count()
        self._undecided = 0

    def run(self, report: Callable[[Progress], None]) -> tuple[list[Found], list[Found]]:
        for root in self._tree.roots:
            self._push(root)
        share = 0.0
        while self._heap:
            rank, _, _, branch = heappop(self._heap)
            self._undecided -= branch.size
            if self._rank(branch) > rank:  # Less is wanted of it than when it was pushed.
                self._push(branch)
            elif branch.draft is not None:
                self._take(Found(branch.draft, branch.bound.ms, branch.bound.gib))
            elif branch.open is not None:
                for narrower in branch.open():
                    self._push(narrower)
                share = max(share, 1 - self._undecided / self._tree.candidates)
                best_ms = self._frontier[0].ms if self._frontier else None
                report(Progress(self._tree.scored, self._tree.candidates, best_ms, share))
        # Estimates of overlapped pairs can bring plans up a little out of turn.
        best = sorted(self._best.values(), key=lambda found: found.preference)
        return best, frontier_of(best[:1] + self._frontier)

    def _push(self, branch: Branch) -> None:
        if (rank := self._rank(branch)) < inf:
            heappush(self._heap, (rank, branch.bound.gib, next(self._turns), branch))
            self._undecided += branch.size

    def _rank(self, branch: Branch) -> float:
        """Return the least time per sequence of any plan in the branch that is still wanted."""
        tree = self._tree
        if tree.gave_up_on_pairs and branch.draft is None and tree.is_optional_pairing(branch):
            return inf
        listable = len(self._best) < self._top and (
            branch.is_root or any(self._family(setup) not in self._best for setup in branch.setups)
        )
        cap_gib = self._usable_gib if listable else self._frontier_cap_gib
        return branch.bound.ms_within(cap_gib) / branch.setups[0].global_batch_size

    def _take(self, found: Found) -> None:
        if len(self._best) < self._top:
            self._best.setdefault(self._family(found.outline.setup), found)
        if found.gib <= self._frontier_cap_gib:
            self._frontier.append(found)
            self._frontier_cap_gib = _next_cap_gib(found)
        # Pruned now, and not when it is popped, so that the progress counts it.
        self._heap = [entry for entry in self._heap if self._rank(entry[-1]) < inf]
        heapify(self._heap)
        self._undecided = sum(entry[-1].size for entry in self._heap)


def frontier_of(plans: list[Found]) -> list[Found]:
    frontier: list[Found] = []
    for found in sorted(plans, key=lambda found: found.preference):
        if not frontier or found.gib <= _next_cap_gib(frontier[-1]):
            frontier.append(found)
    return frontier


def least_memory(tree: Tree, report: Callable[[Progress], None]) -> Found | None:
    """Return the plan that needs the least memory, by the same walk in order of memory."""
    heap = [(root.bound.gib, turn, root) for turn, root in enumerate(tree.roots)]
    heapify(heap)
    turns = count(len(heap))
    while heap:
        branch = heappop(heap)[-1]
        if branch.draft is not None:
            return Found(branch.draft, branch.bound.ms, branch.bound.gib)
        if branch.open is not None and not tree.is_optional_pairing(branch):
            for narrower in branch.open():
                heappush(heap, (narrower.bound.gib, next(turns), narrower))
            report(Progress(tree.scored, tree.candidates, None, 1.0))
    return None


def _next_cap_gib(found: Found) -> float:
    return FRONTIER_STEP * found.gib if found.gib else -inf
