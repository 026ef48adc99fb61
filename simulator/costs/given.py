"""Costs that a scenario gives directly."""

from collections.abc import Sequence

from pipeloom.simulator.costs.step import JobCost, RankCost, StageCost, StepCosts
from pipeloom.simulator.scenario import GivenCosts
from pipeloom.simulator.stages import Stage

PerStage = float | tuple[float, ...]


def price_given(costs: GivenCosts, stages: Sequence[Stage], pp: int) -> StepCosts:
    def of_stage(values: PerStage, index: int) -> float:
        return values[index] if isinstance(values, tuple) else values

    priced = []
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
                    "B": JobCost(input_grad + weight_grad),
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


def with_backward_halves(costs: GivenCosts) -> GivenCosts:
    """Replace `backward_ms` with two equal halves."""
    whole = costs.backward_ms
    if whole is None:
        return costs
    half = tuple(ms / 2 for ms in whole) if isinstance(whole, tuple) else whole / 2
    halves = {"backward_ms": None, "backward_input_ms": half, "backward_weight_ms": half}
    return GivenCosts.parse(dict(costs) | halves)


def listed_stages(costs: GivenCosts | None) -> int | None:
    """Return how many stages the costs list, if any of them is a list."""
    return next((len(value) for _, value in costs or () if isinstance(value, tuple)), None)


def recut(costs: GivenCosts, old_stages: int, new_stages: int) -> GivenCosts:
    """Spread the same work over another number of stages, keeping where along the model it lies."""

    def spread(values: PerStage) -> PerStage:
        if not isinstance(values, tuple):
            return values * old_stages / new_stages
        # In units of 1 / (old × new) of the model, every stage's edges are whole numbers.
        return tuple(
            sum(
                values[old] * (min(end, (old + 1) * new_stages) - max(start, old * new_stages))
                for old in range(start // new_stages, -(-end // new_stages))
            )
            / new_stages
            for start in range(0, old_stages * new_stages, old_stages)
            for end in [start + old_stages]
        )

    per_stage = {key: value for key, value in costs if key != "p2p_ms" and value is not None}
    return costs.model_copy(update={key: spread(value) for key, value in per_stage.items()})
