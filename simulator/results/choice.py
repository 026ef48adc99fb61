"""Which of several plans to recommend: the fastest safe one, or one as fast with more headroom."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.costs.fit import FITS, Fit, fit_of
from pipeloom.simulator.spec.setup import Setup

T = TypeVar("T")

_NEAR_TIE = 0.01
_ROUNDING = 1e-9


class Standing(NamedTuple):
    """What the choice reads of a plan."""

    fit: Fit
    ms: float  # Per sequence, so that plans with different batches compare.
    peak_gib: float
    near_tie: float

    @classmethod
    def of(cls, setup: Setup, step_ms: float, peak_gib: float) -> "Standing":
        # Times that differ only by rounding are a tie.
        ms = float(f"{step_ms / setup.global_batch_size:.10g}")
        return cls(fit_of(setup, peak_gib), ms, round(peak_gib, 6), near_tie(setup))


def near_tie(setup: Setup) -> float:
    """Return the share of a step that more headroom is worth. Given times are taken as exact."""
    return 0.0 if setup.costs else _NEAR_TIE


def in_order(plans: Iterable[T], standing: Callable[[T], Standing]) -> list[T]:
    """Return the plan to recommend, then the others: safe, tight and too large, fastest first.

    Of the plans with the best fit, the leanest within a near tie of the fastest is recommended.
    If none fits, it is the leanest of all. Equal plans keep their order.
    """
    pairs = [(standing(plan), plan) for plan in plans]
    pairs.sort(key=lambda pair: (FITS.index(pair[0].fit), pair[0].ms, pair[0].peak_gib))
    if not pairs:
        return []
    first = pairs[0][0]
    limit_ms = first.ms * (1 + first.near_tie + _ROUNDING)
    close = (
        (each.peak_gib, index)
        for index, (each, _) in enumerate(pairs)
        if each.fit == first.fit and (each.ms <= limit_ms or each.fit == "no")
    )
    pairs.insert(0, pairs.pop(min(close)[1]))
    return [plan for _, plan in pairs]


def faster_tight(ordered: list[T], standing: Callable[[T], Standing]) -> T | None:
    """Return the fastest tight plan, if it beats the safe one that `in_order` put first."""
    best = standing(ordered[0])
    tight = [plan for plan in ordered if standing(plan).fit == "tight"]
    fastest = min(tight, key=lambda plan: standing(plan).ms, default=None)
    if fastest is None or best.fit != "safe" or standing(fastest).ms >= best.ms:
        return None
    return fastest


def tight_offer(name: str, step_ms: float, gain: float, headroom_gib: float) -> str:
    """Name a faster plan that is tight. `gain` is the share of the time that it would save."""
    return (
        f"{name} would take {percent(gain)} less time, at {duration(step_ms)} a step, but is "
        f"tight: with {memory(headroom_gib)} to spare it may run out of memory."
    )
