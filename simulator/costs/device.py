"""A device's constants and cost table."""

from collections.abc import Mapping
from typing import Any

from pipeloom.simulator.files.schema import Count, PositiveAmount, Schema
from pipeloom.simulator.scenario import DType


class Device(Schema):
    name: str
    memory_gib: PositiveAmount = 80
    gpus_per_node: Count = 8
    inter_node_gbit_s: PositiveAmount = 400
    default_dtype: DType = "bf16"


def load_device(source: str | Mapping[str, Any]) -> Device:
    """Return a preset, a device file's device, or one given by a device file's content."""
    if isinstance(source, str):
        return Device(name=source, default_dtype="fp32" if source == "cpu" else "bf16")
    return Device.parse(source, "device")


def device_to_dict(device: Device) -> dict[str, Any]:
    """Return a self-contained device file's content."""
    return device.model_dump(mode="json")
