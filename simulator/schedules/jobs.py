"""A job is one pass of one stage over one micro-batch. `2F5` is stage 2's forward of number 5."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple, cast

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_MICRO_BATCHES, MAX_STAGES

# Forward, whole backward, and the backward's halves: input gradient and weight gradient.
Kind = Literal["F", "B", "I", "W"]
KINDS: tuple[Kind, ...] = ("F", "B", "I", "W")

_JOB = re.compile(r"([0-9]{1,9})([FBIW])([0-9]{1,9})")


class Job(NamedTuple):
    stage: int
    kind: Kind
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.micro_batch}"

    @classmethod
    def parse(cls, text: str) -> "Job":
        match = _JOB.fullmatch(text.strip().upper())
        if match is None:
            raise InputError(
                f"'{text[:40]}' is not a job. Write the stage, then F, B, I or W, "
                "then the micro-batch, as in 2F5."
            )
        job = cls(int(match[1]), cast(Kind, match[2]), int(match[3]))
        if job.stage >= MAX_STAGES or job.micro_batch >= MAX_MICRO_BATCHES:
            raise LimitError(
                f"{job} is above the limit of {MAX_STAGES:,} stages and {MAX_MICRO_BATCHES:,} "
                "micro-batches."
            )
        return job


# `Job(*fields)` in half the time, for loops that make millions.
make_job: Callable[[tuple[int, Kind, int]], Job] = partial(tuple.__new__, Job)

# Each rank's jobs, in the order in which it runs them.
JobLists = Sequence[Sequence[Job]]


class Cuts(NamedTuple):
    """Where two op lists are cut into chunks. A cut is the index of the next chunk's first op."""

    backward: tuple[int, ...]
    forward: tuple[int, ...]


class Pair(NamedTuple):
    """A backward and the rank's next job, a forward, whose chunks alternate, backward first.

    The backward job runs every chunk but the forward's last, so its gradient can leave before the
    forward job runs that one.
    """

    backward: Job
    forward: Job
    cuts: Cuts
