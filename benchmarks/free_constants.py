"""The presets' constants that fit.py may move, each with a reasoned start and physical bounds.

The others keep the values in their files, since the runs cannot tell them apart.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

from pipeloom.simulator.spec.device import load_device
from pipeloom.simulator.spec.framework import load_framework
from pipeloom.simulator.spec.setup import Setup

A100, H100, B200 = CHIPS = "a100-80gb", "h100", "b200"


def chip_of(setup: Setup) -> str | None:
    """Return the preset that a device takes its constants from, as `h200` does from `h100`."""
    rate = setup.device.bf16_tflops
    return next((chip for chip in CHIPS if load_device(chip).bf16_tflops == rate), None)


class Free(NamedTuple):
    presets: tuple[str, ...]  # Devices, or frameworks, that share the value.
    key: str
    start: float
    lowest: float
    highest: float
    spread: float  # The factor by which the start may well be off.

    @property
    def home(self) -> Literal["device", "framework"]:
        return "device" if self.presets[0] in CHIPS else "framework"

    def preset_value(self) -> float:
        load = load_device if self.home == "device" else load_framework
        return float(getattr(load(self.presets[0]), self.key))

    def touches(self, setup: Setup) -> bool:
        return (chip_of(setup) if self.home == "device" else setup.framework.name) in self.presets

    def applied(self, setup: Setup, value: float) -> Setup:
        if not self.touches(setup):
            return setup
        changed = getattr(setup, self.home).model_copy(update={self.key: value})
        return replace(setup, **{self.home: changed})


MEGATRON, NEMO, TITAN, FOUNDRY = "megatron", "nemo", "torchtitan", "foundry"

FREE = (
    Free((A100,), "matmul_efficiency", 0.8, 0.3, 0.87, 1.1),  # The best seen: 271 of 312 TFLOP/s.
    Free((A100,), "matmul_half_outputs", 1.8e6, 1e5, 1e7, 2),  # Half a wave of 128 × 256 tiles.
    Free((A100,), "softmax_efficiency", 0.5, 0.2, 0.9, 1.5),
    Free((A100,), "intra_node_efficiency", 0.85, 0.3, 0.9, 1.15),
    Free(CHIPS, "intra_node_latency_us", 20, 2, 100, 2),
    Free(CHIPS, "collective_launch_us", 400, 20, 2000, 2),
    Free(CHIPS, "job_overhead_us", 500, 10, 5000, 2),
    Free((H100,), "matmul_efficiency", 0.68, 0.5, 0.8, 1.1),  # Its power limit lowers its clock.
    Free((H100,), "matmul_half_outputs", 2.1e6, 2e5, 1e7, 1.6),
    Free((H100,), "attention_efficiency", 0.58, 0.3, 0.7, 1.15),
    Free((H100,), "portable_attention_efficiency", 0.35, 0.25, 0.4, 1.1),
    Free((H100,), "memory_efficiency", 0.7, 0.4, 0.9, 1.25),
    Free((H100,), "intra_node_efficiency", 0.82, 0.6, 0.9, 1.1),
    Free((B200,), "attention_efficiency", 0.4, 0.3, 0.6, 1.2),
    Free((B200,), "memory_efficiency", 0.35, 0.2, 0.9, 1.4),
    Free((H100, B200), "attention_half_keys", 300, 50, 1500, 1.6),
    Free((NEMO,), "matmul_speed", 1.03, 0.9, 1.2, 1.05),
    Free((NEMO,), "elementwise_speed", 1.1, 0.8, 1.25, 1.12),
    Free((NEMO,), "expert_host_us", 5000, 2000, 1e4, 1.5),
    Free((MEGATRON,), "expert_host_us", 5000, 2000, 1e4, 1.5),
    Free((MEGATRON, NEMO), "fp8_speed", 0.9, 0.6, 1, 1.1),
    Free((MEGATRON, NEMO), "pipelined_share", 0.85, 0.3, 1, 1.2),
    Free((MEGATRON, NEMO), "all_to_all_speed", 0.65, 0.4, 0.95, 1.3),
    Free((TITAN,), "matmul_speed", 0.9, 0.6, 1.1, 1.15),
    Free((TITAN,), "attention_speed", 0.9, 0.5, 1.1, 1.15),
    Free((TITAN,), "elementwise_speed", 1, 0.6, 1.25, 1.2),
    Free((TITAN,), "fp8_speed", 0.9, 0.6, 1, 1.1),
    Free((TITAN,), "fp8_cast_bytes", 6, 3, 10, 1.4),
    Free((TITAN,), "ring_speed", 0.8, 0.4, 1, 1.25),
    Free((TITAN,), "pipelined_share", 0.6, 0.2, 1, 1.4),
    Free((FOUNDRY,), "matmul_speed", 1, 0.7, 1.1, 1.08),
    Free((FOUNDRY,), "attention_speed", 0.6, 0.3, 1, 1.4),
    Free((FOUNDRY,), "elementwise_speed", 0.8, 0.3, 1.2, 1.4),
)
