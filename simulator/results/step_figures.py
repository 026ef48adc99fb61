"""A step's figures from the scorer's one pass, with no plan and no timeline.

The arithmetic is the engine's, and a test holds the two equal.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.engine.dependencies import messages_by_stage
from pipeloom.simulator.engine.explain import NEGLIGIBLE_MS, Cause
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import OnePass
from pipeloom.simulator.engine.step_end import time_closing
from pipeloom.simulator.engine.timeline import JobSpan, Timeline, bubble_of
from pipeloom.simulator.plan.actions import Message
from pipeloom.simulator.plan.collectives import closing_steps
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.results.breakdown import sum_parts
from pipeloom.simulator.schedules.jobs import Job


class StepFigures(NamedTuple):
    """What a `Timeline` says under the same names, and its breakdown."""

    step_ms: float
    rank_span_ms: float
    bubble: float
    peak_memory_gib: tuple[float, ...]
    breakdown_ms: dict[str, float]


@gc_paused()
def step_figures(draft: Draft) -> StepFigures:
    timed = _TimedPass(draft)
    step_ms = max(spans[-1].end_ms for spans in timed.closing)
    busy_ms = [
        sum(work) + sum(span.end_ms - span.start_ms for span in closing)
        for work, closing in zip(timed.work_ms, timed.closing)
    ]
    idle = chain.from_iterable(timed.idle(rank, step_ms) for rank in range(len(draft.jobs)))
    return StepFigures(
        step_ms,
        max(ends[-1] - starts[0] for starts, ends in zip(timed.starts_ms, timed.ends_ms)),
        bubble_of(busy_ms, step_ms),
        tuple(peak_memory_gib(draft)),
        sum_parts(draft.jobs, timed.work_ms, timed.closing, idle, step_ms, draft.costs),
    )


@gc_paused()
def job_timeline(draft: Draft) -> Timeline:
    """Return when jobs and closing actions run, without transfers, stalls or memory."""
    timed = _TimedPass(draft)
    ranks = zip(draft.jobs, timed.starts_ms, timed.ends_ms)
    return Timeline([list(map(JobSpan, *rank)) for rank in ranks], [], timed.closing, [])


class _TimedPass:
    """Records each rank's times in the scorer's pass, and why it waited."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._pass = draft, OnePass(draft)
        self._messages = messages_by_stage(len(draft.stages))
        self._free_ms = [0.0] * len(draft.jobs)
        self.starts_ms: list[list[float]] = [[] for _ in draft.jobs]
        self.ends_ms: list[list[float]] = [[] for _ in draft.jobs]
        self.work_ms: list[list[float]] = [[] for _ in draft.jobs]
        self._waits_ms: list[list[tuple[Cause, float]]] = [[] for _ in draft.jobs]
        unsent = [0.0] * draft.setup.micro_batches
        self._departures_ms: dict[Message | None, list[float]] = defaultdict(unsent.copy)
        # Looked up once for each stage, since `_record` runs for every job.
        self._by_stage = [
            (stage.rank, {kind: self._departures_ms[made] for kind, (_, made) in messages.items()})
            for stage, messages in zip(draft.stages, self._messages)
        ]
        steps = closing_steps(draft.setup, draft.stages)
        self.closing = time_closing(steps, draft.costs, self._pass.run(self._record))

    def idle(self, rank: int, step_ms: float) -> Iterator[tuple[Cause, float]]:
        """Yield the causes and lengths of `Explanation.idle`."""
        closing = self.closing[rank]
        free_ms = [self._free_ms[rank], *(span.end_ms for span in closing)]
        needed_ms = [*(span.start_ms for span in closing), step_ms]
        gaps: list[tuple[Cause, float]] = [("warm_up", self.starts_ms[rank][0])]
        gaps += self._waits_ms[rank]
        gaps += (("drain", needed - free) for free, needed in zip(free_ms, needed_ms))
        return (gap for gap in gaps if gap[1] > NEGLIGIBLE_MS)

    def _record(self, job: Job, start: float, end: float, departure: float, free: float) -> None:
        stage, kind, micro_batch = job
        rank, departures = self._by_stage[stage]
        starts, free_ms, pairs = self.starts_ms[rank], self._free_ms, self._draft.pairs
        work = end - start
        if start > free_ms[rank] and starts:
            self._note_wait(rank, job, free_ms[rank], start)
        if pairs and (pair := pairs.get(job)):
            needed = start + self._draft.costs.pairs[job].forward_start_ms
            if (arrival := self._pass.arrival_ms(pair.forward) or 0.0) > needed:
                self._note_wait(rank, pair.forward, needed, arrival)
                work -= arrival - needed
        starts.append(start)
        self.ends_ms[rank].append(end)
        self.work_ms[rank].append(work)
        departures[kind][micro_batch] = departure
        free_ms[rank] = free
        if free > end:
            self._waits_ms[rank].append(("sending", free - end))

    def _note_wait(self, rank: int, job: Job, free_ms: float, arrival_ms: float) -> None:
        left_ms = self._departures_ms[self._messages[job.stage][job.kind].input][job.micro_batch]
        if left_ms > free_ms:
            self._waits_ms[rank].append(("waiting", left_ms - free_ms))
            free_ms = left_ms
        self._waits_ms[rank].append(("transfer", arrival_ms - free_ms))
