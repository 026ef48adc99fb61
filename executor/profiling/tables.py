"""Turns a profile's measurements into a device: a table for its ops, and constants for the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from pipeloom.executor.profiling.context_ops import timed_with
from pipeloom.executor.profiling.measurements import Measurements
from pipeloom.simulator.costs.link_fit import link_constants, with_constants
from pipeloom.simulator.costs.op import Op
from pipeloom.simulator.costs.op_times import hardware_of, overlapped_us, time_op
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.device import Device
from pipeloom.simulator.spec.setup import Setup

_TYPICAL_ERROR = 0.1


class OpTime(NamedTuple):
    op: Op
    us: float
    preset_us: float  # What the device was taken to need before it was measured.


def op_times(setup: Setup, miniature: Plan, measured: Measurements) -> list[OpTime]:
    """Return the time of each compute op of `setup`, without the collectives inside it."""
    hardware = hardware_of(setup)
    found: list[OpTime] = []
    for index, (stage, block) in enumerate(zip(miniature.stages, _blocks(setup))):
        small = {op.name: op for op in _compute_ops(miniature.setup, stage, "FIW")}
        shared_out = _share_out(miniature, index, measured)
        ops = _compute_ops(replace(setup, recompute="none"), block, "FIW")
        in_core = [op for op in ops if (index, timed_with(op.name)) in measured.op_us]
        found += _context_op_times(setup, in_core, index, measured)
        for op in (op for op in ops if op not in in_core):
            # A miniature sends no rows, so it sorts none. A sort is a copy, as `permute` is.
            timed = small.get(op.name) or small["permute"]
            # Under sequence or expert parallelism, an op may see other tokens than the timed one.
            part = (
                op.flops / timed.flops if op.flops else op.bytes / timed.bytes if op.bytes else 1.0
            )
            preset_us = time_op(op._replace(inner=()), hardware).us
            found.append(OpTime(op, shared_out[timed.name] * part, preset_us))
    return found


def _context_op_times(
    setup: Setup, ops: list[Op], index: int, measured: Measurements
) -> Iterator[OpTime]:
    """Ops that were timed together share that time as their formulas would."""
    hardware = hardware_of(setup)
    presets = [(op, time_op(op._replace(inner=()), hardware).us) for op in ops]
    for op, preset_us in presets:
        key = timed_with(op.name)
        together_us = sum(us for other, us in presets if timed_with(other.name) == key)
        yield OpTime(op, measured.op_us[index, key] * preset_us / together_us, preset_us)


def measured_device(setup: Setup, times: list[OpTime], measured: Measurements, name: str) -> Device:
    """`setup.device` supplies what was not measured."""
    constants = {
        "optimizer_ns_per_parameter": measured.optimizer_ns_per_parameter,
        "job_overhead_us": measured.job_overhead_us,
        "typical_error": _TYPICAL_ERROR,
        **_formula_constants(setup, times),
        **(link_constants(measured.links) if measured.links else {}),
    }
    device = with_constants(setup.device, constants).model_copy(update={"name": name, "errors": ()})
    hardware = hardware_of(replace(setup, device=device))
    samples_us = defaultdict(list)  # Layers of different specs may share an op and its shape.
    for op, us, _ in times:
        inner_us = hardware.collectives_us(*op.inner)
        whole_us = overlapped_us(us, inner_us, device) if op.flops else us + inner_us
        samples_us[op.name, op.shape].append(whole_us)
    entries = [
        {"op": op_name, "shape": shape, "dtype": setup.dtype, "us": round(fmean(samples), 2)}
        for (op_name, shape), samples in samples_us.items()
    ]
    return Device.parse(dict(device) | {"ops": entries})


def _blocks(setup: Setup) -> list[Stage]:
    """Return the block that each of the miniature's stages stands for, as a stage of its own."""
    specs = workload_of(setup).model.layer_specs
    firsts = (specs.order.index(index) for index in range(len(specs.distinct)))
    layers = (Stage(0, range(first, first + 1), False, False) for first in firsts)
    return [Stage(0, range(0), True, False), *layers, Stage(0, range(0), False, True)]


def _compute_ops(setup: Setup, stage: Stage, kinds: Iterable[Any]) -> list[Op]:
    """Return the ops of one of the stage's blocks."""
    block = stage._replace(layers=stage.layers[:1])
    return [op for kind in kinds for op in stage_ops(setup, block, kind) if not op.collective]


def _share_out(miniature: Plan, index: int, measured: Measurements) -> dict[str, float]:
    """Scale the ops of a block so that they add up to its jobs, which ran undisturbed."""
    stage = miniature.stages[index]
    blocks = len(stage.layers) or 1
    kinds: tuple[Kind, ...] = ("F", "I", "W")
    names = {kind: [op.name for op in _compute_ops(miniature.setup, stage, kind)] for kind in kinds}
    total_us = {kind: measured.job_us[index, kind] / blocks for kind in kinds}
    # One table prices both B and I + W, so it takes their mean.
    halves_us = total_us["I"] + total_us["W"]
    backward_us = (halves_us + measured.job_us[index, "B"] / blocks) / 2
    total_us["I"] *= backward_us / halves_us if names["I"] else 0.0
    total_us["W"] = backward_us - total_us["I"]
    return {
        name: total_us[kind] * measured.op_us[index, name] / alone_us
        for kind in kinds
        for alone_us in [sum(measured.op_us[index, name] for name in names[kind])]
        for name in names[kind]
    }


def _formula_constants(setup: Setup, times: list[OpTime]) -> dict[str, float]:
    """Scale the formulas to the measured ops, for the shapes that have no entry."""

    def speedup(belongs: Callable[[Op], object]) -> float:
        chosen = [each for each in times if belongs(each.op)]
        return (
            sum(each.preset_us for each in chosen) / sum(each.us for each in chosen)
            if chosen
            else 1.0
        )

    device = setup.device
    matmul = device.matmul_efficiency * speedup(lambda op: op.outputs)
    attention = device.attention_share(setup.framework.attention_kernel == "portable")
    attention *= speedup(lambda op: op.flops and not op.outputs)
    memory = device.memory_efficiency * speedup(lambda op: not op.flops)
    # An efficiency above 1 means that the peak itself is higher than the preset has it.
    peak, bandwidth = max(1.0, matmul, attention), max(1.0, memory)
    return {
        f"{setup.dtype}_tflops": peak * (device.peak_tflops(setup.dtype) or 0.0),
        "matmul_efficiency": matmul / peak,
        "attention_efficiency": attention / peak,
        "portable_attention_efficiency": attention / peak,
        "memory_gb_s": bandwidth * (device.memory_gb_s or 0.0),
        "memory_efficiency": memory / bandwidth,
    }
