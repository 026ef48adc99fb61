"""Turns job lists into programs whose transfers cannot deadlock.

All jobs are put in one order, by their simulated end. Each transfer is one event in that order,
directly after the job that makes its message, and both of its ends take it from there. Since every
program is a part of the same order, the earliest unfinished event can always proceed, even if every
operation blocks. A receive lands before the job that is running when its message leaves, which is
early enough to lose no time.
"""

from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.engine.scorer import job_ends
from pipeloom.simulator.plan.actions import Action, Receive, Send, output_of
from pipeloom.simulator.plan.collectives import closing_actions, closing_steps
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.fsdp_actions import with_fsdp_actions
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.memory_warning import draft_warnings


@gc_paused()
def lower(draft: Draft) -> Plan:
    placement = [stage.rank for stage in draft.stages]
    programs: list[list[Action]] = [[] for _ in draft.jobs]
    ends = job_ends(draft)
    # The sort is stable, so jobs that end together stay in dependency order.
    for job in sorted(ends, key=ends.__getitem__):
        rank = placement[job.stage]
        programs[rank].append(job)
        message = output_of(job, len(placement))
        if message is not None and (peer := placement[message.target_stage]) != rank:
            programs[rank].append(Send(message, peer))
            programs[peer].append(Receive(message, rank))
    steps = closing_steps(draft.setup, draft.stages)
    bodies = with_fsdp_actions(draft.setup, draft.stages, programs)
    closed = tuple((*body, *closing_actions(steps, rank)) for rank, body in enumerate(bodies))
    notes = tuple(draft_warnings(draft))
    return Plan(draft.setup, draft.stages, closed, draft.pairs, draft.bound, notes)
