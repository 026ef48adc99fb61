"""The start and end of every action of one step, simulated or measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pipeloom.simulator.plan.actions import Message
from pipeloom.simulator.schedules.jobs import Job

OPTIMIZER = "optimizer"


class JobSpan(NamedTuple):
    job: Job
    start_ms: float
    end_ms: float
    partner: Job | None = None  # The forward whose chunks run inside this backward.
    stall: tuple[float, float] | None = None  # When the pair waited for that forward's input.


def work_ms(span: JobSpan) -> float:
    """Return a job's time without its stall."""
    return span.end_ms - span.start_ms - (span.stall[1] - span.stall[0] if span.stall else 0.0)


def bubble_of(busy_ms: Sequence[float], step_ms: float) -> float:
    return max(0.0, 1 - sum(busy_ms) / len(busy_ms) / step_ms) if step_ms else 0.0


class TransferSpan(NamedTuple):
    message: Message
    source: int
    target: int
    start_ms: float
    end_ms: float


class ClosingSpan(NamedTuple):
    """End-of-step work: the optimizer, or a collective named for its purpose ("gradients")."""

    name: str
    start_ms: float
    end_ms: float


class CollectiveSpan(NamedTuple):
    """A collective beside the jobs, such as FSDP's "unshard", from its start to its wait's end."""

    name: str
    start_ms: float
    end_ms: float


class MemorySample(NamedTuple):
    time_ms: float
    gib: float  # Held until the next sample.


@dataclass(frozen=True, repr=False)
class Timeline:
    """Times count from the step's first job. `jobs`, `closing` and `memory` are per rank."""

    jobs: Sequence[Sequence[JobSpan]]
    transfers: Sequence[TransferSpan]
    closing: Sequence[Sequence[ClosingSpan]]
    memory: Sequence[Sequence[MemorySample]]
    blocking_sends: bool = False  # Whether a sender blocks until its message arrives.
    measured: bool = False
    # Per rank, if any were recorded. What they cost is part of the jobs' time.
    collectives: Sequence[Sequence[CollectiveSpan]] = ()

    @cached_property
    def step_ms(self) -> float:
        """From the first start to the last end over all ranks."""
        ends = [spans[-1].end_ms for spans in self.jobs if spans]
        return max(ends + [spans[-1].end_ms for spans in self.closing if spans])

    @cached_property
    def rank_span_ms(self) -> float:
        """The longest time from a rank's first job to its last, without the optimizer."""
        return max(spans[-1].end_ms - spans[0].start_ms for spans in self.jobs if spans)

    @cached_property
    def busy_ms(self) -> tuple[float, ...]:
        """Each rank's time in jobs, end-of-step collectives and the optimizer."""
        return tuple(
            sum(map(work_ms, jobs)) + sum(span.end_ms - span.start_ms for span in closing)
            for jobs, closing in zip(self.jobs, self.closing)
        )

    @property
    def bubble(self) -> float:
        """The share of the step that the mean rank is not busy."""
        return bubble_of(self.busy_ms, self.step_ms)

    @cached_property
    def peak_memory_gib(self) -> tuple[float, ...]:
        peaks = (max((sample.gib for sample in curve), default=0.0) for curve in self.memory)
        return tuple(round(peak, 9) for peak in peaks)

    def __repr__(self) -> str:
        return f"Timeline({len(self.jobs)} ranks, {self.step_ms:g} ms)"
