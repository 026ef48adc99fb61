"""A layout's time and memory under each schedule, before its stages are split and priced.

The stages are taken to be equal, which real splits only approach. So these are estimates that err
on the low side, and only a large search uses them.
"""

from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import Job, Kind
from pipeloom.simulator.schedules.shape import Shape, looped
from pipeloom.simulator.searching.bounds import Bound, short_step
from pipeloom.simulator.searching.floors import Array
from pipeloom.simulator.spec.setup import Setup

_SURE_SHARE = 0.9  # Of the bubble of equal stages. Lighter first stages fill the pipeline sooner.
_FIRST_SHARE = 0.97  # Of a rank's stages, those that hold the most may have a layer less.
_STATES = 3
_HELD = {"F": 1, "B": -1, "I": -1, "W": 0}
_PUT_OFF = {"F": 0, "B": 0, "I": 1, "W": -1}


class MeanRank(NamedTuple):
    """Lower bounds for a rank with an even share of the layers."""

    step_ms: float  # With no bubble.
    uneven_ms: float  # What whole layers add to that on the busiest rank.
    forward_ms: float  # Of its layers, for one micro-batch.
    backward_ms: float
    stage_ms: float  # What each further stage on a rank adds to the step.
    splitting_ms: float  # What splitting every backward adds: a weight gradient hides nothing then.
    resident_gib: float  # With what is held for a moment.
    saved_gib: float  # By one micro-batch.
    kept_gib: float  # For its weight gradients.
    first_share: float  # Of those layers, what the first rank has at least.
    first_gib: float  # As `resident_gib`, for that rank.


class _Peaks(NamedTuple):
    """When a rank may be fullest: how many forwards it holds, and weight gradients it put off."""

    first: list[tuple[int, int]]
    second: list[tuple[int, int]]
    late: list[tuple[int, int]]  # The last rank that is without the head.


class _Orders(NamedTuple):
    """What the sketch reads of a pipeline's orders, along the last axis."""

    further_stages: Array
    forward_bubble: Array  # In passes through a rank's layers.
    backward_bubble: Array
    loops: Array
    splits_all: Array
    held: Array  # By `_Peaks`' rank and state, in micro-batches.
    put_off: Array


def sketched(
    layout: Setup, bound: Bound, rank: MeanRank, orders: tuple[tuple[str, int], ...]
) -> list[Bound]:
    """Tighten the layout's bound for each schedule with its number of stages per rank."""
    pp = layout.pp
    each = _orders(orders, pp, layout.micro_batches)
    bubble_ms = each.forward_bubble * rank.forward_ms + each.backward_bubble * rank.backward_ms
    # The busiest rank is one of the last two, unless the stages turn back.
    late_ms = rank.uneven_ms + each.loops * bubble_ms * (max(0, pp - 2) / max(1, pp - 1))
    step_ms = rank.step_ms + each.further_stages * rank.stage_ms + np.maximum(bubble_ms, late_ms)
    step_ms += each.splits_all * rank.splitting_ms
    first, second, late = (each.held * rank.saved_gib + each.put_off * rank.kept_gib).max(axis=1)
    # Either of the first two ranks may have fewer layers than the mean, but hardly both.
    gib = rank.resident_gib + np.maximum((first + second) / 2, _SURE_SHARE * late)
    gib = np.maximum(gib, each.loops * (rank.first_gib + _FIRST_SHARE * rank.first_share * first))
    figures = np.maximum(step_ms, bound.ms).tolist(), np.maximum(gib, bound.gib).tolist()
    rest = bound[2:]
    return [Bound(ms, peak_gib, *rest) for ms, peak_gib in zip(*figures)]


@lru_cache(maxsize=4096)
def _orders(orders: tuple[tuple[str, int], ...], pp: int, micro_batches: int) -> _Orders:
    peaks, backwards = zip(*(_peaks(name, pp, count, micro_batches) for name, count in orders))
    counts = np.array([count for _, count in orders], float)
    # The last rank waits for its first input. Without split backwards, the first one waits too.
    # VHalf pays for its memory with about three times the wait.
    bubble = np.array([max(0, 3 * pp - 4) if name == "VHalf" else pp - 1 for name, _ in orders])
    bubble = _SURE_SHARE * bubble / counts
    splits_none = np.array(["I" not in kinds for kinds in backwards])
    splits_all = _SURE_SHARE * np.array(["B" not in kinds for kinds in backwards])
    loops = np.array([SCHEDULES[name].placement is looped for name, _ in orders], float)
    held, put_off = np.array(peaks).transpose(3, 1, 2, 0) / counts
    stages = _SURE_SHARE * (counts - 1)
    return _Orders(stages, bubble, bubble * splits_none, loops, splits_all, held, put_off)


def _peaks(schedule: str, pp: int, count: int, micro_batches: int) -> tuple[_Peaks, set[Kind]]:
    """Also return the kinds of job."""
    short = short_step(Shape(pp, count, micro_batches))
    peaks, kinds = _short_peaks(schedule, short)
    if short.micro_batches < micro_batches and peaks.first[0] == (count * short.micro_batches, 0):
        # It holds every micro-batch.
        peaks = _Peaks(*[[(count * micro_batches, 0)] * _STATES] * len(peaks))
    return peaks, kinds


@lru_cache(maxsize=4096)
def _short_peaks(schedule: str, short: Shape) -> tuple[_Peaks, set[Kind]]:
    ranks = 0, min(1, short.pp - 1), max(0, short.pp - 2)
    orders = {rank: SCHEDULES[schedule].order(short, rank) for rank in set(ranks)}
    states = {rank: _fullest(jobs) for rank, jobs in orders.items()}
    return _Peaks(*map(states.__getitem__, ranks)), {job.kind for job in orders[0]}


def _fullest(jobs: list[Job]) -> list[tuple[int, int]]:
    """Return the states with the most forwards, the most weight gradients, and the most of both."""
    kinds = [*map(itemgetter(1), jobs)]
    held, put_off = (accumulate(map(change.__getitem__, kinds)) for change in (_HELD, _PUT_OFF))
    states = sorted(set(zip(held, put_off)))
    return [states[-1], max(states, key=itemgetter(1, 0)), max(states, key=sum)]
