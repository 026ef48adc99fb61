"""The fastest interleaving of a pair, by dynamic programming over its two op lists.

A state is how much of each list has been issued, and when the compute stream and each list are
free. Later times never help, so only states that no other beats in all three are kept. A lower
bound drops those that cannot beat simple alternation, which leaves a narrow band.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import inf
from operator import itemgetter
from typing import NamedTuple

from pipeloom.simulator.planning.overlap.blocks import cut_in_blocks
from pipeloom.simulator.planning.overlap.streams import (
    OpLists,
    StreamOp,
    advancing,
    pauses,
    time_pair,
)
from pipeloom.simulator.schedules.jobs import Cuts

_TOLERANCE_US = 1e-6
_MARGIN_US = 1e-2  # Far above what rounding and that tolerance can move a floor by.
# Each backward segment keeps at most this many states over all segments, the most promising first.
# Lists of a few hundred ops never reach it.
_STATE_BUDGET = 30_000
_FEWEST_STATES = 32
# The longest lists that are searched whole: a stage of 128 layers is within both.
_MOST_PAUSES = 1_280
_MOST_FORWARD_OPS = 3_000


# When the compute stream, the backward and the forward are free; the last cuts on the way here,
# backward then forward; and the state before those. A named tuple would take far longer to make.
_State = tuple[float, float, float, tuple[int, int] | None, "_State | None"]
_TIMES = itemgetter(0, 1, 2)
Row = dict[int, list[_State]]  # By the number of forward ops issued.


@lru_cache(maxsize=256)
def best_cuts(lists: OpLists) -> Cuts:
    stops = len(pauses(lists.backward))
    if not lists.forward or (stops <= _MOST_PAUSES and len(lists.forward) <= _MOST_FORWARD_OPS):
        return _searched(lists, max(_FEWEST_STATES, _STATE_BUDGET // (stops + 1)))
    options = _alternating(lists), cut_in_blocks(lists, _block_cuts)
    return min(options, key=lambda cuts: time_pair(lists, cuts).end_us)


@lru_cache(maxsize=256)
def _block_cuts(block: OpLists) -> Cuts:
    """Layers repeat, and so do blocks of them."""
    return _searched(block, _FEWEST_STATES)


def _searched(lists: OpLists, width: int) -> Cuts:
    stops = pauses(lists.backward)
    fallback = _alternating(lists)
    if not stops or not lists.forward:
        return fallback
    search = _Search(lists, width, ceiling_us=time_pair(lists, fallback).end_us - _TOLERANCE_US)
    row: Row = {0: [(0.0, 0.0, 0.0, None, None)]}
    for start, stop in pairwise((0, *stops, len(lists.backward))):
        row = search.advance(row, start, stop)
    finished = search.issue_forward(row, len(lists.backward)).get(len(lists.forward))
    if not finished:
        return fallback
    return _cuts_of(min(finished, key=lambda state: max(state[:3])))


def _alternating(lists: OpLists) -> Cuts:
    """Switch lists at every collective."""
    both = list(zip(pauses(lists.backward), [*pauses(lists.forward), len(lists.forward)]))
    return Cuts(tuple(cut for cut, _ in both), tuple(cut for _, cut in both))


def _cuts_of(last: _State) -> Cuts:
    found: list[tuple[int, int]] = []
    state: _State | None = last
    while state is not None:
        cut, state = state[3:]
        if cut is not None:
            found.append(cut)
    return advancing(reversed(found))


class _Remaining(NamedTuple):
    """What is left of a list, by the number of its ops issued."""

    compute_us: list[float]
    collective_us: list[float]

    @classmethod
    def of(cls, ops: Sequence[StreamOp]) -> "_Remaining":
        back = ops[::-1]
        return cls(
            [*accumulate((0.0 if op.collective else op.us for op in back), initial=0.0)][::-1],
            [*accumulate((op.us if op.collective else 0.0 for op in back), initial=0.0)][::-1],
        )


class _Search:
    """A state's floor is a time before which no continuation of it ends.

    Its two loops are most of the planner's time, so the floor and `streams.issue` are written out.
    """

    def __init__(self, lists: OpLists, width: int, ceiling_us: float) -> None:
        self._lists = lists
        self._ceiling_us = ceiling_us
        self._backward = _Remaining.of(lists.backward)
        self._forward = _Remaining.of(lists.forward)
        self._forward_steps = [
            (op.us, op.collective, *left)
            for op, *left in zip((*lists.forward, lists.forward[-1]), *self._forward)
        ]
        self._width = width
        # Even a hidden collective costs the share of its time by which it slows compute.
        self._hidden_share = lists.slowdown / (1 + lists.slowdown)
        self._last_kept_us = inf  # The floor of the least promising state that was last kept.
        self._longest_op_us = max(op.us for op in lists.backward + lists.forward)

    def advance(self, row: Row, start: int, stop: int) -> Row:
        """Issue any number of forward ops, then a backward segment, and keep the best states.

        A state's floor never falls as ops are issued. So once enough states lie below a limit,
        those above it cannot be among the best, and need not be made.
        """
        limit_us, step_us = self._last_kept_us + 2 * _MARGIN_US, self._longest_op_us + _MARGIN_US
        while True:
            extended = self.issue_forward(row, start, limit_us) if start else row
            best = self._issue_backward(extended, start, stop)
            self._last_kept_us = inf
            if len(best) >= self._width:
                best = sorted(best, key=itemgetter(0))[: self._width]
                self._last_kept_us = best[-1][0]
            if limit_us >= self._ceiling_us or self._last_kept_us + _MARGIN_US <= limit_us:
                break
            limit_us = min(self._last_kept_us + 2 * _MARGIN_US, limit_us + step_us)
            step_us *= 4
        kept: Row = {}
        for _, issued, state in best:
            kept.setdefault(issued, []).append(state)
        return kept

    def _issue_backward(self, row: Row, start: int, stop: int) -> list[tuple[float, int, _State]]:
        """Return each state's floor, forward ops issued and successor, if it may beat the ceiling.

        A segment is compute ops, and then at most one collective.
        """
        ops, slowdown = self._lists.backward[start:stop], self._lists.slowdown
        computes_us = [op.us for op in ops if not op.collective]
        collective_us = ops[-1].us if ops and ops[-1].collective else None
        own_compute, own_collective = (left[stop] for left in self._backward)
        share, slowed, ceiling_us = self._hidden_share, 1 + slowdown, self._ceiling_us + _MARGIN_US
        other_computes, other_collectives = self._forward
        candidates: list[tuple[float, int, _State]] = []
        for issued, states in row.items():
            cut = (start, issued) if start else None
            other_compute, other_collective = other_computes[issued], other_collectives[issued]
            for state in states:
                compute_us, backward_us, forward_us, _, _ = state
                clock_us = backward_us if backward_us > compute_us else compute_us
                if computes_us:
                    for us in computes_us:
                        if forward_us > clock_us:
                            beside_us = (forward_us - clock_us) / slowed
                            clock_us = (
                                clock_us + us + slowdown * (us if us < beside_us else beside_us)
                            )
                        else:
                            clock_us += us
                    compute_us = backward_us = clock_us
                if collective_us is not None:
                    backward_us = (
                        forward_us if forward_us > clock_us else clock_us
                    ) + collective_us
                forward_us = forward_us if forward_us > compute_us else compute_us
                later_us = backward_us if backward_us > forward_us else forward_us
                all_us = later_us + own_collective + other_collective
                floor_us = compute_us + own_compute + other_compute + share * (all_us - compute_us)
                if floor_us > ceiling_us:
                    continue
                if all_us > floor_us:
                    floor_us = all_us
                if (own_us := backward_us + own_compute + own_collective) > floor_us:
                    floor_us = own_us
                if (other_us := forward_us + other_compute + other_collective) > floor_us:
                    floor_us = other_us
                following = compute_us, backward_us, forward_us, cut, state
                candidates.append((floor_us, issued, following))
        return candidates

    def issue_forward(self, row: Row, backward_issued: int, limit_us: float = inf) -> Row:
        """Add every state that more forward ops lead to, if its floor is within the limit."""
        limit_us, last = min(limit_us, self._ceiling_us), max(row, default=0)
        steps, slowdown, share = self._forward_steps, self._lists.slowdown, self._hidden_share
        own_compute, own_collective = (left[backward_issued] for left in self._backward)
        extended: Row = {}
        carried: list[_State] = []
        for issued in range(min(row, default=0), len(steps)):
            states = row[issued] + carried if issued in row else carried
            if not states:
                if issued > last:
                    break
                continue
            if len(states) > 1:
                states = _unbeaten(states)
            us, collective, other_compute, other_collective = steps[issued]
            kept, carried = [], []
            for state in states:
                compute_us, backward_us, forward_us, cut, before = state
                later_us = backward_us if backward_us > forward_us else forward_us
                communication_us = later_us + own_collective + other_collective
                hidden_us = share * (communication_us - compute_us)
                if (
                    compute_us + own_compute + other_compute + hidden_us > limit_us
                    or communication_us > limit_us
                    or backward_us + own_compute + own_collective > limit_us
                    or forward_us + other_compute + other_collective > limit_us
                ):
                    continue
                kept.append(state)
                start_us = forward_us if forward_us > compute_us else compute_us
                if collective:
                    end_us = (backward_us if backward_us > start_us else start_us) + us
                else:
                    end_us = start_us + us
                    if backward_us > start_us:
                        beside_us = (backward_us - start_us) / (1 + slowdown)
                        end_us += slowdown * (us if us < beside_us else beside_us)
                    compute_us = end_us
                waits_us = backward_us if backward_us > compute_us else compute_us
                carried.append((compute_us, waits_us, end_us, cut, before))
            extended[issued] = kept
        return extended


def _unbeaten(states: list[_State]) -> list[_State]:
    """Also sort `states`, of which there are at least two."""
    states.sort(key=_TIMES)
    kept = [states[0]]
    for state in states[1:]:
        backward_us, forward_us = state[1] + _TOLERANCE_US, state[2] + _TOLERANCE_US
        for other in kept:
            if other[1] <= backward_us and other[2] <= forward_us:
                break
        else:
            kept.append(state)
    return kept
