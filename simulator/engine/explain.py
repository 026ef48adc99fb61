"""Why a step took as long as it did: idle time with its causes, and the critical path."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pipeloom.simulator.engine.dependencies import count_stages, producers
from pipeloom.simulator.engine.timeline import JobSpan, Timeline, TransferSpan
from pipeloom.simulator.plan.actions import Message, input_of, output_of
from pipeloom.simulator.schedules.jobs import Job

Cause = Literal["warm_up", "waiting", "transfer", "sending", "overhead", "drain"]
CAUSES: dict[Cause, str] = {
    "warm_up": "the pipeline is filling",
    "waiting": "a neighbour has not computed the input yet",
    "transfer": "the input is on the link",
    "sending": "a blocking send holds the rank",
    "overhead": "the input was there, but the job had not started",
    "drain": "other ranks are still finishing",
}
NEGLIGIBLE_MS = 1e-9


class IdleSpan(NamedTuple):
    cause: Cause
    start_ms: float
    end_ms: float
    job: Job | None = None  # The job that was held up.


class Explanation:
    """Answers questions about one timeline, simulated or measured."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._stages = count_stages(timeline.jobs)
        self._transfers = {span.message: span for span in timeline.transfers}
        # In inference the last stage returns tokens, which feed all but the first stage's prompts.
        tokens = [span for span in timeline.transfers if span.message.target_stage == self._stages]
        fed = reversed(timeline.jobs[0])
        self._tokens = {span.job: transfer for span, transfer in zip(fed, reversed(tokens))}

    def idle(self, rank: int) -> list[IdleSpan]:
        """Return spans that fill all of a rank's time that is not busy."""
        return [span for span in self._gaps(rank) if span.end_ms - span.start_ms > NEGLIGIBLE_MS]

    def critical_path(self) -> list[Job]:
        """Return the chain of jobs, each held up by the one before, that ends last."""
        jobs = self._timeline.jobs
        made_at = producers(jobs)
        for sent in self._tokens.values():
            made_at[sent.message] = sent.source, sent.message.micro_batch
        rank = max(range(len(jobs)), key=lambda rank: jobs[rank][-1].end_ms)
        index = len(jobs[rank]) - 1
        path: dict[Job, None] = {}
        # Measured clocks can disagree enough to suggest a loop, so a job is never taken twice.
        while index >= 0 and jobs[rank][index].job not in path:
            span = jobs[rank][index]
            path[span.job] = None
            incoming = self._incoming(span.partner if span.stall and span.partner else span.job)
            free_ms = self._free_ms(jobs[rank][index - 1]) if index else -1.0
            if incoming and incoming.end_ms > free_ms + NEGLIGIBLE_MS:
                rank, index = made_at[incoming.message]
            else:
                index -= 1
        return list(path)[::-1]

    def _gaps(self, rank: int) -> Iterator[IdleSpan]:
        spans: Sequence[JobSpan] = self._timeline.jobs[rank]
        clock = spans[0].start_ms
        yield IdleSpan("warm_up", 0.0, clock, spans[0].job)
        for index, span in enumerate(spans):
            if span.start_ms > clock:
                yield from self._wait(span.job, clock, span.start_ms)
            if span.stall and span.partner:
                yield from self._wait(span.partner, *span.stall)
            clock = span.end_ms
            if self._timeline.blocking_sends:
                after = spans[index + 1 : index + 2] or self._timeline.closing[rank]
                limit_ms = after[0].start_ms if after else self._timeline.step_ms
                clock = max(clock, min(self._free_ms(span), limit_ms))
                yield IdleSpan("sending", span.end_ms, clock, span.job)
        for closing in self._timeline.closing[rank]:
            yield IdleSpan("drain", clock, closing.start_ms)
            clock = closing.end_ms
        yield IdleSpan("drain", clock, self._timeline.step_ms)

    def _wait(self, job: Job, start_ms: float, end_ms: float) -> Iterator[IdleSpan]:
        left_ms = arrived_ms = start_ms
        if incoming := self._incoming(job):
            left_ms = min(max(incoming.start_ms, start_ms), end_ms)
            arrived_ms = min(max(incoming.end_ms, left_ms), end_ms)
        yield IdleSpan("waiting", start_ms, left_ms, job)
        yield IdleSpan("transfer", left_ms, arrived_ms, job)
        yield IdleSpan("overhead", arrived_ms, end_ms, job)

    def _incoming(self, job: Job) -> TransferSpan | None:
        return self._transfer(input_of(job, self._stages)) or self._tokens.get(job)

    def _free_ms(self, span: JobSpan) -> float:
        """Return when the rank could go on after a job."""
        outgoing = self._transfer(output_of(span.job, self._stages))
        return outgoing.end_ms if outgoing and self._timeline.blocking_sends else span.end_ms

    def _transfer(self, message: Message | None) -> TransferSpan | None:
        return message and self._transfers.get(message)
