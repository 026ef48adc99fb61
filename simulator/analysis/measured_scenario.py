"""The scenario that has a measured step's shape, schedule and costs."""

from collections.abc import Mapping

from pipeloom.simulator.analysis.steps import Replica
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.spec.scenario import Scenario

COST_KEYS: dict[Kind, str] = {
    "F": "forward_ms",
    "B": "backward_ms",
    "I": "backward_input_ms",
    "W": "backward_weight_ms",
}
JobTimes = Mapping[tuple[int, Kind], float]  # By stage and kind.


def measured_scenario(
    replica: Replica, dp: int, job_ms: JobTimes, p2p_ms: float, after_jobs_ms: float
) -> Scenario:
    pp, stages = len(replica.timeline.jobs), len(replica.placement)
    shape = Shape(pp, stages // pp, 1 + max(job.micro_batch for job in replica.jobs[0]))
    costs = _stage_costs(replica, job_ms) | {
        "p2p_ms": p2p_ms,
        "optimizer_ms": after_jobs_ms / shape.virtual_stages,
    }
    return Scenario(
        **shape._asdict(),
        dp=dp,
        schedule=_closest_schedule(replica, shape),
        p2p_overlap=not replica.timeline.blocking_sends,
        costs={key: _rounded(value) for key, value in costs.items()},
    )


def _stage_costs(replica: Replica, job_ms: JobTimes) -> dict[str, float | list[float]]:
    """Where a stage never split its backward, the halves are taken as equal."""
    forward, input_grad, weight_grad = [], [], []
    for stage, rank in enumerate(replica.placement):
        overhead_ms = replica.overhead_ms.get(rank, 0.0)
        half_ms = job_ms.get((stage, "B"), 0.0) / 2
        forward.append(job_ms[stage, "F"] + overhead_ms)
        input_grad.append(job_ms.get((stage, "I"), half_ms) + overhead_ms)
        weight_grad.append(job_ms.get((stage, "W"), half_ms))
    return {COST_KEYS["F"]: forward, COST_KEYS["I"]: input_grad, COST_KEYS["W"]: weight_grad}


def _rounded(ms: float | list[float]) -> float | list[float]:
    return [round(each, 4) for each in ms] if isinstance(ms, list) else round(ms, 4)


def _closest_schedule(replica: Replica, shape: Shape) -> str:
    """Return the named schedule that agrees with the most of the measured order."""
    measured = replica.jobs
    agreement = {
        name: sum(
            job == other
            for own, others in zip(measured, schedule.jobs(shape))
            for job, other in zip(own, others)
        )
        for name, schedule in SCHEDULES.items()
        if shape.virtual_stages in schedule.virtual_stages
        and schedule.placement(shape) == replica.placement
    }
    # 1F1B is what most frameworks run, so it wins where the orders are the same.
    return max(agreement, key=lambda name: (agreement[name], name == "1F1B"), default=AUTO)
