"""Finds the best way to train a model on a number of GPUs."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from operator import attrgetter

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.costs.resident_memory import reserve_gib
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.result import scored
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.searching.answer import Ranked, Search
from pipeloom.simulator.searching.best_first import Found, Progress, Walk, frontier_of, least_memory
from pipeloom.simulator.searching.branches import Tree
from pipeloom.simulator.searching.near_misses import near_misses
from pipeloom.simulator.searching.question import read_question
from pipeloom.simulator.searching.reasons import slowdown, why_lost
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.typical_error import typical_error

__all__ = ["Progress", "Search", "search"]

MAX_TOP = 100
_AUTO_LAYOUTS = 3
_MEMORY_KEYS = (
    *("tp", "pp", "dp", "micro_batch_size", "recompute", "zero", "sequence_parallel"),
    "schedule",
)


@gc_paused()
def search(
    scenario: Scenario,
    gpus: int | None = None,
    *,
    framework: str | None = None,
    top: int = 10,
    progress: Callable[[Progress], None] | None = None,
) -> Search:
    """Return the `top` fastest plans on exactly `gpus` GPUs. Keys that are set stay fixed.

    `framework` is megatron, torch or paddle. `progress` is called often, and may raise to stop.
    """
    if not 1 <= top <= MAX_TOP:
        error = InputError if top < 1 else LimitError
        raise error(f"top should be from 1 to {MAX_TOP}; it is {top}.", "top")
    question = read_question(scenario, gpus, framework)
    space, base = Space(question), question.base
    tree, report = Tree(space), progress or (lambda _: None)
    best, frontier = _best_and_frontier(space, tree, top, report)
    report(Progress(tree.scored, tree.candidates, best[0].ms, 1.0))
    notes = question.notes + _notes(space, tree, fits=bool(frontier))
    has_neighbours = frontier and not question.wants_auto
    misses, notes_on_misses = near_misses(space, best[0]) if has_neighbours else ([], [])
    margin = 0.0 if base.costs else typical_error(base)
    ranked = _ranked(best, frontier, margin)
    return Search(
        gpus=question.gpus,
        framework=framework and framework.strip().lower(),
        near_misses=misses,
        notes=notes + notes_on_misses,
        tie_margin=margin,
        candidates=tree.candidates,
        scored=tree.scored,
        ranked=[ranked[id(found)] for found in best],
        ranked_frontier=[ranked[id(found)] for found in frontier],
    )


def _best_and_frontier(
    space: Space, tree: Tree, top: int, report: Callable[[Progress], None]
) -> tuple[list[Found], list[Found]]:
    """Where nothing fits, return the plan that needs the least memory, and no frontier."""
    question, base = space.question, space.question.base
    # As `memory.usable_gib` has it, which needs a draft.
    cap_gib = base.memory_gib - (0.0 if base.costs else reserve_gib(base)) + 1e-9
    listed = min(top, _AUTO_LAYOUTS) if question.wants_auto else top
    best, frontier = Walk(tree, cap_gib, listed, _family(space, tree, top)).run(report)
    if not best:
        if (nearest := least_memory(tree, report)) is None:
            raise space.emptiness()
        best = [nearest]
    if not question.wants_auto:
        return best, frontier
    budget_s = question.fixed.get("auto_budget_s", 0.0)
    setups = (replace(found.outline.setup, schedule=AUTO, auto_budget_s=budget_s) for found in best)
    best = sorted(map(Found.of, map(make_draft, setups)), key=attrgetter("preference"))
    return best, frontier_of([found for found in best if found.gib <= cap_gib])


def _family(space: Space, tree: Tree, top: int) -> Callable[[Setup], Hashable]:
    """List one plan per layout and schedule, unless the fixed keys leave too few of those."""
    if space.question.wants_auto:
        return attrgetter("tp", "pp")
    layouts = {(root.setups[0].tp, root.setups[0].pp): root.setups[0] for root in tree.roots}
    if sum(len(dict(space.orders(layout))) for layout in layouts.values()) >= top:
        return attrgetter("tp", "pp", "schedule")
    return attrgetter("tp", "pp", "schedule", "virtual_stages", "micro_batch_size", "recompute")


def _ranked(best: list[Found], frontier: list[Found], margin: float) -> dict[int, Ranked]:
    """Score each plan once, though it may be both listed and on the frontier."""
    winner = best[0]
    has_tie = any(slowdown(found, winner) <= margin for found in best[1:])
    ranked = {id(winner): Ranked(scored(winner.draft), 0.0, has_tie, None)}
    for found in best + frontier:
        if id(found) not in ranked:
            loss, result = slowdown(found, winner), scored(found.draft)
            ranked[id(found)] = Ranked(result, loss, loss <= margin, why_lost(found, winner))
    return ranked


def _notes(space: Space, tree: Tree, fits: bool) -> list[str]:
    fixed = space.question.fixed
    notes = [
        f"{why}, so the plans where that goes against {setting(key, fixed[key])} were left out."
        for key, why in space.clashes.items()
    ]
    if space.question.wants_auto:
        hint = "" if "auto_budget_s" in fixed else ", without its solver: set auto_budget_s"
        notes.append(f"Auto ran on the layouts where named schedules do best{hint}.")
    if tree.gave_up_on_pairs:
        notes.append(
            f"tp_overlap: best is slow to plan, so only the {tree.planned} most promising plans "
            "were tried with it. Set it in the scenario to try it on all."
        )
    if tree.ranked_without_pairs:
        notes.append(
            "ep_overlap is slow to plan, so all but the most promising plans were chosen by their "
            "time without it. Fix pp or the schedule to try it on more of the rest."
        )
    if not fits and (keys := [key for key in _MEMORY_KEYS if key in fixed]):
        notes.append(f"The scenario fixes {', '.join(keys)}. Unset, they might save memory.")
    return notes
