"""Timelines as versioned JSON: the service's reply, and what a run folder keeps."""

from math import inf
from typing import Any

from pipeloom.simulator.base.schema import LongList, Schema
from pipeloom.simulator.base.storage import check_format_version
from pipeloom.simulator.engine.explain import Explanation
from pipeloom.simulator.engine.timeline import (
    ClosingSpan,
    CollectiveSpan,
    JobSpan,
    MemorySample,
    Timeline,
    TransferSpan,
)
from pipeloom.simulator.plan.actions import Direction, Message
from pipeloom.simulator.schedules.jobs import Job, Kind

FORMAT_VERSION = 2  # Version 1 is the same without `collectives`.


class _Interval(Schema):
    start_ms: float
    end_ms: float


class JobEntry(_Interval):
    name: str
    stage: int
    kind: Kind
    micro_batch: int
    critical: bool = False
    partner: str | None = None
    """The forward whose chunks run inside this backward."""
    stall: tuple[float, float] | None = None
    """When the pair waited for that forward's input."""


class ClosingEntry(_Interval):
    name: str


class IdleEntry(_Interval):
    cause: str
    job: str | None = None


class TransferEntry(_Interval):
    stage: int
    """The stage that sends."""
    direction: Direction
    micro_batch: int
    source: int
    target: int


class RankEntry(Schema):
    jobs: LongList[JobEntry]
    closing: LongList[ClosingEntry]
    idle: LongList[IdleEntry]
    memory: LongList[tuple[float, float]]
    """[time_ms, gib], each held until the next."""
    collectives: LongList[ClosingEntry] | None = None
    """Those beside the jobs, which may overlap. Only a measured step that had any lists them."""


class TimelineDocument(Schema):
    """What happened when in one step, simulated or measured."""

    format_version: int
    measured: bool
    blocking_sends: bool
    step_ms: float
    ranks: LongList[RankEntry]
    transfers: LongList[TransferEntry]


def timeline_to_dict(
    timeline: Timeline, start_ms: float = -inf, end_ms: float = inf
) -> dict[str, Any]:
    """Return a `TimelineDocument` as JSON, with only what touches the window if one is given."""

    def shown(span: Any) -> bool:
        return bool(span.end_ms >= start_ms and span.start_ms <= end_ms)

    def times(span: Any) -> dict[str, float]:
        return {"start_ms": span.start_ms, "end_ms": span.end_ms}

    explanation = Explanation(timeline)
    critical = set(explanation.critical_path())

    def job_entry(span: JobSpan) -> dict[str, Any]:
        entry = {"name": str(span.job), **span.job._asdict(), **times(span)}
        pairing = {"partner": str(span.partner), "stall": span.stall} if span.partner else {}
        return entry | {"critical": span.job in critical} | pairing

    def rank_entry(rank: int) -> dict[str, Any]:
        curve = timeline.memory[rank]
        at_start = [sample for sample in curve if sample.time_ms < start_ms][-1:]
        inside = [sample for sample in curve if start_ms <= sample.time_ms <= end_ms]
        beside = timeline.collectives[rank] if timeline.collectives else ()
        collectives = [span._asdict() for span in filter(shown, beside)]
        return {
            "jobs": [job_entry(span) for span in filter(shown, timeline.jobs[rank])],
            "closing": [span._asdict() for span in filter(shown, timeline.closing[rank])],
            "idle": [
                {"cause": span.cause, **times(span), "job": span.job and str(span.job)}
                for span in filter(shown, explanation.idle(rank))
            ],
            "memory": [list(sample) for sample in at_start + inside],
        } | ({"collectives": collectives} if collectives else {})

    return {
        "format_version": FORMAT_VERSION,
        "measured": timeline.measured,
        "blocking_sends": timeline.blocking_sends,
        "step_ms": timeline.step_ms,
        "ranks": [rank_entry(rank) for rank in range(len(timeline.jobs))],
        "transfers": [
            {**span.message._asdict(), "source": span.source, "target": span.target, **times(span)}
            for span in filter(shown, timeline.transfers)
        ],
    }


def timeline_from_dict(document: object) -> Timeline:
    check_format_version(document, FORMAT_VERSION, "timeline")
    stored = TimelineDocument.parse(document)

    def job_span(entry: JobEntry) -> JobSpan:
        partner = Job.parse(entry.partner) if entry.partner else None
        return JobSpan(Job.parse(entry.name), entry.start_ms, entry.end_ms, partner, entry.stall)

    def transfer_span(entry: TransferEntry) -> TransferSpan:
        message = Message(entry.stage, entry.direction, entry.micro_batch)
        return TransferSpan(message, entry.source, entry.target, entry.start_ms, entry.end_ms)

    beside = [[CollectiveSpan(**dict(own)) for own in r.collectives or ()] for r in stored.ranks]
    return Timeline(
        jobs=[list(map(job_span, rank.jobs)) for rank in stored.ranks],
        transfers=list(map(transfer_span, stored.transfers)),
        closing=[[ClosingSpan(**dict(entry)) for entry in rank.closing] for rank in stored.ranks],
        memory=[[MemorySample(*sample) for sample in rank.memory] for rank in stored.ranks],
        blocking_sends=stored.blocking_sends,
        measured=stored.measured,
        collectives=beside if any(beside) else (),
    )
