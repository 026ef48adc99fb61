"""A measured step in one form, whatever recorded it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple, TypeVar

from pipeloom.simulator.engine.dependencies import cross_rank_dependencies
from pipeloom.simulator.engine.timeline import (
    ClosingSpan,
    CollectiveSpan,
    JobSpan,
    Timeline,
    TransferSpan,
)
from pipeloom.simulator.schedules.job_checks import check_jobs
from pipeloom.simulator.schedules.jobs import Job

JobSpans = Sequence[Sequence[JobSpan]]  # By rank.
_Span = TypeVar("_Span", ClosingSpan, CollectiveSpan, TransferSpan)


class Replica(NamedTuple):
    """One pipeline's step. The times after the timeline are costs, taken from all steps."""

    timeline: Timeline
    placement: tuple[int, ...]
    transfer_ms: Mapping[int, float]  # By boundary.
    overhead_ms: Mapping[int, float]  # By rank: the host's time between two jobs.
    opening_ms: float = 0.0  # Work before the first job, such as gathering parameters.

    @property
    def jobs(self) -> list[list[Job]]:
        return [[span.job for span in spans] for spans in self.timeline.jobs]


class TracedStep(NamedTuple):
    measured_ms: float
    replicas: Mapping[int, Replica]  # By data-parallel rank.


def placement_of(jobs: JobSpans) -> tuple[int, ...]:
    """Raise `PlanError` unless the spans are one whole step."""
    return check_jobs([[span.job for span in spans] for spans in jobs])[0]


def observed_delays(
    steps: Sequence[JobSpans], blocking_sends: bool = False
) -> tuple[dict[int, float], dict[int, float]]:
    """Return the typical transfer time by boundary, and the typical host overhead by rank.

    A transfer shows only where its receiver was already idle, and overhead only where it was not.
    The gap after a blocking send is that send's, not overhead.
    """
    transfers: defaultdict[int, list[float]] = defaultdict(list)
    overheads: defaultdict[int, list[float]] = defaultdict(list)
    for jobs in steps:
        made = {
            user.job: (message, maker)
            for message, _, _, maker, user in cross_rank_dependencies(jobs)
        }
        held = {maker.job for _, maker in made.values() if blocking_sends}
        for rank, spans in enumerate(jobs):
            for before, span in zip([None, *spans], spans):
                message, maker = made.get(span.job, (None, None))
                if message and maker and (before is None or maker.end_ms > before.end_ms):
                    transfers[message.boundary].append(span.start_ms - maker.end_ms)
                elif before is not None and before.job not in held:
                    overheads[rank].append(span.start_ms - before.end_ms)
    overhead_ms = {rank: max(0.0, median(gaps)) for rank, gaps in overheads.items()}
    return {boundary: max(0.0, median(gaps)) for boundary, gaps in transfers.items()}, overhead_ms


def partial_step_notes(count: int) -> list[str]:
    return [f"Steps that lack some of their jobs, left out: {count:,}."] if count else []


def ending_at(timeline: Timeline, end_ms: float) -> Timeline:
    """Return the timeline after as much lead time as its step had before the first job."""
    ms = end_ms - timeline.step_ms
    if ms < 1e-9:
        return timeline

    def later(span: _Span) -> _Span:
        return span._replace(start_ms=span.start_ms + ms, end_ms=span.end_ms + ms)

    return replace(
        timeline,
        jobs=[[moved(span, ms) for span in spans] for spans in timeline.jobs],
        transfers=[later(span) for span in timeline.transfers],
        closing=[[later(span) for span in spans] for spans in timeline.closing],
        collectives=[[later(span) for span in spans] for spans in timeline.collectives],
    )


def moved(span: JobSpan, ms: float) -> JobSpan:
    stall = span.stall and (span.stall[0] + ms, span.stall[1] + ms)
    return span._replace(start_ms=span.start_ms + ms, end_ms=span.end_ms + ms, stall=stall)


def traced_timeline(
    jobs: JobSpans,
    closing: Sequence[Sequence[ClosingSpan]],
    transfer_ms: Mapping[int, float],
    blocking_sends: bool = False,
) -> Timeline:
    """Return a timeline that starts at 0, with each transfer drawn at its typical length."""
    origin_ms = min(spans[0].start_ms for spans in jobs)
    shifted = [[moved(span, -origin_ms) for span in spans] for spans in jobs]
    transfers = [
        TransferSpan(
            message,
            source,
            target,
            maker.end_ms,
            maker.end_ms + transfer_ms.get(message.boundary, 0),
        )
        for message, source, target, maker, _ in cross_rank_dependencies(shifted)
    ]
    ends = [
        [ClosingSpan(name, start - origin_ms, end - origin_ms) for name, start, end in spans]
        for spans in closing
    ]
    return Timeline(shifted, transfers, ends, [[] for _ in jobs], blocking_sends, measured=True)
