"""Whether a peak of memory fits safely, tightly or not at all."""

from typing import Literal, NamedTuple, get_args

from pipeloom.simulator.costs.resident_memory import reserve_gib
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.typical_error import memory_error

Fit = Literal["safe", "tight", "no"]
FITS: tuple[Fit, ...] = get_args(Fit)  # The best first.

_ROUNDING_GIB = 1e-9


class MemoryLimits(NamedTuple):
    safe_gib: float  # The highest peak that would still fit if it were too low by the error.
    usable_gib: float  # The highest peak that fits.

    def fit(self, peak_gib: float) -> Fit:
        if peak_gib <= self.safe_gib:
            return "safe"
        return "tight" if peak_gib <= self.usable_gib else "no"


def memory_limits(setup: Setup) -> MemoryLimits:
    """They depend on the device and the framework, and not on the layout."""
    usable_gib = setup.memory_gib - (0.0 if setup.costs else reserve_gib(setup)) + _ROUNDING_GIB
    return MemoryLimits(usable_gib / (1 + memory_error(setup)), usable_gib)


def fit_of(setup: Setup, peak_gib: float) -> Fit:
    return memory_limits(setup).fit(peak_gib)
