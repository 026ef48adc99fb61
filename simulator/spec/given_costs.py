"""Completes the costs that a scenario gives directly, and spreads them over other stages."""

from pipeloom.simulator.spec.scenario import GivenCosts

PerStage = float | tuple[float, ...]


def with_backward_halves(costs: GivenCosts) -> GivenCosts:
    """Replace `backward_ms` with two equal halves, unless it has its halves beside it."""
    whole = costs.backward_ms
    if whole is None or "backward_input_ms" in costs.model_fields_set:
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
