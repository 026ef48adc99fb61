"""What overlapped pairs can save, without running the planner that cuts them.

The planner takes about a second on a large model, so a large search cannot run it on every
candidate that its bound lets through. It orders them by an estimate, and runs it on the first few.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from pipeloom.simulator.costs.blocks import block_costs, stage_cost
from pipeloom.simulator.engine.scorer import job_ends, score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.schedules.jobs import Job, Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup

Savings = list[dict[Kind, float]]  # Off a job that is in a pair, by stage and kind.

# Ops cannot be split to fit under each other, so the planner gets about this much of the most.
USUAL_SHARE_SAVED = 0.6
_PLANNER_JOBS = 100_000  # The most that the planner scores.
_JOBS_PER_LAYER_SQUARED = 3_000  # Cutting two stages takes as long as scoring this many.


def planner_work(setup: Setup) -> int:
    """Return roughly how long `best` takes to plan, as a number of jobs to score."""
    if setup.model is None or not (
        setup.ep_overlap or (setup.tp > 1 and setup.tp_overlap == "best")
    ):
        return 0
    jobs = 2 * setup.stage_count * setup.micro_batches
    layers = -(-setup.model.layers // setup.stage_count)
    return min(_PLANNER_JOBS, 2 * jobs**2) + _JOBS_PER_LAYER_SQUARED * layers**2


def savings_ms(setup: Setup, stages: Sequence[Stage], share: float = 1.0) -> Savings:
    """Return `share` of the most that a pair can save. A hidden collective still slows compute."""
    alone, exposed = block_costs(setup), block_costs(replace(setup, tp_overlap="none"))
    hidden_share = 1 / (1 + setup.device.overlap_slowdown)
    slowness = dict(setup.slow_ranks)
    savings = []
    for stage in stages:
        unpaired, scale = stage_cost(alone, stage).jobs, share * slowness.get(stage.rank, 1.0)
        savings.append(
            {
                kind: scale
                * max(0.0, unpaired[kind].ms - job.ms + hidden_share * job.collective_ms)
                for kind, job in stage_cost(exposed, stage).jobs.items()
            }
        )
    return savings


def likely_ms(draft: Draft, savings: Savings) -> float:
    """Estimate the paired step. Only a forward whose input is there in time makes a good pair."""
    ends, job_ms = job_ends(draft), draft.costs.job_ms

    def saved_ms(backward: Job, forward: Job) -> float:
        if draft.setup.ep_overlap and backward.kind == "F":  # The planner may swap the two.
            backward, forward = forward, backward
        if backward.kind not in "BI" or forward.kind != "F":
            return 0.0
        made_ms = ends.get(forward._replace(stage=forward.stage - 1), 0.0)
        if made_ms > ends[backward] - job_ms(backward) / 2:
            return 0.0
        return savings[backward.stage][backward.kind] + savings[forward.stage]["F"]

    busy_ms = [sum(map(job_ms, jobs)) for jobs in draft.jobs]
    paired_ms = [
        ms - sum(saved_ms(*two) for two in pairwise(jobs)) for ms, jobs in zip(busy_ms, draft.jobs)
    ]
    return score(draft) - max(busy_ms) + max(paired_ms)
