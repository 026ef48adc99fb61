"""Checks that programs complete under the strictest transport.

That transport has no tags and no buffers: a send blocks until its receive is posted, messages match
by their order, and all of a rank's transfers share one stream.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise

from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.plan.actions import (
    Action,
    Collective,
    Message,
    Optimizer,
    Receive,
    Send,
    input_of,
    output_of,
    transfers_in,
)
from pipeloom.simulator.plan.deadlock import Wait, deadlock_error
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.step_end import closing_actions, closing_steps
from pipeloom.simulator.schedules.job_checks import check_jobs
from pipeloom.simulator.schedules.jobs import Job, Pair


def check_plan(plan: Plan) -> None:
    """Raise `PlanError` with the missing job, the mismatched pair or the wait cycle."""
    setup = plan.setup
    if len(plan.programs) != setup.pp:
        raise PlanError(f"pp is {setup.pp}, but there are {len(plan.programs)} programs.")
    placement, micro_batches = check_jobs(plan.jobs)
    if placement != plan.placement:
        raise PlanError(f"the stages are on ranks {plan.placement}, but their jobs on {placement}.")
    if micro_batches != setup.micro_batches:
        raise PlanError(
            f"micro_batches is {setup.micro_batches}, but the jobs cover {micro_batches}."
        )
    _check_pairs(plan)
    _check_closing(plan)
    check_transfers(plan.programs, placement, plan.pairs)


def check_transfers(
    programs: Sequence[Sequence[Action]], placement: Sequence[int], pairs: Mapping[Job, Pair]
) -> None:
    """Check the transfers of programs whose jobs passed `check_jobs`."""
    for rank, program in enumerate(programs):
        _check_data_flow(rank, program, placement, pairs)
    _replay(programs)


def _check_pairs(plan: Plan) -> None:
    if not plan.pairs:
        return
    following = {job: after for jobs in plan.jobs for job, after in pairwise(jobs)}
    for backward, forward, _ in plan.pairs.values():
        if backward.kind not in "BI" or forward.kind != "F" or following.get(backward) != forward:
            raise PlanError(
                f"{backward} and {forward} cannot overlap: a pair is a backward and the forward "
                "that follows it on the same rank."
            )


def _check_closing(plan: Plan) -> None:
    """Collectives cannot deadlock when every rank takes them last, and in the same order."""
    steps = closing_steps(plan.setup, plan.stages)
    for rank, program in enumerate(plan.programs):
        expected = closing_actions(steps, rank)
        listed = [action for action in program if isinstance(action, Collective | Optimizer)]
        if listed != expected or list(program[-len(expected) :]) != expected:
            raise PlanError(f"rank {rank} must end with {' '.join(map(str, expected))}.")


def _check_data_flow(
    rank: int, program: Sequence[Action], placement: Sequence[int], pairs: Mapping[Job, Pair]
) -> None:
    """Check that each message is at hand when it is used or sent, and that none is left over."""
    at_hand: dict[Message, Action] = {}
    for action in program:
        if isinstance(action, Job):
            _check_job_flow(rank, action, at_hand, len(placement), pairs.get(action))
        for transfer in transfers_in(action):
            message, sends = transfer.message, isinstance(transfer, Send)
            owner = placement[message.stage if sends else message.target_stage]
            if owner != rank or transfer.peer == rank:
                raise PlanError(f"{transfer} does not belong on rank {rank}.")
            if sends and at_hand.pop(message, None) is None:
                raise PlanError(f"rank {rank} runs {transfer} before it has {message}, or twice.")
            if not sends and at_hand.setdefault(message, transfer) is not transfer:
                raise PlanError(f"rank {rank} runs {transfer} twice.")
    for message, origin in at_hand.items():
        unused = "never sends" if isinstance(origin, Job) else "receives, but never uses,"
        raise PlanError(f"rank {rank} {unused} {message}.")


def _check_job_flow(
    rank: int, job: Job, at_hand: dict[Message, Action], stages: int, pair: Pair | None
) -> None:
    for user in (job, pair.forward) if pair else (job,):
        needed = input_of(user, stages)
        if needed is not None and needed not in at_hand:
            raise PlanError(f"rank {rank} runs {job} before it has asked for or made {needed}.")
    if used := input_of(job, stages):
        del at_hand[used]
    if made := output_of(job, stages):
        at_hand[made] = job


def _replay(programs: Sequence[Sequence[Action]]) -> None:
    # Once the data flow is right, a job never blocks, so only the transfers are replayed.
    queues = [
        deque(list(parts) for action in program if (parts := transfers_in(action)))
        for program in programs
    ]
    to_visit = list(range(len(programs)))
    while to_visit:
        rank = to_visit.pop()
        for transfer in tuple(queues[rank][0]) if queues[rank] else ():
            peer = transfer.peer
            other = _counterpart(rank, transfer, queues[peer][0] if queues[peer] else [])
            if other is None:
                continue
            for end, done in ((rank, transfer), (peer, other)):
                queues[end][0].remove(done)
                if not queues[end][0]:
                    queues[end].popleft()
                    to_visit.append(end)
    if waits := {rank: _wait(queue[0][0]) for rank, queue in enumerate(queues) if queue}:
        raise deadlock_error(waits)


def _counterpart(
    rank: int, transfer: Send | Receive, posted: list[Send | Receive]
) -> Send | Receive | None:
    """Return what the peer has posted for this transfer: its first one of the opposite kind."""
    for other in posted:
        if other.peer == rank and type(other) is not type(transfer):
            if other.message != transfer.message:
                raise PlanError(
                    f"mismatched pair: rank {rank}'s {transfer} meets rank {transfer.peer}'s "
                    f"{other}, since messages match by their order."
                )
            return other
    return None


def _wait(transfer: Send | Receive) -> Wait:
    needs = "receive" if isinstance(transfer, Send) else "send"
    return Wait(f"at {transfer} for rank {transfer.peer} to {needs}", transfer.peer)
