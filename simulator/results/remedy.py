"""Finds the cheapest change of settings that makes a plan fit in memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from math import gcd
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.engine.memory import fits, resident_gib, usable_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.drafts import draft_schedule, with_schedule
from pipeloom.simulator.planning.overlap.pairs import add_pairs
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.spec.mesh import REPLICA_AXES
from pipeloom.simulator.spec.setup import Setup

Changes = dict[str, Any]

_JOB_BUDGET = 3_000_000  # Over all the plans that are tried: a few seconds.
_MAX_LAYERS_TO_PAIR = 256  # Above this, overlap is planned for the chosen change alone.


class Remedy(NamedTuple):
    changes: Changes  # Scenario keys and their new values. The global batch stays the same.
    step_ms: float
    gpus: int

    def __str__(self) -> str:
        return " and ".join(
            f"{key} unset" if value is None else setting(key, value)
            for key, value in self.changes.items()
        )


def find_remedy(draft: Draft) -> Remedy | None:
    """Return the change that fits at the least GPU time. Prefer one key, and the same GPUs."""
    setup = draft.setup
    if setup.schedule == AUTO:  # Auto found no order that fits, so only the other keys can help.
        setup = replace(setup, schedule=_low_memory_schedule(setup), any_placement=False)
    tries = max(4, _JOB_BUDGET // sum(map(len, draft.jobs)))
    ranked_on = setup
    if setup.ep_overlap:
        ranked_on = replace(setup, ep_overlap=False)
    elif setup.tp_overlap == "best" and setup.model and setup.model.layers > _MAX_LAYERS_TO_PAIR:
        ranked_on = replace(setup, tp_overlap="weight_grad")  # The same without pairs.
    for options in _candidate_changes(setup):
        found = [
            remedy for changes in options[:tries] if (remedy := _remedy_if_fits(ranked_on, changes))
        ]
        if found:
            best = min(found, key=lambda remedy: remedy.step_ms * remedy.gpus)
            return best if ranked_on is setup else _remedy_if_fits(setup, best.changes)
        tries = max(4, tries - len(options))
    return None


def _low_memory_schedule(setup: Setup) -> str:
    return "1F1B" if setup.virtual_stages == 1 else "Interleaved1F1B"


def _candidate_changes(setup: Setup) -> Iterator[list[Changes]]:
    """Yield single changes, then two at once, then all, then ever more GPUs."""
    savers = _memory_savers(setup)
    schedules = [{"schedule": name} for name in SCHEDULES if name != setup.schedule]
    yield savers + schedules
    yield [one | other for one, other in combinations(savers, 2) if one.keys() != other.keys()] + [
        saver | schedule for saver in savers for schedule in schedules
    ]
    if setup.costs is not None:
        return
    everything: Changes = {key: value for saver in savers for key, value in saver.items()}
    yield [everything]
    for factor in (2, 4, 8, 16, 32, 64):
        # `micro_batches` is named because its default would grow with `pp`.
        deeper = {"pp": factor * setup.pp, "micro_batches": setup.micro_batches}
        larger = [{"tp": factor * setup.tp}, deeper]
        yield [size | also for size in larger for also in ({}, *savers, everything)]


def _memory_savers(setup: Setup) -> list[Changes]:
    """Return the changes that save memory on the same GPUs, for each key the stronger last."""
    if setup.costs is not None:
        return []
    size = setup.micro_batch_size
    options: list[Changes] = [
        {"zero": 1} if setup.mesh.size(REPLICA_AXES) > 1 and not setup.zero else {},
        {"zero": 3} if setup.zero == 2 else {},
        _more_expert_parallelism(setup),
        {"sequence_parallel": True} if setup.tp > 1 else {},
        {"flash_attention": True},
        {"recompute": "selective"} if setup.recompute == "none" else {},
        {"recompute_layers": None} if setup.recompute == "full" else {"recompute": "full"},
        *(
            {"micro_batch_size": smaller, "micro_batches": setup.micro_batches * size // smaller}
            for smaller in dict.fromkeys((size // 2, 1))
            if 0 < smaller < size and size % smaller == 0
        ),
    ]
    return [one for one in options if any(getattr(setup, key) != one[key] for key in one)]


def _more_expert_parallelism(setup: Setup) -> Changes:
    """Return the most that the experts and a pipeline rank's GPUs allow."""
    experts = setup.model.experts if setup.model else None
    return {"ep": setup.ep * gcd((experts or 1) // setup.ep, setup.mesh.size("expert_dp"))}


def _remedy_if_fits(setup: Setup, changes: Changes) -> Remedy | None:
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
