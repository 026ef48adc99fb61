"""The trace that `pipeloom export --to trace` writes: one step, with a process per rank."""

from bisect import bisect_right
from collections import defaultdict

from pipeloom.simulator.analysis.events import Event, Trace
from pipeloom.simulator.analysis.steps import (
    Replica,
    TracedStep,
    observed_delays,
    placement_of,
    traced_timeline,
)
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.engine.timeline import ClosingSpan, JobSpan
from pipeloom.simulator.schedules.jobs import Job


def is_exported_trace(trace: Trace) -> bool:
    return any(map(_is_job, trace.events))


def read_exported_trace(trace: Trace) -> TracedStep:
    by_rank: defaultdict[str, list[Event]] = defaultdict(list)
    for event in trace.events:
        by_rank[event.thread[0]].append(event)
    ranks = [by_rank[str(rank)] for rank in range(len(by_rank))]
    with input_errors(trace.source):
        jobs = list(map(_job_spans, ranks))
        placement = placement_of(jobs)
    closing = [
        [ClosingSpan(e.name, e.start_ms, e.end_ms) for e in events if e.category == "closing"]
        for events in ranks
    ]
    blocking = any(event.name == "sending" for event in trace.events)
    transfer_ms, overhead_ms = observed_delays([jobs], blocking)
    timeline = traced_timeline(jobs, closing, transfer_ms, blocking)
    return TracedStep(timeline.step_ms, {0: Replica(timeline, placement, transfer_ms, overhead_ms)})


def _is_job(event: Event) -> bool:
    return {"stage", "kind", "micro_batch", "critical"} <= event.args.keys()


def _job_spans(events: list[Event]) -> list[JobSpan]:
    spans = [JobSpan(Job.parse(e.name), e.start_ms, e.end_ms) for e in events if _is_job(e)]
    starts = [span.start_ms for span in spans]
    for idle in (event for event in events if event.category == "idle"):
        middle_ms = (idle.start_ms + idle.end_ms) / 2
        index = bisect_right(starts, middle_ms) - 1
        if index >= 0 and middle_ms < spans[index].end_ms:  # A pair waited for its forward's input.
            start_ms, _ = spans[index].stall or idle[:2]
            spans[index] = spans[index]._replace(stall=(start_ms, idle.end_ms))
    return spans
