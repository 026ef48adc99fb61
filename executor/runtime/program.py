"""A rank's program, in the parts that a step runs: its jobs and transfers, and then its end."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from pipeloom.simulator.plan.actions import Action, Receive, Send, transfers_in
from pipeloom.simulator.plan.collectives import Collective, GroupAction, closing_order
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job

Transfers = tuple[Send | Receive, ...]  # Posted together.


class FsdpAction(NamedTuple):
    """An `unshard` or `reduce_grad` of the plan, with its job. It covers the experts' too."""

    purpose: str
    job: Job
    has_job: bool  # False on a replica that lacks the micro-batch. It must still take part.


Instruction = Job | Transfers | Collective | FsdpAction


class StepEnd:
    """The actions after a rank's last job, cut where a user's own optimizer takes over."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self.known = closing_order(plan.setup, plan.stages)
        self.actions = [
            action
            for action in plan.programs[rank]
            if isinstance(action, GroupAction) and action.purpose in self.known
        ]

    def split(self, needed: set[str]) -> tuple[list[GroupAction], list[GroupAction]]:
        """Return those before the norm, and the rest. `needed` ones that the plan lacks are added.

        Each of those goes where a plan would have it.
        """
        actions, place = list(self.actions), 0
        for purpose, action in self.known.items():
            if action in actions:
                place = actions.index(action) + 1
            elif purpose in needed:
                actions.insert(place, action)
                place += 1
        norm = actions.index(self.known["grad_norm"])
        return actions[:norm], actions[norm:]


def links_of(plan: Plan) -> set[tuple[int, int]]:
    return {
        (rank, transfer.peer)
        for rank, program in enumerate(plan.programs)
        for action in program
        for transfer in transfers_in(action)
        if isinstance(transfer, Send)
    }


def instructions(
    plan: Plan, rank: int, micro_batches: Container[int], forward_only: bool = False
) -> Iterator[Instruction]:
    """Yield a rank's program up to its `StepEnd`, for some micro-batches.

    Both ends of a transfer drop it together, so what remains cannot deadlock either.
    """
    kinds = "F" if forward_only else "FBIW"
    closing = closing_order(plan.setup, plan.stages)
    for action in _with_jobs_of_fsdp(plan.programs[rank], micro_batches):
        if isinstance(action, Job):
            if action.kind in kinds and action.micro_batch in micro_batches:
                yield action
        elif isinstance(action, FsdpAction):
            if action.job.kind in kinds:
                yield action
        elif isinstance(action, Collective) and action.purpose not in closing:
            yield action
        elif kept := tuple(
            transfer
            for transfer in transfers_in(action)
            if transfer.message.direction in kinds and transfer.message.micro_batch in micro_batches
        ):
            yield kept


def _with_jobs_of_fsdp(
    program: Sequence[Action], micro_batches: Container[int]
) -> Iterator[Action | FsdpAction]:
    jobs, done = [action for action in program if isinstance(action, Job)], 0
    last = None
    for action in program:
        done += isinstance(action, Job)
        if isinstance(action, Collective) and action.purpose in ("unshard", "reduce_grad"):
            job = jobs[done if action.purpose == "unshard" else done - 1]
            if (own := FsdpAction(action.purpose, job, job.micro_batch in micro_batches)) != last:
                yield (last := own)
        else:
            yield action


def with_earlier_receives(program: Iterable[Instruction]) -> list[Instruction]:
    """Move each receive back by a job, or by two to follow a send. For gloo's normal mode.

    gloo sends no data until it hears that the receive is posted. If it hears that late, the data
    waits for a thread that shares its core with the sender's next job. Posting holds up no other
    transfer on gloo, so this cannot deadlock.
    """
    moved: list[Instruction] = []
    place, sent = 0, False
    # What lies after `place` and may not be overtaken: jobs, and the peers of receives that stayed.
    between: set[Job | int] = set()
    for instruction in program:
        if isinstance(instruction, Job):
            if sent or len(between) > 1:
                place, between, sent = len(moved), set(), False
            between.add(instruction)
        elif isinstance(instruction, Collective | FsdpAction):
            pass
        elif receives := [part for part in instruction if isinstance(part, Receive)]:
            message, peer = receives[0].message, receives[0].peer
            # A gradient's shape is known only after its forward.
            forward = Job(message.target_stage, "F", message.micro_batch)
            if len(instruction) == 1 and between.isdisjoint((forward, peer)):
                moved.insert(place, instruction)
                place += 1
                continue
            between.update(receive.peer for receive in receives)
        else:
            sent = True
        moved.append(instruction)
    return moved
