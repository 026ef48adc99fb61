"""Checks that programs complete under the strictest transport.

That transport has no tags and no buffers: a send blocks until its receive is posted, messages match
by their order, and all of a rank's transfers share one stream. A collective blocks until all the
ranks of its group have reached it.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise

from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.plan.actions import (
    Action,
    Message,
    Receive,
    Send,
    input_of,
    output_of,
    pipeline_members,
    transfers_in,
)
from pipeloom.simulator.plan.collectives import (
    GroupAction,
    closing_actions,
    closing_order,
    closing_steps,
)
from pipeloom.simulator.plan.deadlock import Wait, deadlock_error
from pipeloom.simulator.plan.fsdp_actions import check_fsdp_actions
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.job_checks import check_jobs
from pipeloom.simulator.schedules.jobs import Job, Pair

_Blocking = Send | Receive | GroupAction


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
    check_communication(plan.programs, placement, plan.pairs)
    _check_closing(plan)
    check_fsdp_actions(plan)


def check_communication(
    programs: Sequence[Sequence[Action]], placement: Sequence[int], pairs: Mapping[Job, Pair]
) -> None:
    """Check the transfers and collectives of programs whose jobs passed `check_jobs`."""
    for rank, program in enumerate(programs):
        _check_data_flow(rank, program, placement, pairs)
    _Replay(programs).run()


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
    """The actions that end a step depend on the last job and on each other."""
    steps, purposes = closing_steps(plan.setup, plan.stages), closing_order(plan.setup, plan.stages)
    for rank, program in enumerate(plan.programs):
        expected = closing_actions(steps, rank)
        listed = [
            own for own in program if isinstance(own, GroupAction) and own.purpose in purposes
        ]
        if listed != expected or list(program[-len(expected) :]) != expected:
            raise PlanError(f"rank {rank} must end with {' '.join(map(str, expected))}.")


def _check_data_flow(
    rank: int, program: Sequence[Action], placement: Sequence[int], pairs: Mapping[Job, Pair]
) -> None:
    """Check that each message is available when it is used or sent, and that none is left over."""
    available: dict[Message, Action] = {}
    for action in program:
        if isinstance(action, Job):
            _check_job_flow(rank, action, available, len(placement), pairs.get(action))
        for transfer in transfers_in(action):
            message, sends = transfer.message, isinstance(transfer, Send)
            owner = placement[message.stage if sends else message.target_stage]
            if owner != rank or transfer.peer == rank:
                raise PlanError(f"{transfer} does not belong on rank {rank}.")
            if sends and available.pop(message, None) is None:
                raise PlanError(f"rank {rank} runs {transfer} before it has {message}, or twice.")
            if not sends and available.setdefault(message, transfer) is not transfer:
                raise PlanError(f"rank {rank} runs {transfer} twice.")
    for message, origin in available.items():
        unused = "never sends" if isinstance(origin, Job) else "receives, but never uses,"
        raise PlanError(f"rank {rank} {unused} {message}.")


def _check_job_flow(
    rank: int, job: Job, available: dict[Message, Action], stages: int, pair: Pair | None
) -> None:
    for user in (job, pair.forward) if pair else (job,):
        needed = input_of(user, stages)
        if needed is not None and needed not in available:
            raise PlanError(f"rank {rank} runs {job} before it has asked for or made {needed}.")
    if used := input_of(job, stages):
        del available[used]
    if made := output_of(job, stages):
        available[made] = job


class _Replay:
    """Replays what can block on another pipeline rank. Once the data flow is right, no job can.

    Nor can a collective along other axes: all of its members run the same program.
    """

    def __init__(self, programs: Sequence[Sequence[Action]]) -> None:
        self._queues = [deque(filter(None, map(_blocking_parts, own))) for own in programs]
        self._members = pipeline_members(programs)
        self._absent = {action: set(ranks) for action, ranks in self._members.items()}

    def run(self) -> None:
        queues, to_visit = self._queues, list(range(len(self._queues)))
        while to_visit:
            rank = to_visit.pop()
            for part in tuple(queues[rank][0]) if queues[rank] else ():
                for end, done in self._completed(rank, part):
                    queues[end][0].remove(done)
                    if not queues[end][0]:
                        queues[end].popleft()
                        to_visit.append(end)
        if waits := {rank: self._wait(queue[0][0]) for rank, queue in enumerate(queues) if queue}:
            raise deadlock_error(waits)

    def _completed(self, rank: int, part: _Blocking) -> list[tuple[int, _Blocking]]:
        """Return what completes, and on which ranks, when this one reaches `part`."""
        if isinstance(part, GroupAction):
            self._absent[part].discard(rank)
            if self._absent[part]:
                return []
            self._absent[part] = set(self._members[part])
            return [(member, part) for member in self._members[part]]
        queue = self._queues[part.peer]
        other = _counterpart(rank, part, queue[0] if queue else [])
        return [(rank, part), (part.peer, other)] if other else []

    def _wait(self, part: _Blocking) -> Wait:
        if isinstance(part, GroupAction):
            peer, needs = min(self._absent[part]), "join"
        else:
            peer, needs = part.peer, "receive" if isinstance(part, Send) else "send"
        return Wait(f"at {part} for rank {peer} to {needs}", peer)


def _blocking_parts(action: Action) -> list[_Blocking]:
    if isinstance(action, GroupAction):
        return [action] if action.joins_pipeline else []
    return list(transfers_in(action))


def _counterpart(
    rank: int, transfer: Send | Receive, posted: list[_Blocking]
) -> Send | Receive | None:
    """Return what the peer has posted for this transfer: its first one of the opposite kind."""
    for other in posted:
        if (
            not isinstance(other, GroupAction)
            and other.peer == rank
            and type(other) is not type(transfer)
        ):
            if other.message != transfer.message:
                raise PlanError(
                    f"mismatched pair: rank {rank}'s {transfer} meets rank {transfer.peer}'s "
                    f"{other}, since messages match by their order."
                )
            return other
    return None
