"""A device is a data file: a few constants for the formulas, and a table of op costs."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.schema import (
    AS_NUMBER,
    AS_WORD,
    Amount,
    Count,
    LongTuple,
    PositiveAmount,
    Schema,
)
from pipeloom.simulator.spec.op_names import OP_NAMES
from pipeloom.simulator.spec.preset_files import PresetFiles
from pipeloom.simulator.spec.scenario import DType

FORMAT_VERSION = 1

_HARDWARE = ("v100", "a100-40gb", "a100-80gb", "h100", "h200", "b200", "cpu")
_PRESETS = (*_HARDWARE, "paddle-gpt3")  # The last is a table for one model and layout.

Efficiency = Annotated[float, Field(ge=1e-6, le=1), AS_NUMBER]
MemoryFactor = Annotated[float, Field(ge=0.1, le=10), AS_NUMBER]
Share = Annotated[float, Field(ge=0, lt=1), AS_NUMBER]


class OpEntry(Schema):
    """An op's time. Without `shape` or `dtype`, it holds for all of them."""

    op: Annotated[str, AS_WORD]
    us: Amount
    shape: LongTuple[Count] | None = None
    dtype: Annotated[Literal[DType, "fp8"], AS_WORD] | None = None

    @field_validator("op")
    @classmethod
    def _check_name(cls, op: str) -> str:
        if op not in OP_NAMES:
            raise InputError(f"unknown op '{op[:80]}'. {suggest(op, OP_NAMES)}")
        return op


class ErrorEntry(Schema):
    """The typical error for each kind of model. Without `framework`, it holds for all others."""

    framework: Annotated[str, Field(max_length=200)] | None = None
    dense: Share | None = None
    experts: Share | None = None


class Device(Schema):
    """One GPU and its links. The defaults are round figures for a recent GPU under Megatron."""

    name: Annotated[str, Field(max_length=200)] = "custom"
    memory_gib: PositiveAmount
    reserve_share: Share = 0.06
    """The part of the memory that `fits` leaves to the runtime and to fragmentation."""
    gpus_per_node: Count = 8
    default_dtype: Annotated[DType, AS_WORD] = "bf16"

    bf16_tflops: PositiveAmount | None = None
    fp16_tflops: PositiveAmount | None = None
    fp8_tflops: PositiveAmount | None = None
    fp32_tflops: PositiveAmount | None = None
    memory_gb_s: PositiveAmount | None = None
    intra_node_gb_s: PositiveAmount
    """Per GPU, each way."""
    inter_node_gbit_s: PositiveAmount
    """Per GPU, each way."""

    matmul_efficiency: Efficiency = 0.7
    """The share of the peak that a very large matmul sustains."""
    matmul_half_outputs: Amount = 2e6
    """A matmul with this many results reaches half of that efficiency."""
    attention_efficiency: Efficiency = 0.5
    """The share of the peak that flash attention sustains."""
    portable_attention_efficiency: Efficiency | None = None
    """Likewise for a kernel that uses nothing newer than an A100 has. Default: the same."""
    attention_half_keys: Amount = 0
    """Flash attention in which a query meets this many keys reaches half of that efficiency."""
    memory_efficiency: Efficiency = 0.8
    """The share of the memory's rate that element-wise ops sustain."""
    softmax_efficiency: Efficiency = 0.5
    """Likewise for plain attention's softmax and dropout, which do more per byte."""
    launch_us: Amount = 60
    """The host's time to issue a compute op. It shows only where the device would be faster."""
    collective_launch_us: Amount = 400
    """Likewise for a collective, which waits for the slowest peer's host."""
    job_overhead_us: Amount = 600
    """Added to every F, B and I: taking a message in, and the runtime's own work."""
    intra_node_efficiency: Efficiency = 0.9
    intra_node_latency_us: Amount = 30
    inter_node_efficiency: Efficiency = 0.85
    inter_node_latency_us: Amount = 30
    overlap_slowdown: Amount = 0.15
    """Compute takes 1 + this times as long while a collective runs beside it."""

    state_factor: MemoryFactor = 1.0
    """Times the memory of weights and optimizer state. `calibrate` sets this and the next three."""
    gradient_factor: MemoryFactor = 1.0
    """Times the memory of gradients: 0.5 where the software keeps them in 16 bits."""
    activation_factor: MemoryFactor = 1.0
    """Times the memory that a forward saves for its backward."""
    logit_copies: Annotated[float, Field(ge=0, le=100), AS_NUMBER] = 0.0
    """Further fp32 copies of the logits that the loss holds."""

    optimizer_ns_per_parameter: Amount | None = None
    """Clipping and Adam, as measured. Without it, they are priced by their memory traffic."""
    typical_error: Share = 0.1
    """The relative error to expect of a step time. Closer results are ties."""
    errors: LongTuple[ErrorEntry] = ()
    """Where an entry applies, it replaces `typical_error`."""
    memory_error: Share = 0.05
    """The relative error to expect of a peak of memory. A plan with less to spare is `tight`.

    The default is the mean error against published peaks, rounded up: see benchmarks/accuracy.py.
    """
    ops: LongTuple[OpEntry] = ()

    @model_validator(mode="after")
    def _check_entries(self) -> Self:
        counts = Counter((entry.op, entry.shape, entry.dtype) for entry in self.ops)
        for (op, _, _), count in counts.items():
            if count > 1:
                raise InputError(f"ops: {op} is given twice for one shape and dtype. Keep one.")
        for framework, count in Counter(entry.framework for entry in self.errors).items():
            if count > 1:
                raise InputError(f"errors: {framework or 'the default'} is given twice. Keep one.")
        return self

    def attention_share(self, portable: bool) -> float:
        """Return the share of the peak that a portable or a tuned attention kernel sustains."""
        return (portable and self.portable_attention_efficiency) or self.attention_efficiency

    def peak_tflops(self, dtype: DType) -> float | None:
        return {"bf16": self.bf16_tflops, "fp16": self.fp16_tflops, "fp32": self.fp32_tflops}[dtype]


def device_names() -> list[str]:
    """Return the presets that describe hardware."""
    return list(_HARDWARE)


def _on_base(base: Device, keys: dict[str, Any]) -> Device:
    """The file's constants replace the preset's, and its op entries join the preset's table."""
    errors = () if "typical_error" in keys else base.errors  # The file's own value holds for all.
    device = Device.parse(dict(base) | {"ops": (), "errors": errors} | keys)
    entries = {(entry.op, entry.shape, entry.dtype): entry for entry in (*base.ops, *device.ops)}
    return device.model_copy(update={"ops": tuple(entries.values())})


_FILES = PresetFiles("device", Device, _PRESETS, "h100", FORMAT_VERSION, _on_base)
load_device = _FILES.load
device_to_dict = _FILES.to_dict
is_device_preset = _FILES.is_preset
