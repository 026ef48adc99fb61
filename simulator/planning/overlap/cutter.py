"""Cuts and prices the pairs of one draft. Pairs of the same stages share that work."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Literal

from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.costs.step import PairCost
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.overlap.best import best_cuts
from pipeloom.simulator.planning.overlap.lists import stage_lists
from pipeloom.simulator.planning.overlap.paddle import paddle_cuts
from pipeloom.simulator.planning.overlap.streams import OpLists, pauses, time_pair
from pipeloom.simulator.schedules.jobs import Cuts, Job, Kind, Pair

Rule = Literal["paddle", "best", "late"]
_ListsOf = Callable[[int, Kind, int], OpLists]


def late_cuts(lists: OpLists) -> Cuts:
    """Interleave only the backward's second half, for a forward whose input comes late."""
    stops = pauses(lists.backward)
    start = stops[len(stops) // 2 - 1] if len(stops) > 1 else 0
    cuts = best_cuts(lists._replace(backward=lists.backward[start:]))
    return cuts._replace(backward=tuple(start + cut for cut in cuts.backward))


_RULES: dict[Rule, Callable[[OpLists], Cuts]] = {
    "paddle": paddle_cuts,
    "best": best_cuts,
    "late": late_cuts,
}


class Cutter:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        # The caches belong to the instance. They do not refer to it, so that it and its draft go
        # at once, even while the garbage collector is paused.
        lists = cache(partial(_stage_lists, draft))
        self._cuts = cache(partial(_cuts, lists))
        self._cost = cache(partial(_cost, draft, lists))

    def cut(self, backward: Job, forward: Job, rule: Rule) -> Pair | None:
        """Return the pair, or None if the rule puts nothing under the backward."""
        cuts = self._cuts(backward.stage, backward.kind, forward.stage, rule)
        return Pair(backward, forward, cuts) if any(cuts.forward) else None

    def priced(self, pairs: Mapping[Job, Pair]) -> Draft:
        """Return the draft with exactly these pairs."""
        costs = {
            backward: self._cost(backward.stage, backward.kind, forward.stage, cuts)
            for backward, forward, cuts in pairs.values()
        }
        return replace(self._draft, pairs=pairs, costs=replace(self._draft.costs, pairs=costs))


def _stage_lists(draft: Draft, backward: int, kind: Kind, forward: int) -> OpLists:
    stages = draft.stages
    return stage_lists(draft.setup, stages[backward], kind, stages[forward])


def _cuts(lists_of: _ListsOf, backward: int, kind: Kind, forward: int, rule: Rule) -> Cuts:
    return _RULES[rule](lists_of(backward, kind, forward))


def _cost(
    draft: Draft, lists_of: _ListsOf, backward: int, kind: Kind, forward: int, cuts: Cuts
) -> PairCost:
    lists = lists_of(backward, kind, forward)
    if not _are_valid(cuts, lists):
        raise PlanError(
            f"the overlap cuts of stage {backward} do not fit its ops. Both halves need as "
            "many, in rising order, and a backward is cut only right after a collective."
        )
    start_us, backward_end_us, end_us = _moments(lists, cuts)
    overhead_us = draft.setup.device.job_overhead_us
    scale = dict(draft.setup.slow_ranks).get(draft.stages[backward].rank, 1.0) / 1e3
    return PairCost(
        (start_us + overhead_us) * scale,
        (backward_end_us + overhead_us) * scale,
        (end_us + 2 * overhead_us) * scale,
    )


@lru_cache(maxsize=256)
def _moments(lists: OpLists, cuts: Cuts) -> tuple[float, float, float]:
    return time_pair(lists, cuts)[1:]


def _are_valid(cuts: Cuts, lists: OpLists) -> bool:
    backward, forward = cuts
    return (
        len(backward) == len(forward)
        and list(backward) == sorted(set(backward) & set(pauses(lists.backward)))
        and list(forward) == sorted(forward)
        and 0 < max(forward, default=0) <= len(lists.forward)
    )
