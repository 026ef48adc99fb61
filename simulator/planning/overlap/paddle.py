"""Paddle's rule for cutting a pair: a window's worth of forward under each backward collective."""

from collections.abc import Sequence

from pipeloom.simulator.planning.overlap.streams import OpLists, StreamOp, pauses
from pipeloom.simulator.schedules.jobs import Cuts

WINDOW_US = 400.0  # What Paddle assumes of every all-reduce.


def paddle_cuts(lists: OpLists, window_us: float = WINDOW_US) -> Cuts:
    backward_cuts: list[int] = []
    forward_cuts: list[int] = []
    issued = 0
    for pause in pauses(lists.backward):
        if issued == len(lists.forward):
            break
        taken = _ops_in_window(lists.forward, issued, window_us)
        issued += taken
        if taken or not forward_cuts:
            backward_cuts.append(pause)
            forward_cuts.append(issued)
    return Cuts(tuple(backward_cuts), tuple(forward_cuts))


def _ops_in_window(ops: Sequence[StreamOp], start: int, window_us: float) -> int:
    """An op longer than the window is never taken, and the forward stalls there for good."""
    total_us = 0.0
    for index in range(len(ops) - start):
        op = ops[start + index]
        if op.collective:
            return index + 1
        total_us += op.us
        if total_us > window_us:
            return index
    return len(ops) - start
