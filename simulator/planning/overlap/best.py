"""The fastest interleaving of a pair, by dynamic programming over its two op lists.

A state is how much of each list has been issued, and when the compute stream and each list are
free. Later times never help, so only states that no other beats in all three are kept. A lower
bound drops those that cannot beat simple alternation, which leaves a narrow band.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, repeat
from math import inf
from operator import itemgetter
from typing import NamedTuple

from pipeloom.simulator.planning.overlap.blocks import cut_in_blocks
from pipeloom.simulator.planning.overlap.streams import (
    OpLists,
    StreamOp,
    advancing,
    issue,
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
    def __init__(self, lists: OpLists, width: int, ceiling_us: float) -> None:
        self._lists = lists
        self._ceiling_us = ceiling_us
        self._backward = _Remaining.of(lists.backward)
        self._forward = _Remaining.of(lists.forward)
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
            best = self._issue_backward(extended, start, stop)[: self._width]
            self._last_kept_us = best[-1][0] if len(best) == self._width else inf
            if limit_us >= self._ceiling_us or self._last_kept_us + _MARGIN_US <= limit_us:
                break
            limit_us = min(self._last_kept_us + 2 * _MARGIN_US, limit_us + step_us)
            step_us *= 4
        kept: Row = {}
        for _, issued, state in best:
            kept.setdefault(issued, []).append(state)
        return kept

    def _issue_backward(self, row: Row, start: int, stop: int) -> list[tuple[float, int, _State]]:
        """Return each state's floor, forward ops issued and successor, lowest floor first."""
        ops, slowdown = self._lists.backward[start:stop], self._lists.slowdown
        candidates: list[tuple[float, int, _State]] = []
        for issued, states in row.items():
            cut = (start, issued) if start else None
            following: list[_State] = []
            for state in states:
                compute_us, backward_us, forward_us, _, _ = state
                for op in ops:
                    compute_us, backward_us = issue(
                        op, compute_us, backward_us, forward_us, slowdown
                    )
                forward_us = forward_us if forward_us > compute_us else compute_us
                following.append((compute_us, backward_us, forward_us, cut, state))
            candidates += zip(self._floors_us(following, stop, issued), repeat(issued), following)
        return sorted(candidates, key=itemgetter(0))

    def issue_forward(self, row: Row, backward_issued: int, limit_us: float = inf) -> Row:
        """Add every state that more forward ops lead to, if its floor is within the limit."""
        limit_us, last = min(limit_us, self._ceiling_us), max(row, default=0)
        forward, slowdown = self._lists.forward, self._lists.slowdown
        extended: Row = {}
        carried: list[_State] = []
        for issued in range(min(row, default=0), len(forward) + 1):
            if not carried and issued not in row:
                if issued > last:
                    break
                continue
            states = _unbeaten(row.get(issued, []) + carried)
            floors_us = self._floors_us(states, backward_issued, issued)
            states = [state for state, us in zip(states, floors_us) if us <= limit_us]
            extended[issued], carried = states, []
            for op in forward[issued : issued + 1]:
                for compute_us, backward_us, forward_us, cut, before in states:
                    free_us, end_us = issue(op, compute_us, forward_us, backward_us, slowdown)
                    waits_us = backward_us if backward_us > free_us else free_us
                    carried.append((free_us, waits_us, end_us, cut, before))
        return extended

    def _floors_us(
        self, states: list[_State], backward_issued: int, forward_issued: int
    ) -> list[float]:
        """Return, for each state, a time before which no continuation of it ends."""
        own_compute = self._backward.compute_us[backward_issued]
        own_collective = self._backward.collective_us[backward_issued]
        other_compute = self._forward.compute_us[forward_issued]
        other_collective = self._forward.collective_us[forward_issued]
        floors_us = []
        for compute_us, backward_us, forward_us, _, _ in states:
            later_us = backward_us if backward_us > forward_us else forward_us
            communication_us = later_us + own_collective + other_collective
            hidden_us = self._hidden_share * (communication_us - compute_us)
            floors_us.append(
                max(
                    compute_us + own_compute + other_compute + hidden_us,
                    communication_us,
                    backward_us + own_compute + own_collective,
                    forward_us + other_compute + other_collective,
                )
            )
        return floors_us


def _unbeaten(states: list[_State]) -> list[_State]:
    if len(states) < 2:
        return states
    kept: list[_State] = []
    for state in sorted(states, key=itemgetter(0, 1, 2)):
        backward_us, forward_us = state[1] + _TOLERANCE_US, state[2] + _TOLERANCE_US
        for other in kept:
            if other[1] <= backward_us and other[2] <= forward_us:
                break
        else:
            kept.append(state)
    return kept
