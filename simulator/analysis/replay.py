"""Simulates a measured step again from its job durations and dependencies, not its timestamps."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from statistics import fmean

from pipeloom.simulator.analysis.steps import Replica, TracedStep
from pipeloom.simulator.engine.scorer import finish_times
from pipeloom.simulator.engine.timeline import ClosingSpan, JobSpan, Timeline, work_ms
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.drafts import draft_jobs
from pipeloom.simulator.results.result import simulate_draft
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario

Worker = tuple[int, int]  # Data-parallel rank, pipeline rank.
JobTime = Callable[[JobSpan], float]

# Workers whose keys are equal run an end-of-step collective together. Other work is local.
_GROUP_KEYS: dict[str, Callable[[Worker], object]] = {
    "gradients": lambda worker: worker[1],
    "parameters": lambda worker: worker[1],
    "tied_embedding": lambda worker: worker[0],
    "grad_norm": lambda worker: None,
}


class Replay:
    """`job_ms` may give other times than the measured ones, to ask what they would change."""

    def __init__(self, step: TracedStep, job_ms: JobTime = work_ms) -> None:
        self._step = step
        self._drafts = {dp: _draft(replica, job_ms) for dp, replica in step.replicas.items()}
        finished_ms = {
            (dp, rank): ms
            for dp, draft in self._drafts.items()
            for rank, ms in enumerate(finish_times(draft))
        }
        self.jobs_end_ms = max(finished_ms.values())
        self.last_replica = max(finished_ms, key=finished_ms.__getitem__)[0]
        self._closing = _replay_closing(step, finished_ms)

    @property
    def step_ms(self) -> float:
        ends = [spans[-1].end_ms for spans in self._closing.values() if spans]
        opening_ms = min(replica.opening_ms for replica in self._step.replicas.values())
        return opening_ms + max([self.jobs_end_ms, *ends])

    @property
    def mean_busy_ms(self) -> float:
        """The mean rank's work. A collective counts without the wait for its other members."""
        return fmean(
            replica.opening_ms
            + sum(map(work_ms, spans))
            + sum(span.end_ms - span.start_ms for span in self._closing[dp, rank])
            for dp, replica in self._step.replicas.items()
            for rank, spans in enumerate(replica.timeline.jobs)
        )

    def timeline(self, dp_rank: int) -> Timeline:
        simulated = simulate_draft(self._drafts[dp_rank]).timeline
        closing = [self._closing[dp_rank, rank] for rank in range(len(simulated.jobs))]
        return replace(simulated, closing=closing, memory=[[] for _ in closing])


def _draft(replica: Replica, job_ms: JobTime) -> Draft:
    timeline = replica.timeline
    jobs = tuple(map(tuple, replica.jobs))
    draft = _draft_without_costs(jobs, replica.placement, timeline.blocking_sends)
    measured_ms = {
        span.job: job_ms(span) + replica.overhead_ms.get(rank, 0.0)
        for rank, spans in enumerate(timeline.jobs)
        for span in spans
    }
    transfer_ms = tuple(
        replica.transfer_ms.get(boundary, 0.0) if before != after else 0.0
        for boundary, (before, after) in enumerate(pairwise(replica.placement))
    )
    costs = replace(draft.costs, measured_ms=measured_ms, transfer_ms=transfer_ms)
    return replace(draft, costs=costs)


@lru_cache(maxsize=4)
def _draft_without_costs(
    jobs: tuple[tuple[Job, ...], ...], placement: tuple[int, ...], blocking: bool
) -> Draft:
    scenario = Scenario(
        schedule=AUTO,  # A placeholder: the jobs are given.
        pp=len(jobs),
        virtual_stages=len(placement) // len(jobs),
        micro_batches=1 + max(job.micro_batch for job in jobs[0]),
        p2p_overlap=not blocking,
    )
    return draft_jobs(resolve(scenario), placement, jobs)


def _replay_closing(
    step: TracedStep, finished_ms: Mapping[Worker, float]
) -> dict[Worker, list[ClosingSpan]]:
    clocks = dict(finished_ms)
    spans: dict[Worker, list[ClosingSpan]] = {worker: [] for worker in clocks}
    for name, times_ms in _closing_work(step).items():
        groups: defaultdict[object, list[Worker]] = defaultdict(list)
        for worker in times_ms:
            groups[_GROUP_KEYS[name](worker) if name in _GROUP_KEYS else worker].append(worker)
        for group in groups.values():
            start_ms = max(clocks[worker] for worker in group)
            # The last to arrive waited for nobody, so the shortest time is the real work.
            end_ms = start_ms + min(times_ms[worker] for worker in group)
            for worker in group:
                clocks[worker] = end_ms
                spans[worker].append(ClosingSpan(name, start_ms, end_ms))
    return spans


def _closing_work(step: TracedStep) -> dict[str, dict[Worker, float]]:
    """Return each worker's time by the work's name, in an order that all workers' orders fit."""
    times_ms: defaultdict[str, defaultdict[Worker, float]] = defaultdict(lambda: defaultdict(float))
    order: TopologicalSorter[str] = TopologicalSorter()
    for dp, replica in step.replicas.items():
        for rank, spans in enumerate(replica.timeline.closing):
            for name, start_ms, end_ms in spans:
                times_ms[name][dp, rank] += end_ms - start_ms
                order.add(name)
            for before, after in pairwise(dict.fromkeys(span.name for span in spans)):
                order.add(after, before)
    try:
        return {name: times_ms[name] for name in order.static_order()}
    except CycleError:
        return dict(times_ms)
