"""A rank's memory as its jobs run. It depends on their order alone, not on their times."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

from pipeloom.simulator.costs.fit import Fit, fit_of, memory_limits
from pipeloom.simulator.costs.step import StageCost
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.schedules.jobs import Job, Kind

# What a job adds to its stage's micro-batches that await a backward, and a weight gradient.
_IN_FLIGHT = {"F": (1, 0), "B": (-1, 0), "I": (-1, 1), "W": (0, -1)}


def held_gib(draft: Draft, rank: int) -> Iterator[tuple[float, float]]:
    """Yield, for each of a rank's jobs, what the rank holds during it and after it."""
    pairs, held = draft.pairs, resident_gib(draft, rank)
    # By stage and kind: a job's workspace, and what it adds to what is held.
    sizes: dict[int, dict[Kind, tuple[float, float]]] = {}
    for job in draft.jobs[rank]:
        stage, kind, _ = job
        if stage not in sizes:
            sizes[stage] = _sizes_gib(draft.costs.stages[stage])
        workspace, change = sizes[stage][kind]
        if kind == "F":
            held += change
            yield held + workspace, held
            continue
        during = held + workspace
        if pairs and job in pairs:  # The next forward's activations are already being made.
            during += draft.costs.pairs[job].added_gib
        held += change
        yield during if during > held else held, held


def _sizes_gib(stage: StageCost) -> dict[Kind, tuple[float, float]]:
    jobs, activation, kept_for_w = stage
    changes = {"F": activation, "B": -activation, "I": kept_for_w - activation, "W": -kept_for_w}
    return {kind: (job.workspace_gib, changes[kind]) for kind, job in jobs.items()}


def resident_gib(draft: Draft, rank: int) -> float:
    return sum(draft.costs.ranks[rank].resident_gib.values(), 0.0)


def peak_memory_gib(draft: Draft) -> list[float]:
    return [_peak_gib(draft, rank) for rank in range(len(draft.jobs))]


def _peak_gib(draft: Draft, rank: int) -> float:
    peak: float = max(map(itemgetter(0), held_gib(draft, rank)))
    return round(peak, 9)


def usable_gib(draft: Draft) -> float:
    """Return the highest peak that fits."""
    return memory_limits(draft.setup).usable_gib


def fits(draft: Draft) -> bool:
    limit_gib = usable_gib(draft)
    return all(_peak_gib(draft, rank) <= limit_gib for rank in range(len(draft.jobs)))


def draft_fit(draft: Draft) -> Fit:
    return fit_of(draft.setup, max(peak_memory_gib(draft)))


def without_repeats(jobs: Sequence[Job]) -> list[Job]:
    """Return a rank's jobs without the cycles that it repeats. Unpaired, they have the same peak.

    That holds whatever the stages hold, so the few that are left serve to try many splits.
    """
    places = {stage: 2 * place for place, stage in enumerate({job[0] for job in jobs})}
    counts = [0] * (2 * len(places))
    state = tuple(counts)
    seen: set[object] = set()
    kept: list[Job] = []
    reached = {state: 0}  # Since the last new step: how many jobs were kept at each state.
    for job in jobs:
        stage, kind, _ = job
        if (step := (state, stage, kind)) not in seen:
            seen.add(step)
            reached.clear()
        saved, deferred = _IN_FLIGHT[kind]
        counts[places[stage]] += saved
        counts[places[stage] + 1] += deferred
        kept.append(job)
        if (state := tuple(counts)) in reached:
            del kept[reached[state] :]
            while next(reversed(reached)) != state:
                reached.popitem()
        else:
            reached[state] = len(kept)
    return kept
