"""One step as a picture: a row per rank, the critical path, and memory beneath."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import inf
from typing import NamedTuple, TypeVar

from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.engine.explain import Explanation, IdleSpan
from pipeloom.simulator.engine.timeline import (
    OPTIMIZER,
    ClosingSpan,
    JobSpan,
    Timeline,
    TransferSpan,
)
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.web.figures.lanes import Bar, Lane, lanes_chart, merged
from pipeloom.web.figures.memory import MEMORY_PX, add_memory
from pipeloom.web.figures.style import STYLES, Json, colour

MAX_JOBS_DRAWN = 25_000  # Above this, narrow bars are merged until the user zooms in.

_JOB_STYLES = {"F": "forward", "B": "backward", "I": "input_grad", "W": "weight_grad"}
_BARS_PER_MERGED_RUN = 6  # About: three kinds of job, two causes of idling, and transfers.
_MAX_CRITICAL_CORNERS = 4_000
_MAX_RANK_TICKS = 64

_make_bar = partial(tuple.__new__, Bar)  # In half the time of `Bar`, from all of its fields.
_Span = TypeVar("_Span", JobSpan, TransferSpan, ClosingSpan, IdleSpan)


class Window(NamedTuple):
    start_ms: float = 0.0
    end_ms: float = inf

    def touching(self, spans: Iterable[_Span]) -> list[_Span]:
        start_ms, end_ms = self
        return [span for span in spans if span.end_ms >= start_ms and span.start_ms <= end_ms]


WHOLE_STEP = Window()


class _Row(NamedTuple):
    """The heights within one rank's row."""

    compute_px: int
    sends_px: int
    gap_px: int

    @classmethod
    def for_ranks(cls, ranks: int) -> "_Row":
        if ranks <= 8:
            return cls(17 if ranks <= 4 else 14, 3, 3)
        return cls(11, 2, 2) if ranks <= _MAX_RANK_TICKS else cls(3, 1, 1)

    def top_px(self, rank: int) -> int:
        return 2 + rank * sum(self)  # The critical path needs room above the first row too.


