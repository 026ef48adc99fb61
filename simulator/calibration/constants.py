"""The device's constants that calibration may move, and how far each is expected to be off."""

from collections.abc import Sequence
from math import exp, inf, log
from typing import Any, NamedTuple

from pipeloom.simulator.spec.device import Device


class TimeConstant(NamedTuple):
    """Fitted as the logarithm of a factor on the time of what it prices."""

    name: str
    keys: tuple[str, ...]
    spread: float  # How far it is off, beyond what all are off together.
    is_rate: bool = True

    def changes(self, device: Device, log_factor: float) -> dict[str, Any]:
        factor = exp(-log_factor if self.is_rate else log_factor)
        if self.keys == ("ops",):
            return {"ops": tuple(op.model_copy(update={"us": op.us * factor}) for op in device.ops)}
        values = {key: getattr(device, key) for key in self.keys}
        return {key: value * factor for key, value in values.items() if value is not None}

    def least(self, device: Device) -> float:
        """Return the logarithm at which an efficiency reaches the hardware's peak."""
        shares = (getattr(device, key) for key in self.keys if key.endswith("_efficiency"))
        return max((log(share) for share in shares if share), default=-inf)


TIME_CONSTANTS = (
    TimeConstant("matmuls", ("matmul_efficiency",), 0.08),
    TimeConstant("small matmuls", ("matmul_half_outputs",), 0.4, is_rate=False),
    TimeConstant("FP8 matmuls", ("fp8_tflops",), 0.15),
    TimeConstant("flash attention", ("attention_efficiency", "portable_attention_efficiency"), 0.5),
    TimeConstant("plain attention", ("softmax_efficiency",), 0.4),
    TimeConstant("element-wise ops", ("memory_efficiency",), 0.4),
    TimeConstant("host", ("launch_us", "collective_launch_us", "job_overhead_us"), 0.4, False),
    TimeConstant("links in a node", ("intra_node_efficiency",), 0.3),
    TimeConstant("links between nodes", ("inter_node_efficiency",), 0.5),
    TimeConstant("profiled ops", ("ops",), 0.1, is_rate=False),
)


class MemoryConstant(NamedTuple):
    """Fitted as it is, since memory is linear in it."""

    name: str
    key: str
    spread: float
    least: float
    most: float


MEMORY_CONSTANTS = (
    MemoryConstant("weights and optimizer", "state_factor", 0.06, 0.25, 3),
    MemoryConstant("gradients", "gradient_factor", 0.3, 0.25, 3),
    MemoryConstant("activations", "activation_factor", 0.15, 0.25, 4),
    MemoryConstant("copies of the logits", "logit_copies", 1.5, 0, 10),
    MemoryConstant("reserve", "reserve_share", 0.04, 0.01, 0.5),
)


class Fitted(NamedTuple):
    name: str
    keys: tuple[str, ...]
    determined: bool  # Whether the runs, and not the preset, decided its value.
    at_limit: bool = False


def with_time_factors(device: Device, log_factors: Sequence[float]) -> Device:
    changes: dict[str, Any] = {}
    for constant, log_factor in zip(TIME_CONSTANTS, log_factors, strict=True):
        changes |= constant.changes(device, log_factor) if log_factor else {}
    return device.model_copy(update=changes)


def with_memory_values(device: Device, values: Sequence[float]) -> Device:
    keys = (constant.key for constant in MEMORY_CONSTANTS)
    return device.model_copy(update=dict(zip(keys, values, strict=True)))
