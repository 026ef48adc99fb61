"""Costs that a scenario gives directly."""

from collections.abc import Sequence

from pipeloom.simulator.costs.step import JobCost, RankCost, StageCost, StepCosts
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.given_costs import PerStage
from pipeloom.simulator.spec.scenario import GivenCosts


def price_given(costs: GivenCosts, stages: Sequence[Stage], pp: int) -> StepCosts:
    def of_stage(values: PerStage, index: int) -> float:
        return values[index] if isinstance(values, tuple) else values

    priced, whole = [], costs.backward_ms
    optimizer_ms = [0.0] * pp
    for index, stage in enumerate(stages):
        forward = of_stage(costs.forward_ms, index)
        input_grad = of_stage(costs.backward_input_ms, index)
        weight_grad = of_stage(costs.backward_weight_ms, index)
        activation_gib = of_stage(costs.activation_gib, index)
        priced.append(
            StageCost(
                jobs={
                    "F": JobCost(forward),
                    "B": JobCost(
                        input_grad + weight_grad if whole is None else of_stage(whole, index)
                    ),
                    "I": JobCost(input_grad),
                    "W": JobCost(weight_grad),
                },
                activation_gib=activation_gib,
                weight_grad_gib=activation_gib,
            )
        )
        optimizer_ms[stage.rank] += of_stage(costs.optimizer_ms, index)
    return StepCosts(
        stages=tuple(priced),
        ranks=tuple(RankCost(ms, collective_ms={}, resident_gib={}) for ms in optimizer_ms),
        transfer_ms=(costs.p2p_ms,) * (len(stages) - 1),
        links_queue=False,
    )
