"""The actions of a rank's program, and their text form.

Waits are implied: a receive is awaited just before the job that uses it. A send is awaited after
the rank's next job, or before it when `p2p_overlap` is off.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast, get_args

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.collectives import Collective, GroupAction, Optimizer, Purpose
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.spec.mesh import Axis, CollectiveKind

Direction = Literal["F", "B"]

_TRANSFER = re.compile(r"([0-9]{1,9})(SEND|RECV)_([FB])([0-9]{1,9})")
_PURPOSE, _KIND, _AXIS = ("|".join(get_args(part)) for part in (Purpose, CollectiveKind, Axis))
_COLLECTIVE = re.compile(f"({_PURPOSE}):({_KIND})@((?:{_AXIS})(?:,(?:{_AXIS}))*)")


class Message(NamedTuple):
    """An activation (F) or its gradient (B), named by the stage that sends it."""

    stage: int
    direction: Direction
    micro_batch: int

    def __str__(self) -> str:
        content = "activation" if self.direction == "F" else "gradient"
        return f"stage {self.stage}'s {content} of micro-batch {self.micro_batch}"

    @property
    def target_stage(self) -> int:
        return self.stage + 1 if self.direction == "F" else self.stage - 1

    @property
    def boundary(self) -> int:
        """Boundary `b` lies between stages `b` and `b + 1`."""
        return self.stage if self.direction == "F" else self.stage - 1


def input_of(job: Job, stages: int) -> Message | None:
    """Return what a job needs from a neighbouring stage."""
    if job.kind == "F":
        return Message(job.stage - 1, "F", job.micro_batch) if job.stage > 0 else None
    if job.kind == "W" or job.stage == stages - 1:
        return None
    return Message(job.stage + 1, "B", job.micro_batch)


def output_of(job: Job, stages: int) -> Message | None:
    """Return what a job makes for a neighbouring stage."""
    if job.kind == "F":
        return Message(job.stage, "F", job.micro_batch) if job.stage < stages - 1 else None
    if job.kind == "W" or job.stage == 0:
        return None
    return Message(job.stage, "B", job.micro_batch)


@dataclass(frozen=True, slots=True)
class Send:
    message: Message
    peer: int

    def __str__(self) -> str:
        return f"{self.message.stage}SEND_{self.message.direction}{self.message.micro_batch}"


@dataclass(frozen=True, slots=True)
class Receive:
    message: Message
    peer: int

    def __str__(self) -> str:
        return f"{self.message.target_stage}RECV_{self.message.direction}{self.message.micro_batch}"


@dataclass(frozen=True, slots=True)
class Fused:
    """Sends and receives posted together, so that none of them waits behind another."""

    parts: tuple[Send | Receive, ...]

    def __str__(self) -> str:
        return "+".join(map(str, self.parts))


Action = Job | Send | Receive | Fused | Collective | Optimizer
Program = tuple[Action, ...]


def transfers_in(action: Action) -> tuple[Send | Receive, ...]:
    if type(action) is Send or type(action) is Receive:
        return (action,)
    return action.parts if isinstance(action, Fused) else ()


def pipeline_members(programs: Sequence[Sequence[Action]]) -> dict[GroupAction, list[int]]:
    """Return the ranks of each action that joins pipeline ranks: those whose programs list it."""
    members: dict[GroupAction, list[int]] = {}
    for rank, program in enumerate(programs):
        for action in dict.fromkeys(own for own in program if isinstance(own, GroupAction)):
            if action.joins_pipeline:
                members.setdefault(action, []).append(rank)
    return members


def parse_action(text: str, placement: Sequence[int]) -> Action:
    """Read an action's text form. `placement` gives each stage's rank."""
    if text == str(Optimizer()):
        return Optimizer()
    if match := _COLLECTIVE.fullmatch(text):
        axes = tuple(cast(Axis, axis) for axis in match[3].split(","))
        return Collective(cast(Purpose, match[1]), cast(CollectiveKind, match[2]), axes)
    if "+" in text:
        return Fused(tuple(_parse_transfer(part, placement) for part in text.split("+")))
    if "_" in text:
        return _parse_transfer(text, placement)
    return Job.parse(text)


def _parse_transfer(text: str, placement: Sequence[int]) -> Send | Receive:
    match = _TRANSFER.fullmatch(text.strip().upper())
    if match is None:
        raise InputError(f"'{text[:40]}' is not an action. Transfers read like 0SEND_F3, 1RECV_F3.")
    stage, direction, sends = int(match[1]), cast(Direction, match[3]), match[2] == "SEND"
    neighbour = stage + 1 if sends == (direction == "F") else stage - 1
    if min(stage, neighbour) < 0 or max(stage, neighbour) >= len(placement):
        raise InputError(f"{text} has no other end: the stages are 0 to {len(placement) - 1}.")
    message = Message(stage if sends else neighbour, direction, int(match[4]))
    return Send(message, placement[neighbour]) if sends else Receive(message, placement[neighbour])
