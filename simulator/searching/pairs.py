"""What overlapped pairs can save, without running the planner that cuts them.

The planner takes about a second on a large model, so a large search cannot run it on every
candidate that its bound lets through. It orders them by an estimate, and runs it on the first few.
"""

import re
from collections.abc import Hashable, Sequence
from math import inf
from operator import itemgetter
from typing import NamedTuple

from pipeloom.simulator.costs.blocks import block_costs, stage_cost
from pipeloom.simulator.costs.fit import memory_limits
from pipeloom.simulator.costs.step import JobCost
from pipeloom.simulator.engine.memory import held_gib
from pipeloom.simulator.engine.scorer import OnePass
from pipeloom.simulator.engine.step_end import time_closing
from pipeloom.simulator.plan.collectives import closing_steps
from pipeloom.simulator.plan.cuts import as_paired
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.overlap.lists import pairs_for_tp
from pipeloom.simulator.schedules.jobs import Job, Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup

Savings = list[dict[Kind, float]]  # Off a job that is in a pair, by stage and kind.

# Ops cannot be split to fit under each other, so the planner gets about this much of the most.
_USUAL_SHARE_SAVED, _USUAL_EXPERT_SHARE_SAVED = 0.6, 0.9
# A pair needs its forward's input before its own gradient has left. Only these schedules warm up
# deeply enough for that. ZBV's jobs must first be swapped, which only `ep_overlap` does.
_ROOMY_SCHEDULES = ("Eager1F1B", "Interleaved1F1B", "ZBH2", "DualPipeV")
_PLANNER_JOBS = 100_000  # The most that the planner scores while it refines its choice.
_PLANNER_PASSES = 20  # Over all jobs, to make its offers.
_JOBS_PER_LAYER_SQUARED = 3_000  # Cutting two stages takes as long as scoring this many.


def planner_work(setup: Setup) -> int:
    """Return roughly how long `best` takes to plan, as a number of jobs to score."""
    if setup.model is None or not (
        setup.ep_overlap or (setup.tp > 1 and setup.tp_overlap == "best")
    ):
        return 0
    jobs = 2 * setup.stage_count * setup.micro_batches
    layers = -(-setup.model.layers // setup.stage_count)
    refining = min(_PLANNER_JOBS, 2 * jobs**2)
    return _PLANNER_PASSES * jobs + refining + _JOBS_PER_LAYER_SQUARED * layers**2


def gains_from_pairs(setup: Setup, schedule: str) -> bool:
    """Estimate it. Under the other schedules, pairs help only a rank that is the slowest by far."""
    if setup.pp == 1 or setup.slow_ranks or setup.own_jobs is not None:
        return True
    return schedule in _ROOMY_SCHEDULES or (schedule == "ZBV" and setup.ep_overlap)


def share_saved(setup: Setup, estimates: bool) -> float:
    if not estimates:
        return 1.0
    return _USUAL_EXPERT_SHARE_SAVED if setup.ep_overlap else _USUAL_SHARE_SAVED


def expert_slowdown(setup: Setup) -> float:
    return max(setup.device.overlap_slowdown, setup.framework.all_to_all_slowdown)


def savings_ms(setup: Setup, stages: Sequence[Stage], estimates: bool = False) -> Savings:
    """Return the most that a pair can save, or an estimate. Hidden collectives slow compute."""
    share = share_saved(setup, estimates)
    share *= not estimates or gains_from_pairs(setup, setup.schedule)
    alone, paired = block_costs(setup), block_costs(as_paired(setup))
    slowdowns = setup.device.overlap_slowdown, expert_slowdown(setup)
    for_tp, slowness = pairs_for_tp(setup), dict(setup.slow_ranks)

    def saved_ms(unpaired: JobCost, job: JobCost) -> float:
        other_ms = for_tp * (job.collective_ms - job.expert_ms)
        hidden_ms = other_ms, setup.ep_overlap * (other_ms + job.expert_ms)
        most_ms = max(ms / (1 + slowdown) for ms, slowdown in zip(hidden_ms, slowdowns))
        return max(0.0, unpaired.ms - job.ms + most_ms)

    known: dict[Hashable, dict[Kind, float]] = {}  # Most stages are alike.
    savings = []
    for stage in stages:
        scale = share * slowness.get(stage.rank, 1.0)
        if (key := (alone.indexes(stage), stage.has_embedding, stage.has_head, scale)) not in known:
            unpaired, jobs = stage_cost(alone, stage).jobs, stage_cost(paired, stage).jobs
            known[key] = {kind: scale * saved_ms(unpaired[kind], jobs[kind]) for kind in jobs}
        savings.append(known[key])
    return savings


class Likely(NamedTuple):
    unpaired_ms: float
    unpaired_gib: float
    ms: float
    gib: float


def likely(draft: Draft, savings: Savings) -> Likely:
    """Time the step without pairs, and estimate it with them.

    A good pair needs a forward whose input is there in time, and room for its activations.
    """
    setup, costs = draft.setup, draft.costs
    ends: dict[tuple[int, Kind, int], float] = {}

    def record(job: Job, _start: float, end_ms: float, _departure: float, _free: float) -> None:
        ends[job] = end_ms

    closing = time_closing(closing_steps(setup, draft.stages), costs, OnePass(draft).run(record))
    step_ms = max(spans[-1].end_ms for spans in closing)
    levels = [[*map(itemgetter(0), held_gib(draft, rank))] for rank in range(setup.pp)]
    peak_gib = max(map(max, levels))
    limit_gib = next((limit for limit in memory_limits(setup) if peak_gib <= limit), inf)
    job_ms = [{kind: job.ms for kind, job in stage.jobs.items()} for stage in costs.stages]

    peaks_gib = {peak_gib}

    def saved_ms(backward: Job, forward: Job, during_gib: float) -> float:
        (stage, kind, _), (other, _, micro_batch) = backward, forward
        during_gib += 0.0 if setup.ep_overlap else costs.stages[other].activation_gib
        made_ms = ends.get((other - 1, "F", micro_batch), 0.0)
        if during_gib > limit_gib or made_ms > ends[backward] - job_ms[stage][kind] / 2:
            return 0.0
        peaks_gib.add(during_gib)
        return savings[stage][kind] + savings[other]["F"]

    # For `ep_overlap`, the planner may swap the two.
    pattern = re.compile("(?=[BI]F|F[BI])" if setup.ep_overlap else "(?=[BI]F)")
    busy_ms = [sum([job_ms[job[0]][job[1]] for job in jobs]) for jobs in draft.jobs]
    paired_ms = []
    for ms, jobs, held in zip(busy_ms, draft.jobs, levels):
        kinds, free = "".join(map(itemgetter(1), jobs)), 0
        for at in map(re.Match.start, pattern.finditer(kinds)):
            if at >= free:  # A job is in one pair at most.
                backward, forward = (at + 1, at) if kinds[at] == "F" else (at, at + 1)
                if saving_ms := saved_ms(jobs[backward], jobs[forward], held[at]):
                    ms, free = ms - saving_ms, at + 2
        paired_ms.append(ms)
    likely_ms = step_ms - max(busy_ms) + max(paired_ms)
    return Likely(step_ms, round(peak_gib, 9), likely_ms, round(max(peaks_gib), 9))
