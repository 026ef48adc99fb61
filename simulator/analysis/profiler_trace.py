"""torch.profiler traces: one file per rank, each on its own clock."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import inf
from typing import NamedTuple

from pipeloom.simulator.analysis.events import HOW_TO_RECORD, Trace
from pipeloom.simulator.analysis.labels import RankTrace, fewest_stages
from pipeloom.simulator.analysis.layout import missing_rank_notes, peers_per_stage, unnamed_stages
from pipeloom.simulator.analysis.steps import (
    JobSpans,
    Replica,
    TracedStep,
    moved,
    observed_delays,
    partial_step_notes,
    placement_of,
    traced_timeline,
)
from pipeloom.simulator.base.errors import InputError, PlanError
from pipeloom.simulator.engine.dependencies import cross_rank_dependencies
from pipeloom.simulator.engine.timeline import ClosingSpan, JobSpan, work_ms
from pipeloom.simulator.schedules.jobs import Job


class _RankStep(NamedTuple):
    jobs: list[JobSpan]
    closing: list[ClosingSpan]

    def shifted(self, ms: float) -> "_RankStep":
        return _RankStep(
            [moved(span, ms) for span in self.jobs],
            [ClosingSpan(name, start + ms, end + ms) for name, start, end in self.closing],
        )


def read_profiler_traces(
    traces: Sequence[Trace], pp: int | None, tp: int | None
) -> tuple[list[TracedStep], list[str]]:
    """Return the whole steps, and notes. Replicas are paired in the order of their ranks."""
    ranks = [trace.rank for trace in traces if trace.rank is not None]
    if len(set(ranks)) < len(ranks):
        raise InputError(f"two traces are of the same rank, among {sorted(ranks)}. Keep one each.")
    traces = sorted(traces, key=lambda trace: trace.rank or 0)
    named_tp = peers_per_stage(traces[0])
    if tp and named_tp and tp != named_tp:
        raise InputError(f"tp is {tp}, but the traces' process groups give {named_tp}.", "tp")
    peers = _by_pipeline_rank(traces, pp, tp or named_tp or 1)
    notes = missing_rank_notes(traces, len(peers))
    if len(set(map(len, peers))) > 1:
        raise InputError("some stages have more traces than others. Give one file for every rank.")
    pipelines = [_pipeline_steps(pipeline) for pipeline in zip(*peers)]
    found, needed = len(pipelines[0][0].placement), max(map(fewest_stages, traces))
    if found < needed:
        raise InputError(
            f"the traces hold {found} of {needed} stages. Give one file for every rank."
        )
    steps = [
        TracedStep(max(replica.timeline.step_ms for replica in step), dict(enumerate(step)))
        for step in zip(*pipelines)
    ]
    notes += partial_step_notes(max(len(own) for files in peers for own in files) - len(steps))
    if len(pipelines) > 1 and not (tp or named_tp):
        notes.append(
            f"The {len(pipelines)} traces of each stage are read as replicas. If some are "
            "tensor-parallel peers, give --tp."
        )
    return steps, notes


def _by_pipeline_rank(
    traces: Sequence[Trace], pp: int | None, tp: int
) -> list[list[list[_RankStep]]]:
    """Return the steps of each pipeline rank's replicas."""
    labelled = list(map(RankTrace, traces))
    for trace, rank_trace in zip(traces, labelled):
        if not rank_trace.has_labels:
            raise InputError(f"{trace.source}: the trace has no job labels. {HOW_TO_RECORD}")
    stages = [0] * len(traces)
    if not all(rank_trace.names_stages for rank_trace in labelled):
        stages = unnamed_stages(traces, [each.forward_messages() for each in labelled], pp)
    found: defaultdict[int, dict[int, list[list[_RankStep]]]] = defaultdict(dict)
    for position, (trace, rank_trace, stage) in enumerate(zip(traces, labelled, stages)):
        steps = _rank_steps(rank_trace, stage)
        first_stage = min(span.job.stage for step in steps for span in step.jobs)
        rank = position if trace.rank is None else trace.rank
        found[first_stage].setdefault(rank // tp, []).append(steps)
    if len({key for replicas in found.values() for key in replicas}) < sum(
        map(len, found.values())
    ):
        raise InputError(f"tp is {tp}, but that many consecutive ranks run other stages.", "tp")
    # Tensor-parallel peers run a job in lockstep, so the one that works longest represents them.
    return [
        [max(peers, key=_work_ms) for peers in replicas.values()]
        for _, replicas in sorted(found.items())
    ]


def _work_ms(steps: list[_RankStep]) -> float:
    return sum(work_ms(span) for step in steps for span in step.jobs)


def _rank_steps(rank_trace: RankTrace, own_stage: int) -> list[_RankStep]:
    """Cut a rank's jobs into steps, where a job comes round again."""
    steps: list[dict[Job, JobSpan]] = [{}]
    for span in rank_trace.jobs(own_stage):
        if span.job in steps[-1]:
            steps.append({})
        steps[-1][span.job] = span
    listed = [list(step.values()) for step in steps]
    updates = rank_trace.optimizer_steps()
    return [
        _RankStep(jobs, [span for span in updates if jobs[-1].start_ms < span.start_ms < next_ms])
        for jobs, next_ms in zip(listed, [*(jobs[0].start_ms for jobs in listed[1:]), inf])
    ]


def _pipeline_steps(ranks: Sequence[list[_RankStep]]) -> list[Replica]:
    steps, problem = [], None
    for step in zip(*ranks):
        try:
            placement = placement_of([rank.jobs for rank in step])
        except PlanError as error:
            problem = error
        else:
            steps.append(step)
    if not steps:
        raise InputError(f"the traces hold no whole step: {problem} Give one file for every rank.")
    offsets = _clock_offsets([[rank.jobs for rank in step] for step in steps])
    steps = [tuple(rank.shifted(ms) for rank, ms in zip(step, offsets)) for step in steps]
    transfer_ms, overhead_ms = observed_delays([[rank.jobs for rank in step] for step in steps])
    timelines = (
        traced_timeline([rank.jobs for rank in step], [rank.closing for rank in step], transfer_ms)
        for step in steps
    )
    return [Replica(timeline, placement, transfer_ms, overhead_ms) for timeline in timelines]


def _clock_offsets(steps: Sequence[JobSpans]) -> list[float]:
    """Align neighbours so that their quickest message takes as long one way as the other."""
    quickest: defaultdict[tuple[int, int], float] = defaultdict(lambda: inf)
    for jobs in steps:
        for _, source, target, maker, user in cross_rank_dependencies(jobs):
            quickest[source, target] = min(quickest[source, target], user.start_ms - maker.end_ms)
    offsets = {0: 0.0}
    for before, after in pairwise(placement_of(steps[0])):
        if after not in offsets:
            skew_ms = (quickest[before, after] - quickest[after, before]) / 2
            offsets[after] = offsets[before] - skew_ms
    return [offsets[rank] for rank in sorted(offsets)]
