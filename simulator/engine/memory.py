"""A rank's memory as its jobs run. It depends on their order alone, not on their times."""

from collections.abc import Iterator
from operator import itemgetter

from pipeloom.simulator.plan.draft import Draft

_ROUNDING_GIB = 1e-9


def held_gib(draft: Draft, rank: int) -> Iterator[tuple[float, float]]:
    """Yield, for each of a rank's jobs, what the rank holds during it and after it."""
    stages, pairs = draft.costs.stages, draft.pairs
    held = resident_gib(draft, rank)
    for job in draft.jobs[rank]:
        stage, kind, _ = job
        kinds, activation, kept_for_w = stages[stage]
        if kind == "F":
            held += activation
            yield held + kinds[kind].workspace_gib, held
            continue
        during = held + kinds[kind].workspace_gib
        if pairs and job in pairs:  # The next forward's activations are already being made.
            during += draft.costs.pairs[job].added_gib
        if kind == "B":
            held -= activation
        elif kind == "I":
            held += kept_for_w - activation
        else:
            held -= kept_for_w
        yield during if during > held else held, held


def resident_gib(draft: Draft, rank: int) -> float:
    return sum(draft.costs.ranks[rank].resident_gib.values(), 0.0)


def peak_memory_gib(draft: Draft) -> list[float]:
    return [_peak_gib(draft, rank) for rank in range(len(draft.jobs))]


def _peak_gib(draft: Draft, rank: int) -> float:
    peak: float = max(map(itemgetter(0), held_gib(draft, rank)))
    return round(peak, 9)


def usable_gib(draft: Draft) -> float:
    """Return the highest peak that fits."""
    return draft.setup.memory_gib - draft.costs.reserve_gib + _ROUNDING_GIB


def fits(draft: Draft) -> bool:
    return all(_peak_gib(draft, rank) <= usable_gib(draft) for rank in range(len(draft.jobs)))
