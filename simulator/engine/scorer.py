"""Step times without a timeline, in one pass over the jobs. A test holds it equal to the engine."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from pipeloom.simulator.engine.dependencies import messages_by_stage
from pipeloom.simulator.engine.step_end import time_closing
from pipeloom.simulator.plan.actions import Message, input_of
from pipeloom.simulator.plan.collectives import closing_steps
from pipeloom.simulator.plan.deadlock import Wait, deadlock_error
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.schedules.jobs import Job, Kind

Arrivals = list[float | None]  # By micro-batch; None until the message has been sent.
# Takes a job, its start and end, when its output goes on the link, and when its rank is free again.
Recorder = Callable[[Job, float, float, float, float], None]

# Where the jobs of one stage and kind get their input, their times, where they put their output,
# its transfer's time, and when the link is free: one cell, shared by all routes over a link that
# queues. A named tuple would be slower to unpack.
_Route = tuple[Arrivals, list[float], Arrivals | None, float, list[float] | None]


def score(draft: Draft) -> float:
    """Return `step_ms`, or raise `PlanError` if the jobs wait for each other."""
    steps = closing_steps(draft.setup, draft.stages)
    closing = time_closing(steps, draft.costs, finish_times(draft))
    return max(spans[-1].end_ms for spans in closing)


def finish_times(draft: Draft) -> list[float]:
    """Return when each rank is free after its last job."""
    return OnePass(draft).run()


def job_ends(draft: Draft) -> dict[Job, float]:
    """Return when each job ends. The keys come in an order that respects every dependency."""
    ends: dict[Job, float] = {}

    def record(job: Job, _start: float, end_ms: float, _departure: float, _free: float) -> None:
        ends[job] = end_ms

    OnePass(draft).run(record)
    return ends


def job_durations(draft: Draft) -> list[dict[Kind, list[float]]]:
    """Return the jobs' times by stage, kind and micro-batch, with a pair's shared out."""
    costs = draft.costs
    durations = [
        {kind: [job.ms] * draft.setup.micro_batches for kind, job in stage.jobs.items()}
        for stage in costs.stages
    ]
    for (stage, kind, micro_batch), ms in costs.measured_ms.items():
        durations[stage][kind][micro_batch] = ms
    for backward, pair in draft.pairs.items():
        cost, forward = costs.pairs[backward], pair.forward
        durations[backward[0]][backward[1]][backward[2]] = ms = cost.backward_end_ms
        durations[forward[0]][forward[1]][forward[2]] = cost.end_ms - ms
    return durations


class OnePass:
    """Takes the ranks in turn, and runs each until it needs a message that is yet to be sent."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._routes = _routes(draft)
        self._finished_ms = [0.0] * len(draft.jobs)

    def run(self, record: Recorder | None = None) -> list[float]:
        """Return when each rank is free after its last job."""
        for waiting in self.deadlocks(record):
            raise deadlock_error(self._waits(waiting))
        return self._finished_ms

    def deadlocks(self, record: Recorder | None = None) -> Iterator[list[Job | None]]:
        """Run the jobs. Whenever no rank can go on, yield the job whose input each one lacks.

        The caller may then delete a pair from the draft, and its backward runs without waiting.
        """
        ranks = [self._run_rank(rank, record) for rank in range(len(self._draft.jobs))]
        before: list[Job | None] = []
        while any(waiting := [next(rank, None) for rank in ranks]):
            if waiting == before:
                yield waiting
                waiting = []
            before = waiting

    def arrival_ms(self, job: Job) -> float | None:
        """Return when a job's input arrives, or None if that is yet to be sent."""
        return self._routes[job.stage][job.kind][0][job.micro_batch]

    def _run_rank(self, rank: int, record: Recorder | None) -> Iterator[Job]:
        """Yield whichever job lacks its input, until all have run."""
        draft, routes = self._draft, self._routes
        pairs, blocking = draft.pairs, not draft.setup.p2p_overlap
        clock = 0.0
        for job in draft.jobs[rank]:
            stage, kind, micro_batch = job
            inputs, job_ms, outputs, transfer_ms, link_free_ms = routes[stage][kind]
            while (start := inputs[micro_batch]) is None:
                yield job
            if start > clock:
                clock = start
            else:
                start = clock
            while pairs and (pair := pairs.get(job)):
                paired_stage, _, paired_micro_batch = forward = pair.forward
                if (arrival := routes[paired_stage]["F"][0][paired_micro_batch]) is not None:
                    # A wait part way through, for the forward's input, amounts to a later start.
                    if arrival > clock:
                        clock = max(clock, arrival - draft.costs.pairs[job].forward_start_ms)
                    break
                yield forward
            clock = end = departure = clock + job_ms[micro_batch]
            if outputs is not None:
                if link_free_ms is None:
                    arrival = end + transfer_ms
                else:
                    if link_free_ms[0] > end:
                        departure = link_free_ms[0]
                    arrival = link_free_ms[0] = departure + transfer_ms
                outputs[micro_batch] = arrival
                if blocking:
                    clock = arrival
            if record is not None:
                record(job, start, end, departure, clock)
        self._finished_ms[rank] = clock

    def _waits(self, waiting: list[Job | None]) -> dict[int, Wait]:
        stages = self._draft.stages
        return {
            rank: Wait(f"at {job} for {message}", stages[message.stage].rank)
            for rank, job in enumerate(waiting)
            if job and (message := input_of(job, len(stages)))
        }


def _routes(draft: Draft) -> list[dict[Kind, _Route]]:
    stages, costs = draft.stages, draft.costs
    unsent: Arrivals = [None] * draft.setup.micro_batches
    arrivals: dict[Message | None, Arrivals] = defaultdict(unsent.copy)
    arrivals[None] = [0.0] * draft.setup.micro_batches
    links: dict[tuple[int, int], list[float]] = {}

    def route(needed: Message | None, made: Message | None, job_ms: list[float]) -> _Route:
        if made is None:
            return arrivals[needed], job_ms, None, 0.0, None
        ends = (stages[made.stage].rank, stages[made.target_stage].rank)
        link = links.setdefault(ends, [0.0]) if costs.links_queue else None
        transfer_ms = costs.transfer_ms[made.boundary]
        return arrivals[needed], job_ms, arrivals[made], transfer_ms, link

    return [
        {kind: route(needed, made, durations[kind]) for kind, (needed, made) in messages.items()}
        for messages, durations in zip(messages_by_stage(len(stages)), job_durations(draft))
    ]
