"""How the plans that are one change away from the best would do."""

from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any, NamedTuple

from pipeloom.simulator.base.wording import duration, setting
from pipeloom.simulator.costs.fit import Fit
from pipeloom.simulator.planning.overlap.lists import pairs_for_tp
from pipeloom.simulator.planning.overlap.pairs import may_pair
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.searching.best_first import Found
from pipeloom.simulator.searching.reasons import explainer
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.spec.setup import Setup

Changes = dict[str, Any]

_MOST_NEAR_MISSES = 12
_DEGREES = ("tp", "cp", "pp")


class _NearMissFields(NamedTuple):
    label: str
    changes: Changes  # To the best plan's scenario.
    step_ms: float
    peak_memory_gib: float
    fits: bool
    reason: str


class NearMiss(_NearMissFields):
    fit: Fit = "safe"  # It is no field, since near misses are public as 6-tuples.


def near_misses(space: Space, best: Found) -> tuple[list[NearMiss], list[str]]:
    """Change one choice of the best plan at a time. Return those, fastest first, and notes."""
    misses, notes = [], []
    shared: Changes = {}
    setup = best.outline.setup
    if may_pair(setup) and (setup.ep_overlap or "tp_overlap" not in space.question.fixed):
        # Planning pairs for each is slow, so the others are compared with the plan without them.
        shared = {"ep_overlap": False} if setup.ep_overlap else {}
        shared |= {"tp_overlap": "weight_grad"} if pairs_for_tp(setup) else {}
        unpaired = Found.of(make_draft(best.outline.setup.replace(**shared)))
        misses.append(_near_miss(shared, {}, unpaired, explainer(best)))
        notes.append(
            f"The other near misses have {' and '.join(starmap(setting, shared.items()))}, and are "
            f"held against the {duration(unpaired.ms)} that the best plan takes with it."
        )
        best = unpaired
    setup, why_lost = best.outline.setup, explainer(best)
    for changes in _single_changes(space, setup):
        undone = _untuned(space, setup, changes)
        layout = setup.replace(**changes | undone)
        changed = space.plan(layout, (layout.schedule, layout.virtual_stages))
        if changed is None:
            continue
        draft = make_draft(changed)
        if "layer_split" in changes and draft.stages == best.outline.stages:
            continue
        # The best plan's scenario lists its layers, which may not suit this one.
        also = shared | undone | {"layer_split": changed.layer_split}
        # And a framework may set switches of its own.
        also |= {key: value for key, value in vars(changed).items() if value != vars(layout)[key]}
        misses.append(_near_miss(changes, also, Found.of(draft), why_lost))
    return sorted(misses, key=lambda miss: miss.step_ms)[:_MOST_NEAR_MISSES], notes


def _untuned(space: Space, setup: Setup, changes: Changes) -> Changes:
    """Return what must go with a change, if the search tuned the best plan stage by stage."""
    undone: Changes = {}
    restages = bool(changes.keys() & {"pp", "virtual_stages"})
    if restages and isinstance(setup.layer_split, tuple) and space.may_mend("layer_split"):
        undone["layer_split"] = "balanced"
    if setup.recompute_layers is not None and "recompute_layers" not in space.question.fixed:
        if restages:
            undone |= {"recompute": "none", "recompute_layers": None}
        elif "recompute" in changes:
            undone["recompute_layers"] = None
    return undone


def _near_miss(
    changes: Changes, also: Changes, found: Found, why_lost: Callable[[Found], str]
) -> NearMiss:
    label = ", ".join(
        setting(*change) for change in changes.items() if change[0] != "micro_batches"
    )
    fit, reason = found.standing().fit, why_lost(found)
    miss = NearMiss(label, changes | also, found.ms, found.gib, fit != "no", reason)
    miss.fit = fit
    return miss


def _single_changes(space: Space, setup: Setup) -> Iterator[Changes]:
    if setup.costs is not None:  # Only the schedule is open, and the results list those.
        return
    options = space.switches(setup) | {"layer_split": space.splits(setup)}
    if setup.zero in (1, 2) and "zero" not in space.question.fixed:
        options["zero"] = sorted({*options["zero"], 1})
    for key, values in options.items():
        yield from ({key: value} for value in values if value != getattr(setup, key))
    counts = [count for name, count in space.orders(setup) if name == setup.schedule]
    yield from ({"virtual_stages": n} for n in _neighbours(counts, setup.virtual_stages))
    batches = dict(space.batches(setup.dp))
    for size in _neighbours(list(batches), setup.micro_batch_size):
        yield {"micro_batch_size": size, "micro_batches": batches[size]}
    regroupings = space.regroupings(vars(setup))
    expert_tp = setup.expert_tp or setup.tp
    sizes = [ep for ep, other in regroupings if other == expert_tp]
    yield from ({"ep": ep} for ep in _neighbours(sizes, setup.ep))
    sizes = [other for ep, other in regroupings if ep == setup.ep]
    yield from ({"expert_tp": size} for size in _neighbours(sizes, expert_tp))
    for key in _DEGREES:
        replicas = {
            each[key]: each["dp"]
            for each in space.degrees
            if all(each[kept] == getattr(setup, kept) for kept in _DEGREES if kept != key)
        }
        for size in _neighbours(sorted(replicas), getattr(setup, key)):
            if count := dict(space.batches(replicas[size])).get(setup.micro_batch_size):
                changes = {key: size, "dp": replicas[size], "micro_batches": count}
                if key == "cp" and size == 1 and setup.cp_exchange != "ring":
                    changes["cp_exchange"] = "ring"  # The default, which alone goes with cp 1.
                yield changes


def _neighbours(values: list[int], value: int) -> list[int]:
    below, above = [n for n in values if n < value], [n for n in values if n > value]
    return below[-1:] + above[:1]
