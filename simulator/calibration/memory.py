"""Fits the memory constants to measured peaks, and to which runs ran out of memory.

A run that crashed says only that it needed more than there was, and one that ran says the opposite.
Those enter by a logistic loss, which is flat where the prediction is clearly on the right side.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from pipeloom.simulator.calibration.cases import Case
from pipeloom.simulator.calibration.constants import MEMORY_CONSTANTS, Fitted, with_memory_values
from pipeloom.simulator.calibration.uncertainty import (
    Array,
    are_determined,
    linear_tails,
    repeat_weights,
)
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.spec.device import Device

_PEAK_NOISE = 0.015  # Of a measured peak.
_LIMIT_NOISE = 0.008  # Of the memory: how sharply runs begin to crash.
_CLEAR = 6  # In units of that noise. A verdict that is right by more says nothing.
_OUTLIER = 8  # Likewise. A run that no constants can explain pulls less the further off it is.
_ONE_SIDED = 0.3  # A verdict bounds the constants from one side, so it determines less of them.
_RESERVE_IN_ALLOCATOR = 0.5  # The reserve's part that shows in torch's reserved memory.
_MOST_ERROR = 0.2  # A crash with more room than this has a cause that no margin would cover.

_SPREADS, _LEAST, _MOST = np.array([constant[2:] for constant in MEMORY_CONSTANTS]).T


class MemoryFit(NamedTuple):
    device: Device
    constants: list[Fitted]
    left_out: list[Device]  # For each case, as fitted to the others.


def fit_memory(device: Device, cases: Sequence[Case], tick: Callable[[], None]) -> MemoryFit:
    """`tick` is called twice for each case."""
    start = np.array([getattr(device, constant.key) for constant in MEMORY_CONSTANTS])
    problem = _expand(device, cases, start, tick)
    values, jacobian = problem.solve()
    without: dict[int, Array] = {}
    for case in cases:
        if case.layout not in without:
            others = np.array([other.layout != case.layout for other in cases])
            without[case.layout] = replace(problem, weights=problem.weights * others).solve()[0]
        tick()
    left_out = [without[case.layout] for case in cases]
    fitted = with_memory_values(device, values.round(4).tolist())
    constants = [
        Fitted(constant.name, (constant.key,), bool(determined))
        for constant, determined in zip(MEMORY_CONSTANTS, are_determined(jacobian, _SPREADS))
    ]
    error = max(device.memory_error, _memory_error(problem, values, np.array(left_out)))
    return MemoryFit(
        fitted.model_copy(update={"memory_error": error}),
        constants,
        [with_memory_values(device, own.tolist()) for own in left_out],
    )


def measured_kind_gib(case: Case, peak_gib: float, reserve_gib: float) -> float:
    """Return the prediction of what the case measured."""
    return peak_gib + _reserve_shown(case) * reserve_gib


def _reserve_shown(case: Case) -> float:
    return _RESERVE_IN_ALLOCATOR * (case.measured.memory_kind == "reserved")


@dataclass(frozen=True)
class _Problem:
    """Sizes are shares of a run's memory. A rank's peak is linear in the constants."""

    start: Array
    peaks: Array  # [runs, ranks], at `start`.
    slopes: Array  # [runs, ranks, constants]
    reserve_factors: Array
    reserve_shown: Array
    measured: Array  # The peak, or NaN.
    crashed: Array
    weights: Array

    def peak_and_reserve(self, values: Array) -> tuple[Array, Array]:
        """`values` holds the constants of all runs, or a row for each."""
        moved = np.broadcast_to(values - self.start, (len(self.peaks), len(self.start)))
        peaks = self.peaks + np.einsum("rkc,rc->rk", self.slopes, moved)
        return peaks.max(1), self.reserve_factors * values[..., -1]

    def usage(self, values: Array) -> Array:
        """Return each run's peak over the highest that fits."""
        peak, reserve = self.peak_and_reserve(values)
        return np.asarray(peak / np.maximum(0.01, 1 - reserve))

    def peak_errors(self, values: Array) -> Array:
        peak, reserve = self.peak_and_reserve(values)
        errors = np.log(np.maximum(1e-9, peak + self.reserve_shown * reserve) / self.measured)
        return np.asarray(np.nan_to_num(errors))

    def solve(self) -> tuple[Array, Array]:
        """Return the constants, and the derivatives of the runs' residuals by them."""

        def residuals(values: Array, outlier: float) -> Array:
            peak, reserve = self.peak_and_reserve(values)
            wrong_by = np.where(self.crashed, -1, 1) * (peak + reserve - 1) / _LIMIT_NOISE
            losses = np.maximum(0, np.logaddexp(0, wrong_by) - np.logaddexp(0, -_CLEAR))
            verdicts = np.sqrt(2 * outlier * np.log1p(losses / outlier))
            peaks = linear_tails(self.peak_errors(values) / _PEAK_NOISE)
            # A heavy-tailed prior, so that clear evidence of another design prevails.
            prior = linear_tails((values - self.start) / _SPREADS)
            return np.concatenate([self.weights * verdicts, self.weights * peaks, prior])

        # Without evidence the preset stands, to the last digit.
        if np.abs(residuals(self.start, _OUTLIER)).max() < 0.2 and not self._has_peaks:
            return self.start, np.zeros((0, len(self.start)))
        bounds = np.minimum(_LEAST, self.start), np.maximum(_MOST, self.start)
        values = np.clip(self.start, bounds[0] + 0.01 * _SPREADS, bounds[1] - 0.01 * _SPREADS)
        for outlier in (10 * _OUTLIER, _OUTLIER):  # The nearly convex loss finds the basin.
            found = least_squares(
                residuals, values, bounds=bounds, x_scale=_SPREADS, args=[outlier]
            )
            values = found.x
        verdicts, peaks = np.split(found.jac[: -len(values)], 2)
        return values, np.concatenate([_ONE_SIDED * verdicts, peaks])

    @property
    def _has_peaks(self) -> bool:
        return bool((self.weights * ~np.isnan(self.measured)).any())