@gc_paused()
def timeline_chart(
    timeline: Timeline,
    window: Window = WHOLE_STEP,
    capacity_gib: float | None = None,
    max_jobs: int = MAX_JOBS_DRAWN,
    generating: int | None = None,
) -> Json:
    """Draw what touches `window`. `detailed` says whether each job there has its own bar.

    In inference, `generating` is the number of micro-batches, whose passes are numbered on and on.
    """
    ranks = range(len(timeline.jobs))
    row = _Row.for_ranks(len(ranks))
    window = Window(min(window.start_ms, timeline.step_ms), min(window.end_ms, timeline.step_ms))
    explanation = Explanation(timeline)
    jobs = [window.touching(spans) for spans in timeline.jobs]
    detailed = sum(map(len, jobs)) <= max_jobs
    runs_per_lane = max(1, max_jobs // (_BARS_PER_MERGED_RUN * len(ranks)))
    narrowest_ms = 0.0 if detailed else (window.end_ms - window.start_ms) / runs_per_lane

    def lane(name: str, top_px: float, height_px: float, bars: list[Bar]) -> Lane:
        bars.sort()
        if generating:
            bars = [_as_generated(bar, generating) for bar in bars]
        return Lane(name, top_px, height_px, bars if detailed else [*merged(bars, narrowest_ms)])

    sends: list[list[Bar]] = [[] for _ in ranks]
    for transfer in window.touching(timeline.transfers):
        sends[transfer.source].append(_transfer_bar(transfer))
    lanes = []
    for rank in ranks:
        closing = window.touching(timeline.closing[rank])
        bars = [
            *_job_bars(jobs[rank], {span.job.stage for span in timeline.jobs[rank]}),
            *(_closing_bar(span) for span in closing if span.end_ms > span.start_ms),
            *map(_idle_bar, window.touching(explanation.idle(rank))),
        ]
        top_px = row.top_px(rank)
        lanes.append(lane(f"rank {rank}", top_px, row.compute_px, bars))
        lanes.append(lane(f"rank {rank}", top_px + row.compute_px + 1, row.sends_px, sends[rank]))

    has_memory = any(timeline.peak_memory_gib)
    named = ranks[:: 1 if len(ranks) <= _MAX_RANK_TICKS else 8]
    ticks = {row.top_px(rank) + row.compute_px / 2: f"rank {rank}" for rank in named}
    chart = lanes_chart(lanes, row.top_px(len(ranks)) + MEMORY_PX * has_memory, ticks)
    chart["figure"]["data"].append(_critical_trace(jobs, set(explanation.critical_path()), row))
    if has_memory:
        chart["memory"] = add_memory(
            chart["figure"], timeline.memory, *window, narrowest_ms, capacity_gib
        )
    return chart | {"extent_ms": timeline.step_ms, "window": window, "detailed": detailed}


def _job_bars(spans: Sequence[JobSpan], stages: set[int]) -> Iterator[Bar]:
    pale = set(sorted(stages)[1::2])
    for job, start_ms, end_ms, partner, stall in spans:
        stage, kind, micro_batch = job
        style, label = _JOB_STYLES[kind], str(micro_batch)
        detail = f"{stage}{kind}{label}: stage {stage}, micro-batch {label}"
        followed: tuple[int, ...] = (micro_batch,)
        if partner:
            style, detail = "pair", f"{detail}, with most of {partner}"
            followed += (partner.micro_batch,)
        rest = style, label, detail, followed, stage in pale
        if stall:
            yield _make_bar((start_ms, stall[0], *rest))
        yield _make_bar((stall[1] if stall else start_ms, end_ms, *rest))


def _as_generated(bar: Bar, count: int) -> Bar:
    if not bar.micro_batches:
        return bar._replace(detail="")
    token, micro_batch = divmod(bar.micro_batches[0], count)
    detail = f"Micro-batch {micro_batch}, " + (f"new token {token + 1}" if token else "its prompts")
    label = bar.label and str(micro_batch)
    return bar._replace(
        label=label, detail=detail, micro_batches=(micro_batch,), pale=token % 2 > 0
    )


def _closing_bar(span: ClosingSpan) -> Bar:
    words = span.name.replace("_", " ")
    if span.name == OPTIMIZER:
        return Bar(span.start_ms, span.end_ms, "optimizer", words)
    return Bar(span.start_ms, span.end_ms, "communication", words, f"Collective for the {words}")


def _idle_bar(span: IdleSpan) -> Bar:
    style = f"idle_{span.cause}"
    held_up = f"Holds up {span.job}" if span.job and span.cause != "sending" else ""
    return Bar(span.start_ms, span.end_ms, style, STYLES[style].name.lower(), held_up)


def _transfer_bar(span: TransferSpan) -> Bar:
    detail = f"Sends {span.message} to rank {span.target}"
    return Bar(span.start_ms, span.end_ms, "communication", "", detail, (span.message.micro_batch,))


def _critical_trace(jobs: Sequence[Sequence[JobSpan]], critical: set[Job], row: _Row) -> Json:
    """Return a line along the top edge of the critical jobs, which leaves their labels clear."""
    path = sorted(
        (span.start_ms, span.end_ms, row.top_px(rank) - 0.75)
        for rank, spans in enumerate(jobs)
        for span in spans
        if span.job in critical
    )
    x: list[float] = []
    y: list[float] = []
    for start_ms, end_ms, level_px in path:
        if y and y[-1] == level_px:
            x[-1] = end_ms
        else:
            x += start_ms, end_ms
            y += level_px, level_px
    if len(x) > _MAX_CRITICAL_CORNERS:  # It would be unreadable until the user zooms in.
        x, y = [], []
    line = {"color": colour("critical"), "width": 1.5}
    return {"name": "critical", "mode": "lines", "x": x, "y": y, "line": line, "hoverinfo": "skip"}
