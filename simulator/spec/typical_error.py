"""How far a predicted step time or peak of memory is likely to be off."""

from pipeloom.simulator.spec.setup import Setup


def typical_error(setup: Setup) -> float:
    """Return the device's relative error for this framework and kind of model."""
    has_experts = bool(setup.model and setup.model.experts)
    by_framework = {
        entry.framework: error
        for entry in setup.device.errors
        if (error := entry.experts if has_experts else entry.dense) is not None
    }
    default = by_framework.get(None, setup.device.typical_error)
    return by_framework.get(setup.framework.name, default)


def memory_error(setup: Setup) -> float:
    """Return the relative error of a predicted peak. Sizes that were given are taken as exact."""
    return 0.0 if setup.costs else setup.device.memory_error
