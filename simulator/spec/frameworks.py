"""The earlier name of `framework_limits`."""

from pipeloom.simulator.spec.framework_limits import (
    FRAMEWORKS,
    MEGATRON,
    MEGATRON_ROPE_SCALING,
    PADDLE,
    TORCH,
    find_framework,
)
from pipeloom.simulator.spec.framework_limits import Limits as Framework

__all__ = [
    "FRAMEWORKS",
    "MEGATRON",
    "MEGATRON_ROPE_SCALING",
    "PADDLE",
    "TORCH",
    "Framework",
    "find_framework",
]
