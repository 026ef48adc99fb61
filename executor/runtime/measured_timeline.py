"""Joins the recordings of a pipeline's ranks into one measured timeline, on one clock."""

import resource
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.comm.groups import AxisGroup, Groups
from pipeloom.executor.runtime.recording import BESIDE, Mark, Recording, State
from pipeloom.simulator.engine.timeline import (
    ClosingSpan,
    CollectiveSpan,
    JobSpan,
    MemorySample,
    Timeline,
    TransferSpan,
)
from pipeloom.simulator.plan.actions import Message, output_of
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job

_ROUND_TRIPS = 5
_AT_ONCE_MS = 0.05  # A wait this short found its message already there.
_LATE_RECEIVER_SHARE = 0.1  # So did one of at most this share of the time since the message left.
# These begin with a wait for the last rank to arrive, which is idle time and not their cost.
_JOINT_SPANS = ("tied_embedding", "grad_norm")


class _Interval(NamedTuple):
    state: State
    subject: Any
    start_ms: float
    end_ms: float


def measure_timeline(
    plan: Plan, groups: Groups, recording: Recording, with_memory: bool = True
) -> Timeline:
    """Every rank of the pipeline calls this, with its recording of one step."""
    offset_ms = clock_offset_ms(groups.pp)
    marks = [mark._replace(time_ms=mark.time_ms + offset_ms) for mark in recording.marks()]
    own = (groups.pp.position, marks, _peak_memory_gib(groups.device) if with_memory else None)
    _, all_marks, peaks_gib = zip(*sorted(gather_objects(own, groups.pp.host_group)))
    return timeline_of(plan, all_marks, peaks_gib)


def clock_offset_ms(pipeline: AxisGroup) -> float:
    """Return what to add to this rank's clock to read the first rank's.

    The first rank's reading lies between the two ends of a round trip, which bounds the offset. If
    the bounds allow none, as they do on one machine, there is none.
    """
    group, reading = pipeline.host_group, torch.zeros(1, dtype=torch.float64)
    if pipeline.position == 0:
        for peer in pipeline.peers:
            for _ in range(_ROUND_TRIPS):
                dist.recv(reading, peer, group)
                dist.send(reading.fill_(1000 * perf_counter()), peer, group)
        return 0.0
    least, most = float("-inf"), float("inf")
    for _ in range(_ROUND_TRIPS):
        asked_ms = 1000 * perf_counter()
        dist.send(reading, pipeline.ranks[0], group)
        dist.recv(reading, pipeline.ranks[0], group)
        least = max(least, float(reading) - 1000 * perf_counter())
        most = min(most, float(reading) - asked_ms)
    return 0.0 if least <= 0 <= most else (least + most) / 2


def timeline_of(
    plan: Plan, marks: Sequence[Sequence[Mark]], peaks_gib: Sequence[float | None]
) -> Timeline:
    starts_ms = (mark.time_ms for own in marks for mark in own if mark.state == "running")
    origin_ms = min(starts_ms, default=0.0)
    intervals = [
        [
            _Interval(mark.state, mark.subject, mark.time_ms - origin_ms, end.time_ms - origin_ms)
            for mark, end in pairwise(mark for mark in own if mark.state not in BESIDE)
        ]
        for own in marks
    ]
    jobs = [_job_spans(plan, own) for own in intervals]
    collectives = [_collective_spans(own, origin_ms) for own in marks]
    return Timeline(
        jobs=jobs,
        transfers=sorted(_transfer_spans(plan, jobs, intervals), key=lambda span: span.start_ms),
        closing=_closing_spans(intervals),
        memory=[[] if peak is None else [MemorySample(0.0, peak)] for peak in peaks_gib],
        blocking_sends=not plan.setup.p2p_overlap,
        measured=True,
        collectives=collectives if any(collectives) else (),
    )


def _job_spans(plan: Plan, intervals: Sequence[_Interval]) -> list[JobSpan]:
    spans: dict[Job, JobSpan] = {}
    for state, job, start_ms, end_ms in intervals:
        if state == "reducing":
            spans[job] = spans[job]._replace(end_ms=end_ms)
        if state != "running":
            continue
        if earlier := spans.get(job):  # A pair goes on after the wait for its forward's input.
            waited = start_ms - earlier.end_ms > _AT_ONCE_MS
            stall = (earlier.end_ms, start_ms) if waited else None
            spans[job] = earlier._replace(end_ms=end_ms, stall=stall)
        else:
            partner = plan.pairs[job].forward if job in plan.pairs else None
            spans[job] = JobSpan(job, start_ms, end_ms, partner)
    return list(spans.values())


def _collective_spans(marks: Sequence[Mark], origin_ms: float) -> list[CollectiveSpan]:
    """A step's first gather starts before its first job, where the timeline does."""
    ends_ms = {started: ms - origin_ms for state, started, ms in marks if state == "awaited"}
    return [
        CollectiveSpan(started.name, max(0.0, ms - origin_ms), max(0.0, ends_ms[started]))
        for state, started, ms in marks
        if state == "started" and started in ends_ms
    ]


def _transfer_spans(
    plan: Plan, jobs: Sequence[Sequence[JobSpan]], intervals: Sequence[Sequence[_Interval]]
) -> Iterator[TransferSpan]:
    """An arrival shows only if a rank waits for it. The others take their boundary's usual time."""
    placement = plan.placement
    left_ms = {output_of(span.job, len(placement)): span.end_ms for own in jobs for span in own}
    waits: dict[Message, _Interval] = {
        wait.subject: wait for own in intervals for wait in own if wait.state == "receiving"
    }
    seen_ms: dict[int, list[float]] = {}
    for message, wait in waits.items():
        if wait.start_ms <= left_ms[message] <= wait.end_ms:
            seen_ms.setdefault(message.boundary, []).append(wait.end_ms - left_ms[message])
    usual_ms = {boundary: median(times) for boundary, times in seen_ms.items()}
    for message, wait in waits.items():
        start_ms, end_ms = left_ms[message], wait.end_ms
        due_ms = start_ms + usual_ms.get(message.boundary, 0.0)
        # Picking up a message that came long ago takes a moment too, and more on a busy host.
        late_ms = wait.start_ms - start_ms if due_ms <= wait.start_ms else 0.0
        if wait.end_ms - wait.start_ms <= max(_AT_ONCE_MS, _LATE_RECEIVER_SHARE * late_ms):
            end_ms = min(wait.start_ms, due_ms)
        ends = placement[message.stage], placement[message.target_stage]
        yield TransferSpan(message, *ends, start_ms, max(start_ms, end_ms))


def _closing_spans(intervals: Sequence[Sequence[_Interval]]) -> list[list[ClosingSpan]]:
    spans = [
        [
            ClosingSpan(subject.description, start_ms, end_ms)
            for state, subject, start_ms, end_ms in own
            if state == "closing"
        ]
        for own in intervals
    ]
    ready_ms: dict[str, float] = {}
    for name, start_ms, _ in (span for own in spans for span in own if span.name in _JOINT_SPANS):
        ready_ms[name] = max(start_ms, ready_ms.get(name, start_ms))
    return [
        [
            span._replace(start_ms=min(ready_ms.get(span.name, span.start_ms), span.end_ms))
            for span in own
        ]
        for own in spans
    ]


def _peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 2**30
