"""A step's figures from the scorer's one pass, with no plan and no timeline.

The arithmetic is the engine's, and a test holds the two equal.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.engine.explain import NEGLIGIBLE_MS, Cause
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import OnePass
from pipeloom.simulator.engine.step_end import time_closing
from pipeloom.simulator.engine.timeline import ClosingSpan, JobSpan, Timeline, bubble_of
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.step_end import closing_steps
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


class _TimedPass(OnePass):
    """The scorer's pass, which also notes each rank's times and why it waited."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft, None)
        self.starts_ms: list[list[float]] = [[] for _ in draft.jobs]
        self.ends_ms: list[list[float]] = [[] for _ in draft.jobs]
        self.work_ms: list[list[float]] = [[] for _ in draft.jobs]
        self._waits_ms: list[list[tuple[Cause, float]]] = [[] for _ in draft.jobs]
        # When each stage's gradients, then its activations, go on the link.
        unsent = [0.0] * draft.setup.micro_batches
        self._departures = [(unsent.copy(), unsent.copy()) for _ in draft.stages]
        steps = closing_steps(draft.setup, draft.stages)
        self.closing: list[list[ClosingSpan]] = time_closing(steps, draft.costs, self.run())

    def idle(self, rank: int, step_ms: float) -> Iterator[tuple[Cause, float]]:
        """Yield the causes and lengths of `Explanation.idle`."""
        closing = self.closing[rank]
        free_ms = [self._finished_ms[rank], *(span.end_ms for span in closing)]
        needed_ms = [*(span.start_ms for span in closing), step_ms]
        gaps: list[tuple[Cause, float]] = [("warm_up", self.starts_ms[rank][0])]
        gaps += self._waits_ms[rank]
        gaps += (("drain", needed - free) for free, needed in zip(free_ms, needed_ms))
        return (gap for gap in gaps if gap[1] > NEGLIGIBLE_MS)

    def _run_rank(self, rank: int) -> Iterator[Job]:
        draft, routes, departures = self._draft, self._routes, self._departures
        pairs, blocking = draft.pairs, not draft.setup.p2p_overlap
        starts, ends, work = self.starts_ms[rank], self.ends_ms[rank], self.work_ms[rank]
        clock = 0.0
        for job in draft.jobs[rank]:
            stage, kind, micro_batch = job
            inputs, job_ms, outputs, transfer_ms, link_free_ms = routes[stage][kind]
            while (start := inputs[micro_batch]) is None:
                yield job
            if start <= clock:
                start = clock
            elif starts:
                self._note_wait(rank, job, clock, start)
            clock = start + job_ms[micro_batch]
            stall_ms = 0.0
            if pairs and job in pairs:
                forward = pairs[job].forward
                while (arrival := routes[forward.stage]["F"].inputs[forward.micro_batch]) is None:
                    yield forward
                needed = start + draft.costs.pairs[job].forward_start_ms
                if arrival > needed:
                    self._note_wait(rank, forward, needed, arrival)
                    stall_ms = arrival - needed
                    clock += stall_ms
            starts.append(start)
            ends.append(clock)
            work.append(clock - start - stall_ms)
            if outputs is None:
                continue
            leaves = link_free_ms[0] if link_free_ms and link_free_ms[0] > clock else clock
            departures[stage][kind == "F"][micro_batch] = leaves
            outputs[micro_batch] = arrives = leaves + transfer_ms
            if link_free_ms:
                link_free_ms[0] = arrives
            if blocking:
                self._waits_ms[rank].append(("sending", arrives - clock))
                clock = arrives
        self._finished_ms[rank] = clock

    def _note_wait(self, rank: int, job: Job, free_ms: float, arrival_ms: float) -> None:
        stage, kind, micro_batch = job
        is_forward = kind == "F"
        left_ms = self._departures[stage - 1 if is_forward else stage + 1][is_forward][micro_batch]
        if left_ms > free_ms:
            self._waits_ms[rank].append(("waiting", left_ms - free_ms))
            free_ms = left_ms
        self._waits_ms[rank].append(("transfer", arrival_ms - free_ms))
