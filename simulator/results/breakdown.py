"""Where the step's time went, on the mean rank."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter

from pipeloom.simulator.costs.step import JobCost, StepCosts
from pipeloom.simulator.engine.explain import CAUSES, Cause, Explanation
from pipeloom.simulator.engine.timeline import ClosingSpan, Timeline, work_ms
from pipeloom.simulator.schedules.jobs import JobLists

_NEGLIGIBLE = 1e-12
_HIDDEN_BY_PAIRS = ("tensor_parallel", "expert_parallel", "context_parallel")
_IDLE_PARTS = {cause: f"idle_{cause}" for cause in CAUSES}


def breakdown_ms(timeline: Timeline, costs: StepCosts | None = None) -> dict[str, float]:
    """Return parts that sum to `step_ms`. Those that start with `idle_` make up the bubble.

    With the costs that were simulated, recomputation and each kind of communication are told apart
    from the jobs that hold them.
    """
    jobs = [[span.job for span in spans] for spans in timeline.jobs]
    work = [map(work_ms, spans) for spans in timeline.jobs]
    explanation = Explanation(timeline)
    idle = (
        (span.cause, span.end_ms - span.start_ms)
        for rank in range(len(jobs))
        for span in explanation.idle(rank)
    )
    return sum_parts(jobs, work, timeline.closing, idle, timeline.step_ms, costs)


def job_parts(cost: JobCost) -> dict[str, float]:
    """Return the time of a job on its own that is not plain compute, by the breakdown's names."""
    return {
        "recompute": cost.recompute_ms,
        "tensor_parallel": cost.collective_ms - cost.expert_ms - cost.context_ms,
        "expert_parallel": cost.expert_ms,
        "context_parallel": cost.context_ms,
        "fsdp": cost.fsdp_ms,
    }


def parts_of_jobs(jobs: JobLists, costs: StepCosts, in_jobs_ms: float) -> dict[str, float]:
    """Split the time that all ranks spend in jobs.

    It is less than the jobs take on their own where pairs hide collectives. Each kind of collective
    is taken to be hidden by the same share.
    """
    parts = defaultdict(float, forward=0.0, backward=0.0)
    for (stage, kind), count in Counter(map(itemgetter(0, 1), chain(*jobs))).items():
        cost = costs.stages[stage].jobs[kind]
        computing_ms = cost.ms - cost.collective_ms - cost.recompute_ms - cost.fsdp_ms
        parts["forward" if kind == "F" else "backward"] += count * computing_ms
        for name, ms in job_parts(cost).items():
            parts[name] += count * ms
    if alone_ms := sum(parts[name] for name in _HIDDEN_BY_PAIRS):
        exposed = 1 - (sum(parts.values()) - in_jobs_ms) / alone_ms
        parts.update({name: parts[name] * exposed for name in _HIDDEN_BY_PAIRS})
    return parts


def sum_parts(
    jobs: JobLists,
    work: Iterable[Iterable[float]],
    closing: Iterable[Iterable[ClosingSpan]],
    idle: Iterable[tuple[Cause, float]],
    step_ms: float,
    costs: StepCosts | None,
) -> dict[str, float]:
    """Return the breakdown, given each job's time and the cause and length of each idle span."""
    forward_ms = backward_ms = 0.0
    for job, ms in zip(chain(*jobs), chain(*work)):
        if job.kind == "F":
            forward_ms += ms
        else:
            backward_ms += ms
    parts = defaultdict(float, forward=forward_ms, backward=backward_ms)
    if costs is not None and not costs.measured_ms:
        in_jobs_ms = sum(parts.values())
        parts.update(parts_of_jobs(jobs, costs, in_jobs_ms))
    for name, start_ms, end_ms in chain(*closing):
        parts[name] += end_ms - start_ms
    for cause, ms in idle:
        parts[_IDLE_PARTS[cause]] += ms
    floor_ms = _NEGLIGIBLE * sum(map(len, jobs)) * step_ms
    always = ["forward", "backward"]
    if parts["fsdp"] > floor_ms:
        # Callers read `gradients` from every plan with replicas, and search may answer with FSDP.
        parts.setdefault("gradients", 0.0)
        always.append("gradients")
    return {
        name: ms / len(jobs) for name, ms in parts.items() if abs(ms) > floor_ms or name in always
    }
