"""Compares small plans' gradients with those of one process, as `run --verify` does."""

from pipeloom.executor.doctor.cluster import Cluster
from pipeloom.executor.doctor.plans import describe, trainer_of
from pipeloom.executor.doctor.report import Check, failed, passed
from pipeloom.simulator.planning.planner import make_plan
from pipeloom.simulator.spec.scenario import Scenario


def check_gradients(cluster: Cluster, name: str, scenario: Scenario) -> Check:
    plan = make_plan(scenario)
    verification = trainer_of(cluster.world, plan).verify()
    detail = (
        f"{describe(plan)}: off one process's by {verification.max_grad_error:.2g} of the largest "
        f"gradient, where {verification.tolerance:g} is allowed."
    )
    if verification.passed:
        return passed(name, detail)
    return failed(
        name,
        f"{detail} The worst is {verification.parameter}.",
        "Do not train in this layout here. Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE and "
        "NVIDIA_TF32_OVERRIDE, then run the doctor on each node alone. If one node fails, have its "
        "hardware checked; if all do, report a bug with this output.",
    )
