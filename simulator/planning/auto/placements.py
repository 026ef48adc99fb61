"""The placements among which Auto chooses, and the orders that are known for each in advance."""

from dataclasses import replace

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.costs.step import StageCost
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.drafts import draft_jobs, with_schedule
from pipeloom.simulator.planning.fitting import fit_split, safest_split
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.schedules.jobs import Job, JobLists, Kind
from pipeloom.simulator.schedules.shape import Schedule, looped, v_shaped
from pipeloom.simulator.spec.setup import Setup


def find_placements(setup: Setup) -> list[Draft]:
    """Return a priced draft without jobs for each placement, fewest stages first."""
    counts = {setup.virtual_stages, 1, 2} if setup.any_placement else {setup.virtual_stages}
    drafts = []
    for count in sorted(counts):
        try:
            variant = with_schedule(setup, AUTO, count)
        except InputError:  # Too few layers, say, or a layer split for another number of stages.
            continue
        shape = variant.shape
        for ranks in dict.fromkeys((v_shaped(shape), looped(shape))):
            draft = draft_jobs(variant, ranks, [])
            drafts.append(_with_fitted_split(draft) if setup.layer_split == "fit" else draft)
    return drafts


def _with_fitted_split(draft: Draft) -> Draft:
    """Take the split of the fastest named schedule that can be made safe, or of the least order."""
    setup = draft.setup
    orders = (schedule.jobs(setup.shape) for schedule in named_schedules(draft))
    safe = [fitted for jobs in orders if (fitted := fit_split(replace(draft, jobs=jobs)))]
    least = replace(draft, jobs=smallest_order(draft, 1))
    return replace(min(safe, key=score) if safe else safest_split(least), setup=setup, jobs=[])


def named_schedules(draft: Draft) -> list[Schedule]:
    """Return those that place their stages as the draft does."""
    shape, ranks = draft.setup.shape, tuple(stage.rank for stage in draft.stages)
    return [
        schedule
        for schedule in SCHEDULES.values()
        if shape.virtual_stages in schedule.virtual_stages and schedule.placement(shape) == ranks
    ]


def smallest_order(draft: Draft, micro_batches: int) -> JobLists:
    """One micro-batch at a time. No order needs less memory on any rank."""
    stages = list(enumerate(draft.stages))
    jobs: list[list[Job]] = [[] for _ in range(draft.setup.pp)]
    backwards = [_smallest_backward(cost) for cost in draft.costs.stages]
    for micro_batch in range(micro_batches):
        for index, stage in stages:
            jobs[stage.rank].append(Job(index, "F", micro_batch))
        for index, stage in reversed(stages):
            jobs[stage.rank] += [Job(index, kind, micro_batch) for kind in backwards[index]]
    return jobs


def least_peak_gib(draft: Draft) -> float:
    return max(peak_memory_gib(replace(draft, jobs=smallest_order(draft, 1))))


def describe(draft: Draft) -> str:
    """Name the placement in words that follow "the bound holds for"."""
    setup, ranks = draft.setup, tuple(stage.rank for stage in draft.stages)
    if setup.virtual_stages == 1:
        return "one stage per rank"
    loops = ranks == looped(setup.shape)
    return f"{setup.virtual_stages} stages per rank, {'looped' if loops else 'placed in a V'}"


def _smallest_backward(cost: StageCost) -> tuple[Kind, ...]:
    workspace = {kind: job.workspace_gib for kind, job in cost.jobs.items()}
    split_gib = max(cost.activation_gib + workspace["I"], cost.weight_grad_gib + workspace["W"])
    return ("I", "W") if split_gib < cost.activation_gib + workspace["B"] else ("B",)
