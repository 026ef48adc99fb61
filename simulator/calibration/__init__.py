"""Learns a cluster and its software from measured runs, as a device file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from os import PathLike
from typing import Any

from pipeloom.simulator.calibration.cases import Case, make_cases
from pipeloom.simulator.calibration.constants import MEMORY_CONSTANTS, TIME_CONSTANTS, Fitted
from pipeloom.simulator.calibration.memory import fit_memory, measured_kind_gib
from pipeloom.simulator.calibration.report import Calibration, Prediction, RunReport
from pipeloom.simulator.calibration.runs import MeasuredRun, Source, read_runs
from pipeloom.simulator.calibration.step_times import ROUNDS, TimeFit, fit_step_times
from pipeloom.simulator.costs.fit import fit_of
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.spec.device import Device, ErrorEntry, load_device
from pipeloom.simulator.spec.framework import load_framework
from pipeloom.simulator.spec.typical_error import typical_error

__all__ = ["Calibration", "calibrate"]

_LABEL = "(calibrated)"
_PRIOR_RUNS = 2  # The earlier error to expect counts as this many runs.


def calibrate(
    runs: Iterable[Source] | Source,
    *,
    device: str | Mapping[str, Any] | None = None,
    framework: str | Mapping[str, Any] | None = None,
    progress: Callable[[float], None] | None = None,
) -> Calibration:
    """Fit a device to runs: paths of run folders, Megatron logs or JSON Lines, or such lines.

    `device` and `framework` replace the runs' own. `progress` takes the share that is done.
    """
    notes: list[str] = []
    found = read_runs([runs] if isinstance(runs, str | PathLike | Mapping) else runs, notes)
    return fit_runs(found, notes, device, framework, progress)


def fit_runs(
    found: Sequence[MeasuredRun],
    notes: list[str],
    device: str | Mapping[str, Any] | None,
    framework: str | Mapping[str, Any] | None,
    progress: Callable[[float], None] | None = None,
) -> Calibration:
    start, cases = make_cases(
        found,
        None if device is None else load_device(device),
        None if framework is None else load_framework(framework),
        notes,
    )
    timed = [case for case in cases if case.measured.measured_step_ms]
    ticks, total = count(1), (ROUNDS + 1) * len(timed) + 2 * len(cases)

    def tick() -> None:
        if progress:
            progress(next(ticks) / total)

    memory = fit_memory(start, cases, tick)
    unfitted = [Fitted(constant.name, constant.keys, False) for constant in TIME_CONSTANTS]

    def report(times: TimeFit) -> Calibration:
        left_out_ms = dict(zip(map(id, timed), times.left_out_ms))
        keys = (*(constant.key for constant in MEMORY_CONSTANTS), "memory_error")
        fitted = _rounded(start, dict(times.device) | {k: getattr(memory.device, k) for k in keys})
        rows = []
        for case, without in zip(cases, memory.left_out):
            after = _predict(case, fitted)
            left_out = _predict(case, without.model_copy(update={keys[-1]: fitted.memory_error}))
            left_out = left_out._replace(step_ms=left_out_ms.get(id(case), after.step_ms))
            rows.append(RunReport(case.name, case.measured, _predict(case, start), after, left_out))
        constants = [each for each in times.constants if getattr(start, each.keys[0])]
        return Calibration(
            start, fitted, tuple(rows), (*constants, *memory.constants), tuple(notes)
        )

    times = fit_step_times(start, timed, tick) if timed else TimeFit(start, unfitted, [])
    calibration = report(times)
    worst = max(calibration.error_after or 0, calibration.error_left_out or 0)
    if worst > (calibration.error_before or 0) + 1e-9:
        notes.append(
            f"A fit would predict runs left out of it no better than {start.name} does, so the "
            "time constants stay as they are."
        )
        calibration = report(times._replace(device=start, left_out_ms=[]))
    return replace(calibration, fitted=_described(calibration, timed))


def _predict(case: Case, device: Device) -> Prediction:
    draft = case.on(device)
    peak_gib = max(peak_memory_gib(draft))
    return Prediction(
        score(draft),
        measured_kind_gib(case, peak_gib, draft.costs.reserve_gib),
        fit_of(draft.setup, peak_gib),
    )


def _rounded(start: Device, values: Mapping[str, Any]) -> Device:
    """Keep four digits of each constant that has moved."""
    moved = {
        key: float(f"{value:.4g}")
        for key, value in values.items()
        if isinstance(value, float) and value != getattr(start, key)
    }
    return Device.parse(dict(values) | moved)


def _described(calibration: Calibration, timed: Sequence[Case]) -> Device:
    """Name the device, and state the error to expect for the kinds of run that it has seen."""
    device, left_out = calibration.fitted, calibration.error_left_out
    name = f"{device.name.partition(' (')[0][:180]} {_LABEL}"
    if left_out is None:
        return device.model_copy(update={"name": name})
    layouts = len({case.layout for case in timed})
    errors: dict[str, dict[str, float]] = {}
    for setup in (case.draft.setup for case in timed):
        error = (layouts * left_out + _PRIOR_RUNS * typical_error(setup)) / (layouts + _PRIOR_RUNS)
        kind = "experts" if setup.model and setup.model.experts else "dense"
        errors.setdefault(setup.framework.name, {})[kind] = round(min(0.5, max(0.01, error)), 3)
    # The other frameworks' errors were measured with the constants as they were.
    entries = [ErrorEntry(framework=framework, **own) for framework, own in errors.items()]
    entries += [entry for entry in device.errors if entry.framework is None]
    return device.model_copy(update={"name": name, "errors": tuple(entries)})
