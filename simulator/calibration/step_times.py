"""Fits the time constants to measured step times.

Near a set of constants, a step is a sum of parts, each proportional to one constant's factor. That
form is solved under a Gaussian prior around the preset, and the parts are then measured again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import softmax

from pipeloom.simulator.calibration.cases import Case
from pipeloom.simulator.calibration.constants import TIME_CONSTANTS, Fitted, with_time_factors
from pipeloom.simulator.calibration.uncertainty import (
    Array,
    are_determined,
    linear_tails,
    repeat_weights,
)
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.spec.device import Device

ROUNDS = 4
_STEP = 0.1  # Of a logarithm, for a derivative.
_SETTLED = 0.15  # The parts need no new measurement after a smaller move.
_LEAST_SHARE = 1e-3  # A constant that prices less of every step stays as it is.
_SLOWEST = 7.0  # The logarithm of the largest factor.
# Three scales that the runs decide, each value with its log odds beforehand: how far all constants
# are off together, a factor on each one's own spread, and how far runs scatter around any fit.
_COMMON = {0.005: 0.0, 0.03: 0.0, 0.1: 0.0, 0.3: -1.0, 1.0: -2.5}
_OWN = {0.05: 0.0, 0.25: 0.0, 0.5: 0.0, 1.0: 0.0, 2.0: -2.0, 4.0: -6.0}
_NOISE = {0.01: -5.0, 0.02: -2.0, 0.04: 0.0, 0.07: 0.0, 0.12: -1.5, 0.25: -3.0}
_SCALES = np.array([*product(_COMMON, _OWN, _NOISE)])
_LOG_ODDS = np.array([*product(_COMMON.values(), _OWN.values(), _NOISE.values())]).sum(1)
_SPREADS = np.array([constant.spread for constant in TIME_CONSTANTS])
_OUTLIER = 3.0  # In units of the noise. A run that is further off counts for less.


class TimeFit(NamedTuple):
    device: Device
    constants: list[Fitted]
    left_out_ms: list[float]  # Each case's prediction from the others.


def fit_step_times(device: Device, cases: Sequence[Case], tick: Callable[[], None]) -> TimeFit:
    """`tick` is called once for each case and round, and once more for each case."""
    logs = np.zeros(len(TIME_CONSTANTS))
    for _ in range(ROUNDS):
        problem = _expand(device, cases, logs, tick)
        logs, jacobian = problem.solve()
        if np.abs(logs - problem.at).max() < _SETTLED:
            break
    left_out_ms = []
    without: dict[int, Array] = {}
    for case in cases:
        if case.layout not in without:
            others = np.array([other.layout != case.layout for other in cases])
            without[case.layout] = problem.of(others).solve()[0]
        left_out_ms.append(score(case.on(with_time_factors(device, without[case.layout].tolist()))))
        tick()
    used = problem.used
    determined = np.zeros(len(logs), bool)
    determined[used] = are_determined(jacobian, _SPREADS[used])
    constants = [
        Fitted(constant.name, constant.keys, bool(known), bool(moves and value < least + 1e-3))
        for constant, known, moves, value, least in zip(
            TIME_CONSTANTS, determined, used, logs, problem.least
        )
    ]
    if len(without) > 2:  # Averaging the fits holds back what only one odd run asks for.
        mean = np.mean([*without.values()], axis=0)
        logs = np.clip(mean, np.minimum(logs, 0), np.maximum(logs, 0))
    return TimeFit(with_time_factors(device, logs.tolist()), constants, left_out_ms)


@dataclass(frozen=True)
class _Problem:
    at: Array  # The constants at which the rest was measured.
    least: Array
    errors: Array  # The logarithm of predicted over measured, for each run.
    shares: Array  # [runs, constants]: the part of the step that each constant prices.
    weights: Array

    def of(self, runs: Array) -> "_Problem":
        kept = {key: getattr(self, key)[runs] for key in ("errors", "shares", "weights")}
        return replace(self, **kept)

    @property
    def used(self) -> Array:
        return np.asarray(self.shares.max(0, initial=0) > _LEAST_SHARE)

    def solve(self) -> tuple[Array, Array]:
        """Return the constants, and the derivatives of the runs' residuals by the used ones."""
        used, logs = self.used, np.zeros(len(self.at))
        if not used.any():
            return logs, np.zeros((0, 0))
        at, shares = self.at[used], self.shares[:, used]
        shares = shares / np.maximum(1, shares.sum(1, keepdims=True))
        rest = np.maximum(0, 1 - shares.sum(1))
        prior, noise = _prior_and_noise(
            self.errors - shares @ at, shares, _SPREADS[used], self.weights
        )
        whitening = np.linalg.inv(np.linalg.cholesky(prior))

        def residuals(trial: Array, soften: Callable[[Array], Array]) -> Array:
            errors = (self.errors + np.log(rest + shares @ np.exp(trial - at))) / noise
            return np.concatenate([self.weights * soften(errors), whitening @ trial])

        least = np.maximum(self.least[used], -_SLOWEST)
        found = np.clip(at, least + 1e-6, _SLOWEST - 1e-6)
        for soften in (linear_tails, _student_t):  # The convex loss finds the basin.
            found = least_squares(residuals, found, bounds=(least, _SLOWEST), args=[soften]).x
        logs[used] = found
        return logs, self.weights[:, None] * shares / max(noise, 0.02)


