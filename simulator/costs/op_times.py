"""An op's time: from the device's entry for its shape, its entry for any shape, or a formula."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, repeat
from typing import Literal, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.costs.op import Exchange, Op, Shape
from pipeloom.simulator.costs.ops import block_of, stage_workloads
from pipeloom.simulator.costs.topology import Group, axis_group, exchange_us
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.device import Device
from pipeloom.simulator.spec.framework import Framework
from pipeloom.simulator.spec.mesh import LAYER_GROUPS
from pipeloom.simulator.spec.models.parameters import BlockSpec
from pipeloom.simulator.spec.scenario import DType
from pipeloom.simulator.spec.setup import Setup

CostSource = Literal["shape_entry", "op_entry", "formula"]


class TimedOp(NamedTuple):
    op: Op
    us: float  # With the device to itself.
    source: CostSource


@dataclass(frozen=True)
class Hardware:
    """All that an op's time depends on, but for the op.

    It is equal for layouts that give a layer the same groups, so a search prices that layer once.
    """

    device: Device  # With the efficiencies and host costs that the framework has on it.
    framework: Framework
    dtype: DType
    layer_groups: tuple[Group, ...]
    setup: Setup = field(compare=False)

    def collectives_us(self, *collectives: Exchange) -> float:
        """Return their time one after another, each in the group of its own axes."""
        total_us = 0.0
        for one, run in groupby(collectives):  # A ring repeats one exchange for each peer.
            total_us = sum(repeat(exchange_us(self.setup, one), len([*run])), total_us)
        return total_us


def hardware_of(setup: Setup) -> Hardware:
    groups = tuple(axis_group(setup, axes) for axes in LAYER_GROUPS)
    device = _under(setup.framework, setup.device)
    return Hardware(device, setup.framework, setup.dtype, groups, setup)


@lru_cache(maxsize=16)
def _under(framework: Framework, device: Device) -> Device:
    """Scale the formulas' constants. The table's entries are measurements, and stay."""
    attention = device.attention_share(framework.attention_kernel == "portable")
    constants = {
        "matmul_efficiency": min(1.0, device.matmul_efficiency * framework.matmul_speed),
        "attention_efficiency": min(1.0, attention * framework.attention_speed),
        "memory_efficiency": min(1.0, device.memory_efficiency * framework.elementwise_speed),
        "launch_us": device.launch_us * framework.host_cost,
        "collective_launch_us": device.collective_launch_us * framework.host_cost,
    }
    return device.model_copy(update=constants)


def timed_stage_ops(setup: Setup, stage: Stage, kind: Kind) -> tuple[TimedOp, ...]:
    """Return `stage_ops` with their times."""
    hardware, hides = hardware_of(setup), setup.tp_overlap == "weight_grad"
    blocks = stage_workloads(setup, stage, kind)
    timed = (timed_block(work, hardware, spec, hides)[kind] for _, spec, work in blocks)
    return tuple(op for listed in timed for op in listed)


@lru_cache(maxsize=128)
def timed_block(
    work: Workload, hardware: Hardware, spec: BlockSpec, hides_collectives: bool
) -> Mapping[Kind, tuple[TimedOp, ...]]:
    ops = block_of(work, spec, hides_collectives).ops
    timed = {kind: tuple(time_op(op, hardware) for op in listed) for kind, listed in ops.items()}
    if work.pipelines_tp:
        timed = {kind: _pipelined(listed, work.tp, hardware) for kind, listed in timed.items()}
    forward, backward = (host_stretch(timed[kind], hardware.device) for kind in ("F", "B"))
    return {
        kind: _stretched(listed, forward if kind == "F" else backward)
        for kind, listed in timed.items()
    }


def time_op(op: Op, hardware: Hardware) -> TimedOp:
    if table := _table(hardware.device, "fp8" if op.fp8 else hardware.dtype):
        if (op.name, op.shape) in table:
            return TimedOp(op, table[op.name, op.shape], "shape_entry")
        if (op.name, None) in table:
            return TimedOp(op, table[op.name, None], "op_entry")
    return TimedOp(op, _formula_us(op, hardware), "formula")


def exposed_us(op: Op, hardware: Hardware) -> float:
    """Return the part of a compute op's time that is spent on its `inner` collectives."""
    timed = time_op(op, hardware)
    if not op.inner or timed.source != "formula":
        return 0.0
    return timed.us - _formula_us(op._replace(inner=()), hardware)


def overlapped_us(compute_us: float, collective_us: float, device: Device) -> float:
    """Return when both have ended, if they start together."""
    slowdown = device.overlap_slowdown
    return max(collective_us, compute_us + collective_us * slowdown / (1 + slowdown))


def memory_us(size_bytes: float, device: Device, what: str) -> float:
    """Return the time of `what`, which only moves bytes through the device's memory."""
    return _at_peak_bandwidth_us(size_bytes, device, what) / device.memory_efficiency


