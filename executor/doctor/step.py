"""Compares a measured training step with its prediction from a quick profile."""

from dataclasses import replace
from statistics import median

from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.doctor.cluster import Cluster
from pipeloom.executor.doctor.plans import describe, step_scenario, trainer_of
from pipeloom.executor.doctor.report import Check, failed, not_judged, passed
from pipeloom.executor.profiling.measurements import QUICK_S, measure
from pipeloom.executor.profiling.miniature import miniature_of
from pipeloom.executor.profiling.tables import measured_device, op_times
from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.planner import make_plan
from pipeloom.simulator.results.result import simulate

# Far above a quick profile's own error, so that only a fault of the machine reaches it.
_MOST_FACTOR_ON_GPUS, _MOST_FACTOR_ON_CPUS = 1.5, 2.0
_WARM_UP_STEPS = 2
_TIMED_STEPS = 5
_TRIES = 2


def check_step(cluster: Cluster) -> Check:
    preset = cluster.ranks[0].preset
    contention = _contention(cluster)
    plan = make_plan(step_scenario(len(cluster.ranks), preset, cluster.on_gpus, bool(contention)))
    most = _MOST_FACTOR_ON_GPUS if cluster.on_gpus else _MOST_FACTOR_ON_CPUS
    for _ in range(_TRIES):
        predicted_ms, measured_ms = _predicted_ms(cluster, plan), _measured_ms(cluster, plan)
        is_near = 1 / most <= measured_ms / predicted_ms <= most
        contention = contention or _contention(cluster)
        if is_near or contention or cluster.has_spent(1.0):
            break
    detail = (
        f"{describe(plan)}: measured {duration(measured_ms)}; predicted {duration(predicted_ms)} "
        f"from a quick profile ({predicted_ms / measured_ms - 1:+.0%}), and "
        f"{duration(simulate(plan).timeline.step_ms)} from the {preset} preset."
    )
    if is_near:
        return passed("step", detail)
    if contention:
        return not_judged("step", f"{detail} Times vary here, since {contention}.")
    return failed(
        "step",
        detail,
        "Look for a throttled device or another job. `pipeloom run --out DIR` and then "
        "`pipeloom analyze DIR` show which rank or link loses the time.",
    )


def _contention(cluster: Cluster) -> str | None:
    return "ranks share a GPU" if cluster.shares_gpus else cluster.lacks_cores(threads=1)


def _predicted_ms(cluster: Cluster, plan: Plan) -> float:
    setup, miniature = plan.setup, miniature_of(plan.setup, len(cluster.ranks))
    measured = measure(cluster.world, setup, miniature, QUICK_S)
    device = measured_device(setup, op_times(setup, miniature, measured), measured, "profiled")
    priced = replace(plan, setup=replace(setup, device=device, device_name=None), bound=None)
    return gather_objects(simulate(priced).timeline.step_ms)[0]


def _measured_ms(cluster: Cluster, plan: Plan) -> float:
    trainer, times_ms = trainer_of(cluster.world, plan), []
    for step in range(1, _WARM_UP_STEPS + _TIMED_STEPS + 1):
        cluster.world.begin_phase(f"training step {step}")
        trainer.step(step)
        if step > _WARM_UP_STEPS:
            times_ms.append(trainer.pipeline.timeline().step_ms)
            if cluster.has_spent(1.0):
                break
    return max(gather_objects(median(times_ms)))
