"""Cuts and prices the pairs of one draft. Pairs of the same stages share that work."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Literal

from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.costs.step import PairCost
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.overlap.best import best_cuts
from pipeloom.simulator.planning.overlap.lists import (
    ALL_TRAFFIC,
    EXPERT_TRAFFIC,
    OTHER_TRAFFIC,
    Hidden,
    stage_lists,
    ways_to_hide,
)
from pipeloom.simulator.planning.overlap.memory import added_gib, levels_gib
from pipeloom.simulator.planning.overlap.paddle import paddle_cuts
from pipeloom.simulator.planning.overlap.streams import OpLists, pauses, time_pair
from pipeloom.simulator.schedules.jobs import Cuts, Job, Kind, Pair

Rule = Literal["paddle", "best", "late", "experts", "experts_late", "all"]
_ListsOf = Callable[[int, Kind, int, Hidden], OpLists]


def late_cuts(lists: OpLists) -> Cuts:
    """Interleave only the backward's second half, for a forward whose input comes late."""
    stops = pauses(lists.backward)
    start = stops[len(stops) // 2 - 1] if len(stops) > 1 else 0
    cuts = best_cuts(lists._replace(backward=lists.backward[start:]))
    return cuts._replace(backward=tuple(start + cut for cut in cuts.backward))


# How each rule cuts, and around which collectives.
_RULES: dict[Rule, tuple[Callable[[OpLists], Cuts], Hidden]] = {
    "paddle": (paddle_cuts, OTHER_TRAFFIC),
    "best": (best_cuts, OTHER_TRAFFIC),
    "late": (late_cuts, OTHER_TRAFFIC),
    "experts": (best_cuts, EXPERT_TRAFFIC),
    "experts_late": (late_cuts, EXPERT_TRAFFIC),
    "all": (best_cuts, ALL_TRAFFIC),
}


class Cutter:
    """It serves any order of the draft's jobs."""

    def __init__(self, draft: Draft) -> None:
        # The caches belong to the instance. They do not refer to it, so that it and its draft go
        # at once, even while the garbage collector is paused.
        lists = cache(partial(_stage_lists, draft))
        self._alike = _first_alike(draft)
        self._cuts = cache(partial(_cuts, lists))
        self._cost = cache(partial(_cost, draft, lists, self._alike))

    def cut(self, backward: Job, forward: Job, rule: Rule) -> Pair | None:
        """Return the pair, or None if the rule puts nothing under the backward."""
        alike = self._alike
        cuts = self._cuts(alike[backward.stage], backward.kind, alike[forward.stage], rule)
        return Pair(backward, forward, cuts) if any(cuts.forward) else None

    def priced(self, draft: Draft, pairs: Mapping[Job, Pair]) -> Draft:
        """Return the draft with exactly these pairs."""
        known: dict[tuple[int, Kind, int, int], PairCost] = {}  # Cuts are shared, and slow to hash.
        costs = {}
        for backward, forward, cuts in pairs.values():
            if (key := (backward[0], backward[1], forward[0], id(cuts))) not in known:
                known[key] = self._cost(*key[:3], cuts)
            costs[backward] = known[key]
        return replace(draft, pairs=pairs, costs=replace(draft.costs, pairs=costs))


def _first_alike(draft: Draft) -> list[int]:
    """Return, for each stage, the first one that has the same op lists."""
    blocks = block_costs(draft.setup)
    firsts: dict[object, int] = {}
    return [
        firsts.setdefault((blocks.indexes(stage), stage.has_embedding, stage.has_head), index)
        for index, stage in enumerate(draft.stages)
    ]


def _stage_lists(draft: Draft, backward: int, kind: Kind, forward: int, hidden: Hidden) -> OpLists:
    stages = draft.stages
    return stage_lists(draft.setup, stages[backward], kind, stages[forward], hidden)


def _cuts(lists_of: _ListsOf, backward: int, kind: Kind, forward: int, rule: Rule) -> Cuts:
    cut, hidden = _RULES[rule]
    return cut(lists_of(backward, kind, forward, hidden))


def _cost(
    draft: Draft,
    lists_of: _ListsOf,
    alike: list[int],
    backward: int,
    kind: Kind,
    forward: int,
    cuts: Cuts,
) -> PairCost:
    setup, stages = draft.setup, draft.costs.stages
    ways = ways_to_hide(setup)
    options = (lists_of(alike[backward], kind, alike[forward], hidden) for hidden in ways)
    moments = [_moments(lists, cuts) for lists in options if _are_valid(cuts, lists)]
    if not moments:
        raise PlanError(
            f"the overlap cuts of stage {backward} do not fit its ops. Both halves need as "
            "many, in rising order, and a backward is cut only right after a collective."
        )
    start_us, backward_end_us, end_us = min(moments, key=itemgetter(2))
    overhead_us = setup.device.job_overhead_us
    scale = dict(setup.slow_ranks).get(draft.stages[backward].rank, 1.0) / 1e3
    fsdp_ms = stages[backward].jobs[kind].fsdp_ms  # It is in no op list.
    return PairCost(
        (start_us + overhead_us) * scale + fsdp_ms,
        (backward_end_us + overhead_us) * scale + fsdp_ms,
        (end_us + 2 * overhead_us) * scale + fsdp_ms + stages[forward].jobs["F"].fsdp_ms,
        _added_gib(draft, backward, kind, forward, cuts),
    )


def _added_gib(draft: Draft, backward: int, kind: Kind, forward: int, cuts: Cuts) -> float:
    setup, stages = draft.setup, draft.stages
    if not setup.ep_overlap:
        return draft.costs.stages[forward].activation_gib
    levels = levels_gib(setup, stages[backward], kind), levels_gib(setup, stages[forward], "F")
    return added_gib(*levels, cuts)


@lru_cache(maxsize=256)
def _moments(lists: OpLists, cuts: Cuts) -> tuple[float, float, float]:
    _, start_us, backward_end_us, end_us = time_pair(lists, cuts)
    stretch = lists.host_us / end_us if lists.host_us > end_us > 0 else 1.0
    return start_us * stretch, backward_end_us * stretch, end_us * stretch


def _are_valid(cuts: Cuts, lists: OpLists) -> bool:
    backward, forward = cuts
    return (
        len(backward) == len(forward)
        and list(backward) == sorted(set(backward) & set(pauses(lists.backward)))
        and list(forward) == sorted(forward)
        and 0 < max(forward, default=0) <= len(lists.forward)
    )
