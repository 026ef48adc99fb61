"""Why a plan lost to the best one, and how the plans one change away from the best would do."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import isclose
from typing import Any, NamedTuple

from pipeloom.simulator.draft import Draft
from pipeloom.simulator.memory import peak_memory_gib, usable_gib
from pipeloom.simulator.planner import make_draft
from pipeloom.simulator.scoring import score
from pipeloom.simulator.searching.best_first import Found
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.setup import Setup
from pipeloom.simulator.wording import duration, memory, percent, setting

Changes = dict[str, Any]

_MOST_NEAR_MISSES = 12


class NearMiss(NamedTuple):
    label: str
    changes: Changes  # To the best plan's scenario.
    step_ms: float
    peak_memory_gib: float
    fits: bool
    reason: str


def measured(draft: Draft) -> Found:
    return Found(draft, score(draft), max(peak_memory_gib(draft)))


def slowdown(found: Found, best: Found) -> float:
    """Return how much longer `found` takes per sequence: 0.1 is 10%."""
    own, least = found.preference[0], best.preference[0]
    return 0.0 if isclose(own, least, rel_tol=1e-9) or not least else own / least - 1


def why_lost(found: Found, best: Found) -> str:
    loss, excess_gib = slowdown(found, best), found.gib - usable_gib(found.draft)
    if excess_gib > 0:
        speed = f"{percent(-loss)} faster, but" if loss < 0 else "It"
        return f"{speed} does not fit: {memory(excess_gib)} too much."
    if loss <= 0:
        more_gib = found.gib - best.gib
        return f"No slower, but needs {memory(more_gib)} more." if more_gib > 0 else "No slower."
    own, least = _time_parts(found), _time_parts(best)
    scale = best.draft.setup.global_batch_size / found.draft.setup.global_batch_size
    extra_ms = Counter({part: ms * scale - least[part] for part, ms in own.items()})
    (first, first_ms), (second, second_ms) = extra_ms.most_common(2)
    causes = f"{duration(first_ms)} more {first}"
    if second_ms > first_ms / 3:
        causes += f", {duration(second_ms)} more {second}"
    return f"{percent(loss) if loss >= 0.001 else 'Under 0.1%'} slower: {causes}."


def _time_parts(found: Found) -> dict[str, float]:
    """Split the mean rank's step. Unlike a result's breakdown, this needs no timeline."""
    draft, costs = found.draft, found.draft.costs
    tally = Counter(job[:2] for jobs in draft.jobs for job in jobs)
    jobs = [(costs.stages[stage].jobs[kind], count) for (stage, kind), count in tally.items()]
    hidden_ms = sum(
        costs.job_ms(backward) + costs.job_ms(forward) - costs.pairs[backward].end_ms
        for backward, forward, _ in draft.pairs.values()
    )
    totals_ms = {
        "compute": sum(n * (job.ms - job.collective_ms - job.recompute_ms) for job, n in jobs),
        "recomputation": sum(n * job.recompute_ms for job, n in jobs),
        "in tp collectives": sum(n * job.collective_ms for job, n in jobs) - hidden_ms,
        "in dp collectives": sum(sum(rank.collective_ms.values()) for rank in costs.ranks),
        "in the optimizer": sum(rank.optimizer_ms for rank in costs.ranks),
    }
    parts = {part: ms / draft.setup.pp for part, ms in totals_ms.items()}
    return parts | {"bubble": found.ms - sum(parts.values())}


def near_misses(space: Space, best: Found) -> list[NearMiss]:
    """Change one choice of the best plan at a time. The fastest come first."""
    misses, shared = [], {}
    if best.draft.pairs and "tp_overlap" not in space.fixed:
        # Planning pairs for each is slow, so the others are held against the plan without them.
        shared = {"tp_overlap": "weight_grad"}
        unpaired = measured(make_draft(replace(best.draft.setup, tp_overlap="weight_grad")))
        misses.append(_near_miss(shared, {}, unpaired, best))
        space.notes.append(
            "Each near miss is held against the best plan with tp_overlap: weight_grad on both."
        )
        best = unpaired
    setup = best.draft.setup
    for changes in _single_changes(space, setup):
        layout = replace(setup, **changes)
        if changed := space.plan(layout, (layout.schedule, layout.virtual_stages)):
            draft = make_draft(changed)
            if "layer_split" not in changes or draft.stages != best.draft.stages:
                imposed = {
                    key: getattr(changed, key)
                    for key in ("p2p_overlap", "scatter_gather", "tp_overlap")
                    if getattr(changed, key) != getattr(layout, key)
                }
                misses.append(_near_miss(changes, shared | imposed, measured(draft), best))
    return sorted(misses, key=lambda miss: miss.step_ms)[:_MOST_NEAR_MISSES]


def _near_miss(changes: Changes, also: Changes, found: Found, best: Found) -> NearMiss:
    label = ", ".join(
        setting(*change) for change in changes.items() if change[0] != "micro_batches"
    )
    fits = found.gib <= usable_gib(found.draft)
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
    return [each for each in values if each < value][-1:] + [
        each for each in values if each > value
    ][:1]
