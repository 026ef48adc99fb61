"""What a whole training takes, given its length in tokens and the price of a GPU."""

from pipeloom.simulator.costs.throughput import tokens_per_s
from pipeloom.simulator.spec.setup import Setup

_SECONDS_PER_HOUR = 3600
_HOURS_PER_DAY = 24


def budget(setup: Setup, step_ms: float) -> dict[str, float]:
    """Return `days`, `gpu_hours` and `cost`, as far as the scenario gives what they need."""
    if setup.tokens is None:
        return {}
    hours = setup.tokens / tokens_per_s(setup, step_ms) / _SECONDS_PER_HOUR if step_ms else 0.0
    figures = {"days": hours / _HOURS_PER_DAY, "gpu_hours": hours * setup.gpus}
    if setup.gpu_hour_price is not None:
        figures["cost"] = figures["gpu_hours"] * setup.gpu_hour_price
    return figures
