"""A timeline as a Chrome trace, for Perfetto: a process per rank, flows and memory counters."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.engine.dependencies import cross_rank_dependencies
from pipeloom.simulator.engine.explain import CAUSES, Explanation
from pipeloom.simulator.engine.timeline import JobSpan, Timeline
from pipeloom.simulator.results.breakdown import job_parts

Event = dict[str, Any]

# A rank's threads. Sends take as many, from the third on, as there are messages in flight.
_COMPUTE, _IDLE, _FIRST_SEND = range(3)
_FIRST_COLLECTIVE = 1000  # Likewise for the collectives beside the jobs.
_CATEGORIES = {"F": "forward", "B": "backward", "I": "input_gradient", "W": "weight_gradient"}
_FLOW_INSET_MS = 1e-3  # A flow binds to the slice that encloses it, so it keeps off the edges.


def chrome_trace(
    timeline: Timeline,
    name: str = "Pipeloom",
    costs: StepCosts | None = None,
    notes: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the trace of a simulated or measured step, ready for `json.dumps`.

    With the costs that were simulated, each job lists its recomputation and communication.
    """
    explanation = Explanation(timeline)
    events = [
        *_jobs(timeline, explanation, costs),
        *_sends(timeline),
        *_collectives(timeline),
        *_flows(timeline),
        *_memory(timeline),
    ]
    about = {"name": name, "measured": timeline.measured, "step_ms": timeline.step_ms}
    return {
        "traceEvents": [*_track_names(events), *sorted(events, key=lambda event: event["ts"])],
        "displayTimeUnit": "ms",
        "otherData": about | ({"notes": list(notes)} if notes else {}),
    }


def _microseconds(ms: float) -> float:
    return round(ms * 1000, 3)  # Whole nanoseconds, so that slices that touch never overlap.


def _slice(rank: int, thread: int, name: str, category: str, span: Any, **args: object) -> Event:
    start, end = _microseconds(span.start_ms), _microseconds(span.end_ms)
    place = {"pid": rank, "tid": thread, "ts": start, "dur": round(end - start, 3)}
    return {"ph": "X", "name": name, "cat": category, **place, "args": args}


def _jobs(timeline: Timeline, explanation: Explanation, costs: StepCosts | None) -> Iterator[Event]:
    critical = set(explanation.critical_path())
    for rank, spans in enumerate(timeline.jobs):
        for span in spans:
            job = span.job
            args = job._asdict() | {"critical": job in critical}
            if span.partner:
                args["overlaps"] = str(span.partner)
            if costs is not None:  # In a pair, some of this time lies under the partner's compute.
                parts = job_parts(costs.stages[job.stage].jobs[job.kind]).items()
                args |= {f"{part}_ms": round(ms, 6) for part, ms in parts if round(ms, 6)}
            yield _slice(rank, _COMPUTE, str(job), _CATEGORIES[job.kind], span, **args)
        for closing in timeline.closing[rank]:
            yield _slice(rank, _COMPUTE, closing.name, "closing", closing)
        for idle in explanation.idle(rank):
            yield _slice(rank, _IDLE, idle.cause, "idle", idle, why=CAUSES[idle.cause])


def _sends(timeline: Timeline) -> Iterator[Event]:
    free_ms: list[list[float]] = [[] for _ in timeline.jobs]
    for span in sorted(timeline.transfers, key=lambda span: span.start_ms):
        if span.end_ms <= span.start_ms:
            continue
        lane = _take_lane(free_ms[span.source], span)
        name = f"to rank {span.target}"
        yield _slice(span.source, _FIRST_SEND + lane, name, "send", span, what=str(span.message))


def _collectives(timeline: Timeline) -> Iterator[Event]:
    for rank, spans in enumerate(timeline.collectives):
        free_ms: list[float] = []
        for span in spans:
            thread = _FIRST_COLLECTIVE + _take_lane(free_ms, span)
            yield _slice(rank, thread, span.name, "collective", span)


def _take_lane(free_ms: list[float], span: Any) -> int:
    """Return the first lane that is free when the span starts."""
    lane = next((lane for lane, ms in enumerate(free_ms) if ms <= span.start_ms), len(free_ms))
    free_ms[lane : lane + 1] = [span.end_ms]
    return lane


def _flows(timeline: Timeline) -> Iterator[Event]:
    """Join the job that makes each message to the job on another rank that needs it."""

    def inset_ms(span: JobSpan) -> float:
        return min(_FLOW_INSET_MS, (span.end_ms - span.start_ms) / 2)

    dependencies = cross_rank_dependencies(timeline.jobs)
    for number, (message, source, rank, maker, span) in enumerate(dependencies):
        name = "activation" if message.direction == "F" else "gradient"
        flow = {"name": name, "cat": "flow", "id": number, "tid": _COMPUTE}
        leaves_ms, arrives_ms = maker.end_ms - inset_ms(maker), span.start_ms + inset_ms(span)
        yield flow | {"ph": "s", "pid": source, "ts": _microseconds(leaves_ms)}
        yield flow | {"ph": "f", "bp": "e", "pid": rank, "ts": _microseconds(arrives_ms)}


def _memory(timeline: Timeline) -> Iterator[Event]:
    for rank, curve in enumerate(timeline.memory):
        for time_ms, gib in curve:
            place = {"pid": rank, "tid": _COMPUTE, "ts": _microseconds(time_ms)}
            yield {"ph": "C", "name": "memory", **place, "args": {"GiB": round(gib, 9)}}


def _track_names(events: list[Event]) -> Iterator[Event]:
    for rank, thread in sorted({(event["pid"], event["tid"]) for event in events}):
        track = {"ph": "M", "pid": rank, "tid": thread, "ts": 0}
        if thread == _COMPUTE:
            yield track | {"name": "process_name", "args": {"name": f"rank {rank}"}}
            yield track | {"name": "process_sort_index", "args": {"sort_index": rank}}
        label = ("compute", "idle", "sends")[min(thread, _FIRST_SEND)]
        label = "collectives" if thread >= _FIRST_COLLECTIVE else label
        yield track | {"name": "thread_name", "args": {"name": label}}
