"""Step times without a timeline, in one pass over the jobs. A test holds it equal to the engine."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from pipeloom.simulator.engine.step_end import time_closing
from pipeloom.simulator.plan.actions import input_of
from pipeloom.simulator.plan.deadlock import Wait, deadlock_error
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.step_end import closing_steps
from pipeloom.simulator.schedules.jobs import KINDS, Job, Kind

Arrivals = list[float | None]  # By micro-batch; None until the message has been sent.


class _Route(NamedTuple):
    """Where the jobs of one stage and kind get their input and put their output."""

    inputs: Arrivals
    job_ms: list[float]
    outputs: Arrivals | None
    transfer_ms: float
    link_free_ms: list[float] | None  # One cell, shared by all routes over a link that queues.


def score(draft: Draft) -> float:
    """Return `step_ms`, or raise `PlanError` if the jobs wait for each other."""
    steps = closing_steps(draft.setup, draft.stages)
    closing = time_closing(steps, draft.costs, finish_times(draft))
    return max(spans[-1].end_ms for spans in closing)


def finish_times(draft: Draft) -> list[float]:
    """Return when each rank is free after its last job."""
    return OnePass(draft, None).run()


def job_ends(draft: Draft) -> dict[Job, float]:
    """Return when each job ends. The keys come in an order that respects every dependency."""
    ends: dict[Job, float] = {}
    OnePass(draft, ends).run()
    return ends


def job_durations(draft: Draft) -> list[dict[Kind, list[float]]]:
    """Return the jobs' times by stage, kind and micro-batch, with a pair's shared out."""
    costs = draft.costs
    durations = [
        {kind: [job.ms] * draft.setup.micro_batches for kind, job in stage.jobs.items()}
        for stage in costs.stages
    ]
    exceptions = dict(costs.measured_ms)
    for backward, pair in draft.pairs.items():
        _, backward_end_ms, end_ms = costs.pairs[backward]
        exceptions[backward], exceptions[pair.forward] = backward_end_ms, end_ms - backward_end_ms
    for (stage, kind, micro_batch), ms in exceptions.items():
        durations[stage][kind][micro_batch] = ms
    return durations


class OnePass:
    """Takes the ranks in turn, and runs each until it needs a message that is yet to be sent."""

    def __init__(self, draft: Draft, ends: dict[Job, float] | None) -> None:
        self._draft = draft
        self._ends = ends
        self._routes = _routes(draft)
        self._finished_ms = [0.0] * len(draft.jobs)

    def run(self) -> list[float]:
        ranks = [self._run_rank(rank) for rank in range(len(self._draft.jobs))]
        before: list[Job | None] = []
        while True:
            waiting = [next(rank, None) for rank in ranks]
            if not any(waiting):
                return self._finished_ms
            if waiting == before:
                raise deadlock_error(self._waits(waiting))
            before = waiting

    def _run_rank(self, rank: int) -> Iterator[Job]:
        """Yield whichever job lacks its input, until all have run."""
        draft, routes, ends = self._draft, self._routes, self._ends
        pairs, blocking = draft.pairs, not draft.setup.p2p_overlap
        clock = 0.0
        for job in draft.jobs[rank]:
            stage, kind, micro_batch = job
            inputs, job_ms, outputs, transfer_ms, link_free_ms = routes[stage][kind]
            while (arrival := inputs[micro_batch]) is None:
                yield job
            if arrival > clock:
                clock = arrival
            if pairs and job in pairs:
                clock = yield from self._start_of_pair(job, clock)
            clock += job_ms[micro_batch]
            if ends is not None:
                ends[job] = clock
            if outputs is None:
                continue
            if link_free_ms is None:
                arrival = clock + transfer_ms
            else:
                arrival = link_free_ms[0] = max(clock, link_free_ms[0]) + transfer_ms
            outputs[micro_batch] = arrival
            if blocking:
                clock = arrival
        self._finished_ms[rank] = clock

    def _start_of_pair(self, backward: Job, ready_ms: float) -> Generator[Job, None, float]:
        """A wait part way through, for the forward's input, amounts to a later start."""
        forward = self._draft.pairs[backward].forward
        while (arrival := self._routes[forward.stage]["F"].inputs[forward.micro_batch]) is None:
            yield forward
        return max(ready_ms, arrival - self._draft.costs.pairs[backward].forward_start_ms)

    def _waits(self, waiting: list[Job | None]) -> dict[int, Wait]:
        stages = self._draft.stages
        return {
            rank: Wait(f"at {job} for {message}", stages[message.stage].rank)
            for rank, job in enumerate(waiting)
            if job and (message := input_of(job, len(stages)))
        }


def _routes(draft: Draft) -> list[dict[Kind, _Route]]:
    stages, costs = draft.stages, draft.costs
    at_hand: Arrivals = [0.0] * draft.setup.micro_batches
    unsent: Arrivals = [None] * draft.setup.micro_batches
    activations = [at_hand, *(unsent.copy() for _ in stages[1:])]
    gradients = [*(unsent.copy() for _ in stages[1:]), at_hand]
    links: dict[tuple[int, int], list[float]] = {}

    def route(stage: int, kind: Kind, job_ms: list[float]) -> _Route:
        if kind == "W":
            return _Route(at_hand, job_ms, None, 0.0, None)
        arrivals, target = (activations, stage + 1) if kind == "F" else (gradients, stage - 1)
        if not 0 <= target < len(stages):
            return _Route(arrivals[stage], job_ms, None, 0.0, None)
        ends = (stages[stage].rank, stages[target].rank)
        link = links.setdefault(ends, [0.0]) if costs.links_queue else None
        transfer_ms = costs.transfer_ms[min(stage, target)]
        return _Route(arrivals[stage], job_ms, arrivals[target], transfer_ms, link)

    return [
        {kind: route(stage, kind, durations[kind]) for kind in KINDS}
        for stage, durations in enumerate(job_durations(draft))
    ]
