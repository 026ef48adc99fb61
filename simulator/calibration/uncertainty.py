"""What both fits share: how much each run counts, and which constants the runs decide."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeloom.simulator.calibration.cases import Case

Array = NDArray[Any]

_DETERMINED = 0.7  # Of its spread, at most this much of a constant's uncertainty is left.


def repeat_weights(cases: Sequence[Case]) -> Array:
    """Return factors on the residuals, by which repeats of one scenario count as one run."""
    repeats = Counter(case.layout for case in cases)
    return np.array([repeats[case.layout] ** -0.5 for case in cases])


def linear_tails(errors: Array) -> Array:
    """Return residuals whose squares grow as the errors' do near 0, and linearly beyond 1."""
    return np.asarray(errors * np.sqrt(2 / (1 + np.hypot(1, errors))))


def are_determined(jacobian: Array, spreads: Array) -> Array:
    """`jacobian` holds the derivatives of the runs' residuals, in units of their noise."""
    scaled = jacobian * spreads
    left = np.diag(np.linalg.inv(scaled.T @ scaled + np.eye(len(spreads))))
    return np.asarray(np.sqrt(left) < _DETERMINED)
