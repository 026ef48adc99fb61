"""Puts the runs on one device, and prices each of them again under other constants."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.calibration.runs import MeasuredRun, Measurement
from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.overlap.pairs import with_priced_pairs
from pipeloom.simulator.planning.planner import draft_of, make_draft
from pipeloom.simulator.spec.device import Device
from pipeloom.simulator.spec.framework import Framework
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.setup import DEVICE_KEYS, Setup


class Case(NamedTuple):
    name: str
    draft: Draft  # Its jobs, split and cuts are what ran, so they stay while constants move.
    measured: Measurement
    layout: int  # Repeats of one scenario share it, and are left out together.

    def on(self, device: Device) -> Draft:
        draft = self.draft
        setup = replace(draft.setup, device=device)
        priced = replace(draft, setup=setup, costs=price(setup, draft.stages))
        return with_priced_pairs(priced, draft.pairs)


def make_cases(
    runs: Sequence[MeasuredRun],
    device: Device | None,
    framework: Framework | None,
    notes: list[str],
) -> tuple[Device, list[Case]]:
    """Return the device to start from, and the runs on it. Given ones replace the runs' own."""
    setups = [_setup(run, device, framework) for run in runs]
    device = _with_stated_cluster(device or _shared_device(runs, setups, notes), setups)
    cases: list[Case] = []
    layouts: dict[Setup, int] = {}
    for run, own in zip(runs, setups):
        setup = replace(own, device=device, device_name=None)
        with input_errors(run.name):
            stored = run.source if isinstance(run.source, Plan) else None
            draft = draft_of(replace(stored, setup=setup)) if stored else make_draft(setup)
        cases.append(Case(run.name, draft, run.measured, layouts.setdefault(setup, len(layouts))))
    return device, cases


def _setup(run: MeasuredRun, device: Device | None, framework: Framework | None) -> Setup:
    with input_errors(run.name):
        if isinstance(run.source, Plan):
            setup = run.source.setup
            setup = replace(setup, framework=framework or setup.framework)
            if device:
                setup = replace(setup, **{key: getattr(device, key) for key in DEVICE_KEYS})
        else:
            setup = resolve(run.source, device=device, framework=framework)
        if setup.costs is not None:
            raise InputError("a run needs a model, and no costs, to calibrate a device.", "model")
    return setup


def _shared_device(
    runs: Sequence[MeasuredRun], setups: Sequence[Setup], notes: list[str]
) -> Device:
    first = setups[0].device
    for run, setup in zip(runs, setups):
        if _peak_rates(setup.device) != _peak_rates(first):
            raise InputError(
                f"{runs[0].name} ran on {first.name}, but {run.name} on {setup.device.name}. "
                "Calibrate each device with its own runs, or name the one they ran on with "
                "--device.",
                "device",
            )
    if all(setup.device == first for setup in setups):
        return first
    notes.append(
        f"The runs have different device files. The fit starts from that of {runs[0].name}"
        + (", without its profiled ops." if first.ops else ".")
    )
    return first.model_copy(update={"ops": ()})


def _peak_rates(device: Device) -> tuple[float | None, ...]:
    return device.bf16_tflops, device.fp16_tflops, device.memory_gb_s


def _with_stated_cluster(device: Device, setups: Sequence[Setup]) -> Device:
    """A node size, memory or network rate on which all runs agree describes the cluster."""
    stated: dict[str, Any] = {}
    for key in DEVICE_KEYS:
        if len(values := {getattr(setup, key) for setup in setups}) == 1:
            stated[key] = values.pop()
    return device.model_copy(update=stated)
