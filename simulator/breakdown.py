"""Where the step's time went, on the mean rank."""

from collections import Counter, defaultdict

from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.explain import Explanation
from pipeloom.simulator.timeline import Timeline, work_ms

_NEGLIGIBLE = 1e-12


def breakdown_ms(timeline: Timeline, costs: StepCosts | None = None) -> dict[str, float]:
    """Return parts that sum to `step_ms`. Those that start with `idle_` make up the bubble.

    With the costs that were simulated, recomputation and tensor-parallel collectives are told apart
    from the jobs that hold them.
    """
    parts: defaultdict[str, float] = defaultdict(float, forward=0.0, backward=0.0)
    spans = [span for listed in timeline.jobs for span in listed]
    for span in spans:
        parts["forward" if span.job.kind == "F" else "backward"] += work_ms(span)
    if costs is not None and not costs.measured_ms:
        in_jobs_ms = sum(parts.values())
        parts.update(forward=0.0, backward=0.0)
        for (stage, kind), count in Counter(span.job[:2] for span in spans).items():
            cost = costs.stages[stage].jobs[kind]
            computing_ms = cost.ms - cost.collective_ms - cost.recompute_ms
            parts["forward" if kind == "F" else "backward"] += count * computing_ms
            parts["recompute"] += count * cost.recompute_ms
        parts["tensor_parallel"] = in_jobs_ms - sum(parts.values())
    for listed in timeline.closing:
        for name, start_ms, end_ms in listed:
            parts[name] += end_ms - start_ms
    explanation = Explanation(timeline)
    for rank in range(len(timeline.jobs)):
        for cause, start_ms, end_ms, _ in explanation.idle(rank):
            parts[f"idle_{cause}"] += end_ms - start_ms
    floor_ms = _NEGLIGIBLE * len(spans) * timeline.step_ms
    return {
        name: ms / len(timeline.jobs)
        for name, ms in parts.items()
        if abs(ms) > floor_ms or name in ("forward", "backward")
    }
