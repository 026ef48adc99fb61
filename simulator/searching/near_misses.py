"""How the plans that are one change away from the best would do."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pipeloom.simulator.base.wording import duration, setting
from pipeloom.simulator.engine.memory import usable_gib
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.searching.best_first import Found
from pipeloom.simulator.searching.reasons import why_lost
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.spec.setup import Setup

Changes = dict[str, Any]

_MOST_NEAR_MISSES = 12


class NearMiss(NamedTuple):
    label: str
    changes: Changes  # To the best plan's scenario.
    step_ms: float
    peak_memory_gib: float
    fits: bool
    reason: str


def near_misses(space: Space, best: Found) -> tuple[list[NearMiss], list[str]]:
    """Change one choice of the best plan at a time. Return those, fastest first, and notes."""
    misses, notes = [], []
    shared: Changes = {}
    ep_overlap = best.outline.setup.ep_overlap
    if (ep_overlap or "tp_overlap" not in space.question.fixed) and best.draft.pairs:
        # Planning pairs for each is slow, so the others are compared with the plan without them.
        key, value = ("ep_overlap", False) if ep_overlap else ("tp_overlap", "weight_grad")
        shared = {key: value}
        unpaired = Found.of(make_draft(replace(best.outline.setup, **shared)))
        misses.append(_near_miss(shared, {}, unpaired, best))
        notes.append(
            f"The other near misses have {setting(key, value)}, and are held against the "
            f"{duration(unpaired.ms)} that the best plan takes with it."
        )
        best = unpaired
    setup = best.outline.setup
    for changes in _single_changes(space, setup):
        layout = replace(setup, **changes)
        changed = space.plan(layout, (layout.schedule, layout.virtual_stages))
        if changed is None:
            continue
        draft = make_draft(changed)
        if "layer_split" in changes and draft.stages == best.outline.stages:
            continue
        # The best plan's scenario lists its layers, which may not suit this one.
        also = shared | {"layer_split": changed.layer_split}
        # And a framework may set switches of its own.
        also |= {key: value for key, value in vars(changed).items() if value != vars(layout)[key]}
        misses.append(_near_miss(changes, also, Found.of(draft), best))
    return sorted(misses, key=lambda miss: miss.step_ms)[:_MOST_NEAR_MISSES], notes


def _near_miss(changes: Changes, also: Changes, found: Found, best: Found) -> NearMiss:
    label = ", ".join(
        setting(*change) for change in changes.items() if change[0] != "micro_batches"
    )
    fits = found.gib <= usable_gib(found.outline)
    return NearMiss(label, changes | also, found.ms, found.gib, fits, why_lost(found, best))


def _single_changes(space: Space, setup: Setup) -> Iterator[Changes]:
    if setup.costs is not None:  # Only the schedule is open, and the results list those.
        return
    options = space.switches(setup) | {"layer_split": space.splits(setup)}
    for key, values in options.items():
        if key != "tp_overlap":
            yield from ({key: value} for value in values if value != getattr(setup, key))
    counts = [count for name, count in space.orders(setup) if name == setup.schedule]
    yield from ({"virtual_stages": n} for n in _neighbours(counts, setup.virtual_stages))
    batches = dict(space.batches(setup.dp))
    for size in _neighbours(list(batches), setup.micro_batch_size):
        yield {"micro_batch_size": size, "micro_batches": batches[size]}
    for key, kept in (("tp", "pp"), ("pp", "tp")):
        sizes = {
            each[key]: each["dp"] for each in space.degrees if each[kept] == getattr(setup, kept)
        }
        for size in _neighbours(list(sizes), getattr(setup, key)):
            if count := dict(space.batches(sizes[size])).get(setup.micro_batch_size):
                yield {key: size, "dp": sizes[size], "micro_batches": count}


def _neighbours(values: list[int], value: int) -> list[int]:
    below, above = [n for n in values if n < value], [n for n in values if n > value]
    return below[-1:] + above[:1]
