"""Which job waits for which, as tables made from `input_of` and `output_of`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from pipeloom.simulator.engine.timeline import JobSpan
from pipeloom.simulator.plan.actions import Message, input_of, output_of
from pipeloom.simulator.schedules.jobs import KINDS, Job, Kind


class Messages(NamedTuple):
    input: Message | None
    output: Message | None


class Dependency(NamedTuple):
    message: Message
    source: int
    target: int
    producer: JobSpan
    consumer: JobSpan


@lru_cache(maxsize=64)
def messages_by_stage(stages: int) -> Sequence[Mapping[Kind, Messages]]:
    """Return micro-batch 0's messages by stage and kind. Every micro-batch takes the same way."""

    def of(job: Job) -> Messages:
        return Messages(input_of(job, stages), output_of(job, stages))

    return [{kind: of(Job(stage, kind, 0)) for kind in KINDS} for stage in range(stages)]


def count_stages(jobs: Sequence[Sequence[JobSpan]]) -> int:
    return 1 + max(span.job.stage for spans in jobs for span in spans)


def producers(jobs: Sequence[Sequence[JobSpan]]) -> dict[Message, tuple[int, int]]:
    """Return the rank that makes each message, and the job's index on that rank."""
    stages = count_stages(jobs)
    return {
        message: (rank, index)
        for rank, spans in enumerate(jobs)
        for index, span in enumerate(spans)
        if (message := output_of(span.job, stages))
    }


def cross_rank_dependencies(jobs: Sequence[Sequence[JobSpan]]) -> Iterator[Dependency]:
    stages, made_at = count_stages(jobs), producers(jobs)
    for rank, spans in enumerate(jobs):
        for span in spans:
            if (message := input_of(span.job, stages)) and message in made_at:
                source, index = made_at[message]
                if source != rank:
                    yield Dependency(message, source, rank, jobs[source][index], span)
