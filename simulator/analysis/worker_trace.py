"""Traces with a process per data-parallel rank, named threads, and a `step` on every event.

This is the format of ByteDance's StragglerAnalysis. Its clocks are already aligned.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from pipeloom.simulator.analysis.events import Event, Trace, are_few
from pipeloom.simulator.analysis.steps import (
    Replica,
    TracedStep,
    partial_step_notes,
    placement_of,
    traced_timeline,
)
from pipeloom.simulator.base.errors import InputError, PlanError
from pipeloom.simulator.base.limits import MAX_RANKS
from pipeloom.simulator.engine.timeline import ClosingSpan, JobSpan
from pipeloom.simulator.schedules.jobs import Job, Kind

_KINDS: dict[str, Kind] = {
    "forward-compute": "F",
    "backward-compute": "B",
    "backward-wgrad-compute": "W",
}
# The trace's names for what our plans list after the jobs.
_PURPOSES = {
    "grads-reduce-scatter": "gradients",
    "grads-reduce-scatter-nonoverlapping": "gradients",
    "separate-grads-all-reduce": "gradients",
    "embedding-grads-all-reduce": "tied_embedding",
    "optimizer-clip-main-grad": "grad_norm",
    "params-all-gather": "parameters",
}
_INSIDE_OR_AROUND_JOBS = ("tp-", "forward-", "backward-")
_PP_RANK = re.compile(r"(?:PP rank|stage)\W*([0-9]{1,6})", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]{1,9}")

Workers = dict[int, list[Event]]  # One replica's events in one step, by pipeline rank.


def is_worker_trace(trace: Trace) -> bool:
    return any(event.name in _KINDS for event in trace.events)


def read_worker_traces(traces: Sequence[Trace]) -> tuple[list[TracedStep], list[str]]:
    """Return the whole steps, and notes. A recording may start or stop in the middle of one."""
    steps: defaultdict[int, dict[int, Workers]] = defaultdict(dict)
    for trace in traces:
        for number, dp_rank, pp_rank, event in _events_by_rank(trace):
            steps[number].setdefault(dp_rank, {}).setdefault(pp_rank, []).append(event)
    pp = 1 + max(rank for step in steps.values() for workers in step.values() for rank in workers)
    if pp > MAX_RANKS:
        raise InputError(f"the trace has {pp:,} pipeline ranks; the limit is {MAX_RANKS}.")
    dp_ranks = sorted({dp_rank for step in steps.values() for dp_rank in step})
    link_ms = {
        dp_rank: _link_ms((step.get(dp_rank, {}) for step in steps.values()), pp)
        for dp_rank in dp_ranks
    }
    whole, problem = [], None
    for _, step in sorted(steps.items()):
        try:
            replicas = {dp: _replica(step.get(dp, {}), pp, link_ms[dp]) for dp in dp_ranks}
        except PlanError as error:
            problem = error
            continue
        events = [event for workers in step.values() for own in workers.values() for event in own]
        measured_ms = max(e.end_ms for e in events) - min(e.start_ms for e in events)
        whole.append(TracedStep(measured_ms, replicas))
    if not whole:
        raise InputError(f"no step of the trace is whole: {problem}")
    return whole, partial_step_notes(len(steps) - len(whole))


def _events_by_rank(trace: Trace) -> Iterable[tuple[int, int, int, Event]]:
    places: dict[tuple[str, str], tuple[int, int]] = {}
    for thread, name in trace.thread_names.items():
        process = trace.process_names.get(thread[0], thread[0])
        if (pp_rank := _PP_RANK.search(name)) and (dp_rank := _NUMBER.search(process)):
            places[thread] = (int(dp_rank[0]), int(pp_rank[1]))
    jobs = unplaced = 0
    for event in trace.events:
        step, is_job = event.args.get("step"), event.name in _KINDS
        jobs += is_job
        if event.thread in places and type(step) is int and (not is_job or _names_job(event)):
            yield step, *places[event.thread], event
        else:
            unplaced += is_job
    if not are_few(unplaced, jobs):
        raise InputError(
            f"{trace.source}: a compute event needs an integer 'step', 'mb_id' and 'model_chunk' "
            "in its args, and a thread named like 'PP rank 0' in a process named like 'DP rank 0'."
        )
    trace.odd["skipped"] += unplaced


def _names_job(event: Event) -> bool:
    chunk, micro_batch = event.args.get("model_chunk") or 0, event.args.get("mb_id")
    return type(chunk) is int and type(micro_batch) is int and micro_batch >= 0


def _replica(workers: Workers, pp: int, link_ms: dict[int, float]) -> Replica:
    events = [sorted(workers.get(rank, []), key=lambda event: event[:2]) for rank in range(pp)]
    jobs = [_job_spans(own, rank, pp) for rank, own in enumerate(events)]
    placement = placement_of(jobs)
    others = [_of_one_peer(_other_work(own)) for own in events]
    closing = [_exposed_spans(own, after_ms=spans[-1].end_ms) for own, spans in zip(others, jobs)]
    first_ms = jobs[0][0].start_ms
    opening = _exposed_spans(
        [event for event in others[0] if event.end_ms <= first_ms], -float("inf")
    )
    transfer_ms = {stage: link_ms.get(rank, 0.0) for stage, rank in enumerate(placement[:-1])}
    timeline = traced_timeline(jobs, closing, transfer_ms, _sends_block(events, jobs))
    opening_ms = sum(span.end_ms - span.start_ms for span in opening)
    return Replica(timeline, placement, transfer_ms, {}, opening_ms)


def _job_spans(events: list[Event], rank: int, pp: int) -> list[JobSpan]:
    """Tensor-parallel peers run a job in lockstep, so the longest span represents them all."""
    longest: dict[Job, Event] = {}
    for event in events:
        if event.name not in _KINDS:
            continue
        chunk, micro_batch = event.args.get("model_chunk") or 0, event.args["mb_id"]
        job = Job(max(chunk, 0) * pp + rank, _KINDS[event.name], micro_batch)
        if job not in longest or _ms(event) > _ms(longest[job]):
            longest[job] = event
    return [
        JobSpan(job._replace(kind="I") if is_half else job, event.start_ms, event.end_ms)
        for job, event in longest.items()
        for is_half in [job.kind == "B" and job._replace(kind="W") in longest]
    ]


def _other_work(events: list[Event]) -> list[Event]:
    return [event for event in events if not event.name.startswith(_INSIDE_OR_AROUND_JOBS)]


def _of_one_peer(events: list[Event]) -> list[Event]:
    first_threads: dict[str, tuple[str, str]] = {}
    return [e for e in events if first_threads.setdefault(e.name, e.thread) == e.thread]


def _exposed_spans(events: list[Event], after_ms: float) -> list[ClosingSpan]:
    """Return what the events add after a moment, leaving out what ran under earlier work."""
    spans = []
    for event in events:
        if event.end_ms > after_ms:
            name = _PURPOSES.get(event.name, event.name.replace("-", "_"))
            spans.append(ClosingSpan(name, max(event.start_ms, after_ms), event.end_ms))
            after_ms = event.end_ms
    return spans


def _link_ms(steps: Iterable[Workers], pp: int) -> dict[int, float]:
    """The end that was posted first also waited, so a transfer takes the shorter end's time."""
    samples: defaultdict[int, list[float]] = defaultdict(list)
    for workers in steps:
        for link in range(pp):
            here, there = workers.get(link, []), workers.get((link + 1) % pp, [])
            for way, senders, receivers in (("forward", here, there), ("backward", there, here)):
                sends = [_ms(event) for event in senders if f"{way}-send" in event.name]
                receives = [_ms(event) for event in receivers if f"{way}-recv" in event.name]
                samples[link] += map(min, sends, receives)
    return {link: median(times) for link, times in samples.items() if times}


def _sends_block(events: list[list[Event]], jobs: list[list[JobSpan]]) -> bool:
    """Sends that overlap run under the next job, at least now and then."""
    sends = under_jobs = 0
    for own, spans in zip(events, jobs):
        starts = [span.start_ms for span in spans]
        for event in own:
            if "-send" in event.name:
                middle_ms = (event.start_ms + event.end_ms) / 2
                index = bisect_right(starts, middle_ms) - 1
                sends += 1
                under_jobs += index >= 0 and middle_ms < spans[index].end_ms
    return under_jobs < sends / 4


def _ms(event: Event) -> float:
    return event.end_ms - event.start_ms