def _expand(
    device: Device, cases: Sequence[Case], start: Array, tick: Callable[[], None]
) -> _Problem:
    moved = [with_memory_values(device, row.tolist()) for row in start + np.diag(_SPREADS)]
    ranks = max(case.draft.setup.pp for case in cases)
    peaks, slopes = np.zeros((len(cases), ranks)), np.zeros((len(cases), ranks, len(start)))
    for row, case in enumerate(cases):
        setup = case.draft.setup
        drafts = [case.on(each) for each in (device, *moved)]
        here, *there = np.array([peak_memory_gib(draft) for draft in drafts]) / setup.memory_gib
        peaks[row, : setup.pp] = here
        slopes[row, : setup.pp] = (np.array(there) - here).T / _SPREADS
        tick()
    measured = [
        np.nan  # The peak before a crash is not the peak that the run needed.
        if case.measured.out_of_memory
        else (case.measured.measured_peak_gib or np.nan) / case.draft.setup.memory_gib
        for case in cases
    ]
    return _Problem(
        start,
        peaks,
        slopes,
        np.array([case.draft.setup.framework.reserve_factor for case in cases]),
        np.array([_reserve_shown(case) for case in cases]),
        np.array(measured),
        np.array([case.measured.out_of_memory for case in cases]),
        repeat_weights(cases),
    )


def _memory_error(problem: _Problem, values: Array, left_out: Array) -> float:
    """Return the margin with which no run, left out of the fit, is wrongly called safe."""
    crashed = problem.crashed
    needed = [
        *(1 / problem.usage(left_out)[crashed] - 1),
        *(1 / problem.usage(values)[crashed] - 1),
    ]
    needed += [*np.expm1(-problem.peak_errors(left_out))]
    errors = [error + 0.01 for error in needed if error < _MOST_ERROR]
    if (problem.usage(problem.start)[crashed] <= 1).any():
        # The preset was too hopeful, and above the fullest run that worked nothing is known.
        fullest = problem.usage(values)[~crashed].max(initial=1e-9)
        errors.append(min(_MOST_ERROR, 1 / fullest - 1))
    return float(max(errors, default=0))
