"""The event simulation: one SimPy process runs each rank's program, over links that they share."""

from collections.abc import Generator
from typing import cast

from simpy import Environment, Event, Timeout

from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.engine.dependencies import messages_by_stage
from pipeloom.simulator.engine.memory import held_gib, resident_gib
from pipeloom.simulator.engine.scorer import job_durations
from pipeloom.simulator.engine.step_end import time_closing
from pipeloom.simulator.engine.timeline import JobSpan, MemorySample, Timeline, TransferSpan
from pipeloom.simulator.plan.actions import Message, Receive, Send, transfers_in
from pipeloom.simulator.plan.collectives import closing_steps
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job

Process = Generator[Event, float, float]


@gc_paused()
def run_engine(plan: Plan, draft: Draft) -> Timeline:
    """Simulate a checked plan. `draft` holds its costs."""
    engine = _Engine(draft)
    ranks = [engine.env.process(engine.run_rank(plan, rank)) for rank in range(plan.setup.pp)]
    engine.env.run()
    steps = closing_steps(plan.setup, plan.stages)
    return Timeline(
        jobs=engine.spans,
        transfers=engine.links.spans,
        closing=time_closing(steps, draft.costs, [cast(float, rank.value) for rank in ranks]),
        memory=[_memory_curve(draft, rank, spans) for rank, spans in enumerate(engine.spans)],
        blocking_sends=not plan.setup.p2p_overlap,
    )


class _Links:
    """Carries a message once both ends have posted it and its link is free.

    A transfer's end is known when it starts, so it needs no event unless a rank already waits.
    """

    def __init__(self, env: Environment, draft: Draft) -> None:
        self.spans: list[TransferSpan] = []
        self.arrivals: dict[tuple[int, str, int], float] = {}
        self._env = env
        self._costs = draft.costs
        self._first_ends: dict[Message, Send | Receive] = {}
        self._free_ms: dict[tuple[int, int], float] = {}
        self._awaited: dict[tuple[int, str, int], Event] = {}

    def post(self, transfer: Send | Receive, rank: int, now_ms: float) -> None:
        """Post one end of a transfer. The second end starts it."""
        message = transfer.message
        if self._first_ends.pop(message, None) is None:
            self._first_ends[message] = transfer
            return
        link = (rank, transfer.peer) if type(transfer) is Send else (transfer.peer, rank)
        start_ms = max(now_ms, self._free_ms.get(link, 0.0)) if self._costs.links_queue else now_ms
        end_ms = self._free_ms[link] = start_ms + self._costs.transfer_ms[message.boundary]
        self.spans.append(TransferSpan(message, link[0], link[1], start_ms, end_ms))
        self.arrivals[message] = end_ms
        if waiting := self._awaited.pop(message, None):
            waiting.succeed(end_ms)

    def departure(self, message: tuple[int, str, int]) -> Event:
        """Return an event that gives the arrival time of a message that has yet to leave."""
        if message not in self._awaited:
            self._awaited[message] = Event(self._env)
        return self._awaited[message]


class _Engine:
    def __init__(self, draft: Draft) -> None:
        self.env = Environment()
        self.links = _Links(self.env, draft)
        self.spans: list[list[JobSpan]] = [[] for _ in draft.jobs]
        self._draft = draft
        self._durations = job_durations(draft)
        self._senders = _senders(draft)

    def run_rank(self, plan: Plan, rank: int) -> Process:
        """Return when the rank is free after its last job."""
        env, links, spans, pairs = self.env, self.links, self.spans[rank], plan.pairs
        arrivals, senders, durations = links.arrivals, self._senders, self._durations
        blocking = not plan.setup.p2p_overlap
        # A blocking send holds up the next job only: the receives before it are posted at once.
        sending: list[Message] = []
        clock = 0.0
        for action in plan.programs[rank]:
            if type(action) is not Job:
                for transfer in transfers_in(action):
                    links.post(transfer, rank, clock)
                    if blocking and type(transfer) is Send:
                        sending.append(transfer.message)
                continue
            stage, kind, micro_batch = action
            if sending:
                clock = yield from self._sent(sending, clock)
            if sender := senders[stage].get(kind):
                message = (*sender, micro_batch)
                arrival = arrivals.get(message)
                if arrival is None:
                    arrival = yield links.departure(message)
                if arrival > clock:
                    clock = arrival
            if pairs and action in pairs:
                span = yield from self._pair_span(action, clock)
            else:
                span = JobSpan(action, clock, clock + durations[stage][kind][micro_batch])
            spans.append(span)
            clock = span.end_ms
            yield Timeout(env, abs(clock - env.now))  # Rounding may leave it just under 0.
        return (yield from self._sent(sending, clock))

    def _arrival(self, message: tuple[int, str, int]) -> Process:
        if message in self.links.arrivals:
            return self.links.arrivals[message]
        return (yield self.links.departure(message))

    def _sent(self, sending: list[Message], clock: float) -> Process:
        while sending:
            clock = max(clock, (yield from self._arrival(sending.pop())))
        return clock

    def _pair_span(self, backward: Job, start_ms: float) -> Generator[Event, float, JobSpan]:
        forward = self._draft.pairs[backward].forward
        cost = self._draft.costs.pairs[backward]
        needed_ms, arrival_ms = start_ms + cost.forward_start_ms, 0.0
        if sender := self._senders[forward.stage].get("F"):
            arrival_ms = yield from self._arrival((*sender, forward.micro_batch))
        stall = (needed_ms, arrival_ms) if arrival_ms > needed_ms else None
        end_ms = max(start_ms, arrival_ms - cost.forward_start_ms) + cost.backward_end_ms
        return JobSpan(backward, start_ms, end_ms, forward, stall)


def _senders(draft: Draft) -> list[dict[str, tuple[int, str]]]:
    """Return, by stage and kind, the stage on another rank that sends the input, and which way."""
    stages = draft.stages
    return [
        {
            kind: (message.stage, message.direction)
            for kind, (message, _) in messages.items()
            if message and stages[message.stage].rank != stage.rank
        }
        for stage, messages in zip(stages, messages_by_stage(len(stages)))
    ]


def _memory_curve(draft: Draft, rank: int, spans: list[JobSpan]) -> list[MemorySample]:
    level = resident_gib(draft, rank)
    curve = [MemorySample(0.0, level)]
    for span, (during, after) in zip(spans, held_gib(draft, rank)):
        if during != level:
            curve.append(MemorySample(span.start_ms, during))
        if after != during:
            curve.append(MemorySample(span.end_ms, after))
        level = after
    return curve
