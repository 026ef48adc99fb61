"""A layout's time and memory under each schedule, before its stages are split and priced.

The stages are taken to be equal, which real splits only approach. So these are estimates that err
on the low side, and only a large search uses them.
"""

from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.searching.bounds import Bound, short_step
from pipeloom.simulator.spec.setup import Setup

_SURE_SHARE = 0.9  # Of the bubble of equal stages. Lighter first stages fill the pipeline sooner.
_HELD = {"F": 1, "B": -1, "I": -1, "W": 0}
_PUT_OFF = {"F": 0, "B": 0, "I": 1, "W": -1}


class MeanRank(NamedTuple):
    """Lower bounds for a rank with an even share of the layers."""

    step_ms: float  # With no bubble.
    forward_ms: float  # Of its layers, for one micro-batch.
    backward_ms: float
    stage_ms: float  # What each further stage on a rank adds to the step.
    resident_gib: float  # With what is held for a moment.
    saved_gib: float  # By one micro-batch.
    kept_gib: float  # For its weight gradients.


class _Peaks(NamedTuple):
    """When a rank may be fullest: how many forwards it holds, and weight gradients it put off."""

    first: list[tuple[int, int]]
    second: list[tuple[int, int]]
    late: list[tuple[int, int]]  # The last rank that is without the head.


def sketched(layout: Setup, bound: Bound, rank: MeanRank, schedule: str, count: int) -> Bound:
    """Tighten the layout's bound for a schedule with `count` stages per rank."""
    pp, micro_batches = layout.pp, layout.micro_batches
    peaks, splits = _peaks(schedule, pp, count, micro_batches)
    # The last rank waits for its first input. Without split backwards, the first one waits too.
    bubble_ms = (pp - 1) * (rank.forward_ms + (not splits) * rank.backward_ms) / count
    step_ms = rank.step_ms + _SURE_SHARE * ((count - 1) * rank.stage_ms + bubble_ms)
    first, second, late = (
        max([held * rank.saved_gib + put_off * rank.kept_gib for held, put_off in states])
        for states in peaks
    )
    # Either of the first two ranks may have fewer layers than the mean, but hardly both.
    gib = rank.resident_gib + max((first + second) / 2, _SURE_SHARE * late) / count
    return Bound(max(bound.ms, step_ms), max(bound.gib, gib), *bound[2:])


@lru_cache(maxsize=16384)
def _peaks(schedule: str, pp: int, count: int, micro_batches: int) -> tuple[_Peaks, bool]:
    """Also say whether backwards are split."""
    short = short_step(Shape(pp, count, micro_batches))
    if short.micro_batches < micro_batches:
        peaks, splits = _peaks(schedule, *short)
        if peaks.first == [(count * short.micro_batches, 0)]:  # It holds every micro-batch.
            peaks = _Peaks(*[[(count * micro_batches, 0)]] * len(peaks))
        return peaks, splits
    ranks = 0, min(1, pp - 1), max(0, pp - 2)
    orders = {rank: SCHEDULES[schedule].order(short, rank) for rank in set(ranks)}
    states = {rank: _fullest(jobs) for rank, jobs in orders.items()}
    return _Peaks(*map(states.__getitem__, ranks)), any(job.kind == "I" for job in orders[0])


def _fullest(jobs: list[Job]) -> list[tuple[int, int]]:
    """Return the states with the most forwards, the most weight gradients, and the most of both."""
    kinds = [*map(itemgetter(1), jobs)]
    held, put_off = (accumulate(map(change.__getitem__, kinds)) for change in (_HELD, _PUT_OFF))
    states = set(zip(held, put_off))
    return [*{max(states), max(states, key=itemgetter(1, 0)), max(sorted(states), key=sum)}]