def _student_t(errors: Array) -> Array:
    """Under this loss, a run that is far off, such as one timed in seconds, hardly pulls."""
    return np.asarray(np.sign(errors) * _OUTLIER * np.sqrt(np.log1p((errors / _OUTLIER) ** 2)))


def _prior_and_noise(
    errors: Array, shares: Array, spreads: Array, weights: Array
) -> tuple[Array, float]:
    """Average the scales, each by how likely it makes the preset's errors (empirical Bayes).

    Runs that scatter around the preset thus leave it alone, and runs that agree can move it far.
    """

    def covariance(common: Array, own: Array) -> Array:
        diagonal = np.multiply.outer(own**2, np.diag(spreads**2))
        return np.asarray(diagonal + np.multiply.outer(common**2, np.ones(diagonal.shape[-2:])))

    centre = np.median(errors)
    reach = _OUTLIER * max(0.04, 1.5 * float(np.median(np.abs(errors - centre))))
    errors = weights * np.clip(errors, centre - reach, centre + reach)
    shares = weights[:, None] * shares
    common, own, noise = _SCALES.T
    priors = covariance(common, own)
    precisions = np.linalg.inv(priors) + np.multiply.outer(noise**-2, shares.T @ shares)
    pull = shares.T @ errors
    misfit = errors @ errors / noise**2 - np.linalg.inv(precisions) @ pull @ pull / noise**4
    misfit += np.linalg.slogdet(priors @ precisions)[1] + 2 * (weights @ weights) * np.log(noise)
    common, own, noise = np.exp(softmax(_LOG_ODDS - misfit / 2) @ np.log(_SCALES))
    return covariance(common, own), float(noise)


def _expand(
    device: Device, cases: Sequence[Case], logs: Array, tick: Callable[[], None]
) -> _Problem:
    here = with_time_factors(device, logs.tolist())
    moved = [with_time_factors(device, row.tolist()) for row in logs + _STEP * np.eye(len(logs))]
    errors, shares = [], []
    for case in cases:
        step_ms = score(case.on(here))
        errors.append(np.log(step_ms / (case.measured.measured_step_ms or 0)))
        moved_ms = [step_ms if other == here else score(case.on(other)) for other in moved]
        shares.append(np.maximum(0, np.array(moved_ms) / step_ms - 1) / np.expm1(_STEP))
        tick()
    least = np.array([constant.least(device) for constant in TIME_CONSTANTS])
    return _Problem(logs, least, np.array(errors), np.array(shares), repeat_weights(cases))
