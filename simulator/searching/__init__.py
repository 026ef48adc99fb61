"""Finds the best way to train a model on a number of GPUs."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from math import prod

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.choice import faster_tight, in_order
from pipeloom.simulator.results.gpu_counts import fewest
from pipeloom.simulator.results.result import Result, scored
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.searching.answer import Ranked, Search
from pipeloom.simulator.searching.best_first import (
    Family,
    Found,
    Progress,
    Walk,
    frontier_of,
    layout_and_schedule,
    least_memory,
    variant,
)
from pipeloom.simulator.searching.near_misses import near_misses
from pipeloom.simulator.searching.question import Question, read_question
from pipeloom.simulator.searching.reasons import explainer, slowdown
from pipeloom.simulator.searching.simpler import with_zero_1
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.searching.tree import Tree
from pipeloom.simulator.spec.mesh import AXES
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.typical_error import typical_error

__all__ = ["Progress", "Search", "best_plan", "search"]

MAX_TOP = 100
_AUTO_LAYOUTS = 3
_PAIRINGS = (("tp_overlap", "best"), ("ep_overlap", True))
_MEMORY_KEYS = (
    *("tp", "cp", "pp", "dp", "ep", "expert_tp", "micro_batch_size", "recompute", "zero"),
    *("sequence_parallel", "schedule"),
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
    """Return the `top` best plans on exactly `gpus` GPUs. Keys that are set stay fixed.

    `framework` is a name that `--for` takes. `progress` is called often, and may raise to stop.
    """
    if not 1 <= top <= MAX_TOP:
        error = InputError if top < 1 else LimitError
        raise error(f"top should be from 1 to {MAX_TOP}; it is {top}.", "top")
    question = read_question(scenario, gpus, framework)
    space, base = Space(question), question.base
    tree, report = Tree(space), progress or (lambda _: None)
    family = _family(space, tree, top)
    plans = _plans(space, tree, top, family, report, frontier=True)
    if not plans:
        if (nearest := least_memory(tree, report)) is None:
            raise space.emptiness()
        plans = _with_auto(space, [nearest])
    best, fits = plans[0], plans[0].standing().fit != "no"
    listed = _listed(plans, family if not question.wants_auto else variant, top)
    frontier = frontier_of(best, plans, tree.is_large) if fits else []
    tight = faster_tight(plans, Found.standing)
    if fits:
        plain = _plainer(space, plans, [*listed, *frontier])
        best, *others = (plain[id(found)] for found in listed)
        listed = [best, *sorted(others, key=lambda found: found.standing()[:2])]
        frontier = [plain[id(found)] for found in frontier]
    report(Progress(tree.timing.scored, tree.candidates, best.ms, 1.0))
    notes = question.notes + _notes(space, tree, fits)
    has_neighbours = fits and not question.wants_auto
    misses, notes_on_misses = near_misses(space, best) if has_neighbours else ([], [])
    margin = 0.0 if base.costs else typical_error(base)
    ranked = _ranked(listed, [*frontier, tight] if tight else frontier, margin)
    return Search(
        gpus=question.gpus,
        framework=framework and framework.strip().lower(),
        near_misses=misses,
        notes=notes + notes_on_misses,
        tie_margin=margin,
        candidates=tree.candidates,
        scored=tree.timing.scored,
        proved=tree.proves and not question.wants_auto,
        ranked=[ranked[id(found)] for found in listed],
        ranked_frontier=[ranked[id(found)] for found in frontier],
        ranked_tight=tight and ranked[id(tight)],
        find_larger=partial(_on_more_gpus, scenario, question, framework),
    )


@gc_paused()
def best_plan(
    scenario: Scenario,
    gpus: int | None = None,
    *,
    framework: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Result | None:
    """Return the plan that `search` recommends, and no more. None says that nothing fits."""
    space = Space(read_question(scenario, gpus, framework))
    tree = Tree(space)
    if not tree.layouts:
        raise space.emptiness()
    family = _family(space, tree, 1)
    plans = _plans(space, tree, 1, family, progress or (lambda _: None), frontier=False)
    if not plans or plans[0].standing().fit == "no":
        return None
    return scored(_plainer(space, plans, plans[:1])[id(plans[0])].draft)


def _plainer(space: Space, plans: list[Found], shown: list[Found]) -> dict[int, Found]:
    """Return each shown plan by its id, with `zero` 1 where that is a near tie.

    The winner must stay in a near tie with the fastest plan that fits as well.
    """
    fit, _, _, near_tie = plans[0].standing()
    limits_ms = {id(found): found.preference[0] for found in shown}
    limits_ms[id(plans[0])] = min(
        each.preference[0] for each in plans if each.standing().fit == fit
    )
    by_id = {id(found): found for found in shown}
    return {
        key: with_zero_1(space, found, limits_ms[key] * (1 + near_tie))
        for key, found in by_id.items()
    }


def _on_more_gpus(scenario: Scenario, question: Question, framework: str | None) -> Result | None:
    """Return the best plan on the fewest GPUs that fit, as `size` finds them."""
    if scenario.costs is not None:
        return None
    if scenario.model_fields_set >= {"tp", "pp", "dp"}:
        scenario = scenario.replace(dp=None)

    @cache
    def plan(gpus: int) -> Result | None:
        with suppress(InputError):
            return best_plan(scenario, gpus, framework=framework)
        return None

    unit = prod(getattr(scenario, axis) for axis in AXES)
    gpus = fewest(question.base, lambda gpus: bool(plan(gpus)), question.gpus + 1, unit)
    return plan(gpus) if gpus else None


def _plans(
    space: Space,
    tree: Tree,
    top: int,
    family: Family,
    report: Callable[[Progress], None],
    frontier: bool,
) -> list[Found]:
    """Return plans that fit, the recommended one first."""
    question = space.question
    if question.wants_auto:
        top, frontier = min(top, _AUTO_LAYOUTS), False
    plans = in_order(Walk(tree, question.base, top, family, frontier).run(report), Found.standing)
    return _with_auto(space, _listed(plans, family, top)) if question.wants_auto else plans


def _with_auto(space: Space, plans: list[Found]) -> list[Found]:
    """Return them under Auto, if that is what the scenario asks for."""
    if not space.question.wants_auto:
        return plans
    keys = {"schedule": AUTO, "auto_budget_s": space.question.fixed.get("auto_budget_s", 0.0)}
    if space.may_mend("layer_split"):  # It keeps Auto's orders safe.
        keys["layer_split"] = "fit"
    drafts = (make_draft(found.outline.setup.replace(**keys)) for found in plans)
    return in_order(map(Found.of, drafts), Found.standing)


def _listed(plans: list[Found], family: Family, top: int) -> list[Found]:
    """Return the first of each family."""
    firsts: dict[Hashable, Found] = {}
    for found in plans:
        firsts.setdefault(family(setup := found.outline.setup, setup.schedule), found)
    return [*firsts.values()][:top]


def _family(space: Space, tree: Tree, top: int) -> Family:
    """List one plan per layout and schedule, unless the fixed keys leave too few of those."""
    if space.question.wants_auto:
        return lambda layout, _: (layout.tp, layout.pp)
    layouts = {(layout.tp, layout.pp): layout for layout in tree.layouts}
    schedules = sum(len(dict(space.orders(layout))) for layout in layouts.values())
    return layout_and_schedule if schedules >= top else variant


def _ranked(best: list[Found], others: list[Found], margin: float) -> dict[int, Ranked]:
    """Score each plan once, though it may be both listed and on the frontier."""
    winner, why_lost = best[0], explainer(best[0])
    has_tie = any(abs(slowdown(found, winner)) <= margin for found in best[1:])
    ranked = {id(winner): Ranked(scored(winner.draft), 0.0, has_tie, None)}
    for found in best + others:
        if id(found) not in ranked:
            loss, result = slowdown(found, winner), scored(found.draft)
            ranked[id(found)] = Ranked(result, loss, abs(loss) <= margin, why_lost(found))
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
    if not tree.proves:
        notes.append(
            f"Estimates ruled out most of the {tree.candidates:,} candidates, so a slightly better "
            "plan may exist. Every plan that is shown was simulated in full."
        )
    keys = [setting(*each) for each in _PAIRINGS if tree.tries(*each)]
    if tree.timing.gave_up_on_pairs and keys:
        count = tree.timing.planned
        tried = f"{count} most promising plans were" if count > 1 else "most promising plan was"
        notes.append(
            f"Overlapped pairs are slow to plan, so only the {tried} tried with them. "
            f"Set {' or '.join(keys)} in the scenario to try that on more."
        )
    if tree.timing.ranked_without_pairs:
        notes.append(
            "ep_overlap is slow to plan, so all but the most promising plans were chosen by their "
            "time without it. Fix pp or the schedule to try it on more of the rest."
        )
    if not fits and (keys := [key for key in _MEMORY_KEYS if key in fixed]):
        notes.append(f"The scenario fixes {', '.join(keys)}. Unset, they might save memory.")
    return notes
