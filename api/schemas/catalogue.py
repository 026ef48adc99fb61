"""What the service says about itself and about the names that it knows."""

from typing import Literal

from pipeloom.api.schemas import Reply
from pipeloom.simulator.spec.models.model import InlineModel, Model
from pipeloom.simulator.spec.scenario import DType, Scenario


class Health(Reply):
    status: Literal["ok"]


class DevicePreset(Reply):
    memory_gib: float
    gpus_per_node: int
    inter_node_gbit_s: float
    default_dtype: DType


class MachineReply(Reply):
    """What runs can use here."""

    gpus: int
    cores: int
    memory_gib: float
    max_cpu_ranks: int


class Presets(Reply):
    models: dict[str, Model]
    devices: dict[str, DevicePreset]
    frameworks: list[str]
    schedules: list[str]
    exports: list[str]
    machine: MachineReply
    max_file_bytes: int
    """Of one upload."""


class ImportedScenario(Reply):
    scenario: Scenario
    notes: list[str]
    """On another framework's config: what was assumed, and what was left out."""


class ConvertedConfig(Reply):
    model: InlineModel
    parameters: int
