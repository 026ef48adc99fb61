"""What to tell a user beyond the figures: how to make a plan fit, and what had no effect."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import percent, setting
from pipeloom.simulator.costs.prices import boundary_links
from pipeloom.simulator.engine.memory import fits, resident_gib, usable_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.drafts import draft_schedule, with_schedule
from pipeloom.simulator.planning.overlap.pairs import add_pairs
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.spec.setup import MODEL_KEYS, RUN_KEYS, Setup

Changes = dict[str, Any]

_JOB_BUDGET = 3_000_000  # Over all the plans that are tried: a few seconds.
_MOST_LAYERS_TO_PAIR = 256  # In every plan that is tried. Above it, only in the one that wins.


class Remedy(NamedTuple):
    changes: Changes  # Scenario keys and their new values. The global batch stays the same.
    step_ms: float
    gpus: int

    def __str__(self) -> str:
        return " and ".join(setting(key, value) for key, value in self.changes.items())


def find_remedy(draft: Draft) -> Remedy | None:
    """Return the change that fits at the least GPU time: one if one will do, on the same GPUs."""
    setup = draft.setup
    if setup.schedule == AUTO:  # Auto found no order that fits, so only the other keys can help.
        setup = replace(setup, schedule=_leanest_schedule(setup), any_placement=False)
    tries = max(4, _JOB_BUDGET // sum(map(len, draft.jobs)))
    ranked_on = setup
    if setup.tp_overlap == "best" and setup.model and setup.model.layers > _MOST_LAYERS_TO_PAIR:
        ranked_on = replace(setup, tp_overlap="weight_grad")  # The same without pairs.
    for options in _rounds(setup):
        found = [remedy for changes in options[:tries] if (remedy := _try(ranked_on, changes))]
        if found:
            best = min(found, key=lambda remedy: remedy.step_ms * remedy.gpus)
            return best if ranked_on is setup else _try(setup, best.changes)
        tries = max(4, tries - len(options))
    return None


def _leanest_schedule(setup: Setup) -> str:
    return "1F1B" if setup.virtual_stages == 1 else "Interleaved1F1B"


def _rounds(setup: Setup) -> Iterator[list[Changes]]:
    switches = _switches(setup)
    schedules = [{"schedule": name} for name in SCHEDULES if name != setup.schedule]
    yield switches + schedules
    yield [
        one | other for one, other in combinations(switches, 2) if one.keys() != other.keys()
    ] + [switch | schedule for switch in switches for schedule in schedules]
    if setup.costs is not None:
        return
    everything: Changes = {key: value for switch in switches for key, value in switch.items()}
    yield [everything]
    for factor in (2, 4, 8, 16, 32, 64):
        # `micro_batches` is named because its default would grow with `pp`.
        deeper = {"pp": factor * setup.pp, "micro_batches": setup.micro_batches}
        larger = [{"tp": factor * setup.tp}, deeper]
        yield [size | also for size in larger for also in ({}, *switches, everything)]


def _switches(setup: Setup) -> list[Changes]:
    """Return the changes that save memory on the same GPUs, the stronger of two kinds last."""
    if setup.costs is not None:
        return []
    size = setup.micro_batch_size
    options: list[Changes] = [
        {"zero": 1} if setup.dp > 1 else {},
        {"sequence_parallel": True} if setup.tp > 1 else {},
        {"flash_attention": True},
        {"recompute": "selective"} if setup.recompute == "none" else {},
        {"recompute": "full"},
        *(
            {"micro_batch_size": smaller, "micro_batches": setup.micro_batches * size // smaller}
            for smaller in dict.fromkeys((size // 2, 1))
            if 0 < smaller < size and size % smaller == 0
        ),
    ]
    return [one for one in options if any(getattr(setup, key) != one[key] for key in one)]


def _try(setup: Setup, changes: Changes) -> Remedy | None:
    keys = {key: value for key, value in changes.items() if key != "schedule"}
    if setup.own_jobs is not None and keys.keys() & {"pp", "micro_batches"}:
        return None
    try:
        changed = with_schedule(replace(setup, **keys), changes.get("schedule", setup.schedule))
    except InputError:
        return None
    draft = draft_schedule(changed)
    if max(resident_gib(draft, rank) for rank in range(changed.pp)) > usable_gib(draft):
        return None
    if not (fits(draft) and fits(draft := add_pairs(draft))):
        return None
    if changed.virtual_stages != setup.virtual_stages:
        changes = changes | {"virtual_stages": changed.virtual_stages}
    return Remedy(changes, score(draft), changed.gpus)


def notes_on(draft: Draft) -> list[str]:
    setup = draft.setup
    notes = []
    used = set(boundary_links(draft.stages, setup.pp))
    for link, _ in setup.slow_links:
        if link not in used:
            notes.append(
                f"No message of this plan crosses link {link}, so its factor has no effect."
            )
    if setup.costs is not None:
        keys = setup.changed(("tp", "dp", *MODEL_KEYS, *RUN_KEYS))
        if unpriced := [key for key in keys if key not in ("layer_split", "seq_len")]:
            notes.append(
                f"The times come from costs, so these shape a run but not this prediction: "
                f"{', '.join(unpriced)}."
            )
    else:
        notes += _idle_switches(setup) + _overlap_notes(draft)
    return notes + setup.pricing_notes


def _idle_switches(setup: Setup) -> list[str]:
    needs = {"zero": "dp", "sequence_parallel": "tp", "tp_overlap": "tp"}
    return [
        f"{setting(key, getattr(setup, key))} has no effect while {needs[key]} is 1."
        for key in setup.changed(list(needs))
        if getattr(setup, needs[key]) == 1 and getattr(setup, key) != "none"
    ]


def _overlap_notes(draft: Draft) -> list[str]:
    policy = draft.setup.tp_overlap
    if draft.setup.tp == 1 or policy not in ("paddle", "best"):
        return []
    if not draft.pairs:
        reason = "shortens this step and fits" if policy == "best" else "can be cut by that rule"
        return [f"tp_overlap: {policy} overlaps nothing here, since no pair {reason}."]
    loss = score(draft) / score(replace(draft, pairs={})) - 1
    if loss <= 0:
        return []
    return [
        f"Overlap loses here: the step is {percent(loss)} longer than with whole jobs, because "
        "pairs wait for their forward's input. Use tp_overlap: best, or a schedule with slack "
        "such as Eager1F1B."
    ]