def host_us(timed: Sequence[TimedOp], device: Device) -> float:
    """Return how long the host takes to issue the ops.

    An entry in the table is a wall time that has the host's part in it already.
    """
    if any(source != "formula" for _, _, source in timed):
        return 0.0
    return sum(
        (device.collective_launch_us if op.collective else device.launch_us * op.kernels)
        + len(op.inner) * device.launch_us
        + op.host_us
        for op, _, _ in timed
    )


def host_stretch(timed: Sequence[TimedOp], device: Device) -> float:
    """Return the factor on compute ops that makes a list last until the host has issued it.

    The host runs ahead of the device, so only the totals matter.
    """
    if not (issuing_us := host_us(timed, device)):
        return 1.0
    collective_us = sum(us for op, us, _ in timed if op.collective)
    compute_us = sum(us for op, us, _ in timed if not op.collective)
    return max(1.0, (issuing_us - collective_us) / compute_us)


def _pipelined(timed: tuple[TimedOp, ...], tp: int, hardware: Hardware) -> tuple[TimedOp, ...]:
    """Leave each tensor-parallel collective the time that its own matmul does not cover.

    Both are cut into `tp` pieces. One piece of the matmul has nothing to run beside: the first
    under a gather, which feeds the next op, and the last under a sum of the previous op's result.
    """
    result = list(timed)
    for index, (op, us, _) in enumerate(timed):
        if op.collective is None or op.collective.axes != "tp":
            continue
        other = index + (1 if op.collective.kind == "all_gather" else -1)
        if 0 <= other < len(timed) and timed[other].op.outputs:
            beside_us = timed[other].us * (1 - 1 / tp)
            hidden_us = us + beside_us - overlapped_us(beside_us, us, hardware.device)
            left_us = us - hidden_us * hardware.framework.pipelined_share
            result[index] = timed[index]._replace(us=left_us)
    return tuple(result)


def _stretched(timed: tuple[TimedOp, ...], factor: float) -> tuple[TimedOp, ...]:
    if factor == 1:
        return timed
    return tuple(one if one.op.collective else one._replace(us=one.us * factor) for one in timed)


@lru_cache(maxsize=16)
def _table(device: Device, dtype: str) -> dict[tuple[str, Shape | None], float]:
    """An entry for this dtype comes before one for any."""
    return {
        (entry.op, entry.shape): entry.us
        for wanted in (None, dtype)
        for entry in device.ops
        if entry.dtype == wanted
    }


def _formula_us(op: Op, hardware: Hardware) -> float:
    device, dtype = hardware.device, hardware.dtype
    if op.collective:
        return hardware.collectives_us(op.collective)
    inner_us = hardware.collectives_us(*op.inner) if op.inner else 0.0
    if op.name.removesuffix("_grad") in ("softmax", "attention_dropout"):
        return _at_peak_bandwidth_us(op.bytes, device, op.name) / device.softmax_efficiency
    if not op.flops:
        return memory_us(op.bytes, device, op.name) + inner_us
    tflops = device.fp8_tflops if op.fp8 else device.peak_tflops(dtype)
    if tflops is None:
        raise InputError(
            f"{op.name} has no cost: {device.name} has no {dtype} matmul rate, nor an entry for "
            f"shape {list(op.shape)}. Choose another dtype, or add {dtype}_tflops or the entry to "
            "the device file.",
            "dtype",
        )
    if op.outputs:  # A small result leaves cores idle in its last wave of tiles.
        efficiency = device.matmul_efficiency / (1 + device.matmul_half_outputs / op.outputs)
    else:  # A short row of attention tiles is mostly its start, its end and the mask's diagonal.
        short = device.attention_half_keys / op.keys if op.keys else 0.0
        efficiency = device.attention_efficiency / (1 + short)
    if op.name.startswith("ring_attention"):
        efficiency *= hardware.framework.ring_speed
    if op.fp8:
        efficiency *= hardware.framework.fp8_speed
    arithmetic_us = op.flops / (tflops * 1e6 * efficiency)
    roofline_us = max(arithmetic_us, _at_peak_bandwidth_us(op.bytes, device, op.name))
    # A saved input is gathered again under the input gradient, a matmul of the same size.
    return overlapped_us(roofline_us, inner_us, device) + memory_us(op.side_bytes, device, op.name)


def _at_peak_bandwidth_us(size_bytes: float, device: Device, what: str) -> float:
    if device.memory_gb_s is None:
        raise InputError(
            f"{what} has no cost: {device.name} has neither an entry for it nor memory_gb_s. "
            "Add one of them to the device file, or start it from a preset, as in 'base: h100'.",
            "device",
        )
    return size_bytes / (device.memory_gb_s * 1e3)
