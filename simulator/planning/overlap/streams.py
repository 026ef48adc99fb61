"""Times two op lists that share one compute stream and one in-order communication stream."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from pipeloom.simulator.schedules.jobs import Cuts

Half = Literal["backward", "forward"]
NO_CUTS = Cuts((), ())


class StreamOp(NamedTuple):
    name: str
    us: float
    collective: bool


class OpLists(NamedTuple):
    backward: tuple[StreamOp, ...]
    forward: tuple[StreamOp, ...]
    slowdown: float = 0.0  # How much longer compute takes while a collective runs: 0.1 is 10%.
    host_us: float = 0.0  # To issue both lists. The streams' times leave it out.

    @property
    def sequential_us(self) -> float:
        return sum(op.us for op in self.backward + self.forward)

    @property
    def collective_us(self) -> float:
        return sum(op.us for op in self.backward + self.forward if op.collective)


class OpSpan(NamedTuple):
    op: StreamOp
    half: Half
    start_us: float
    end_us: float


class PairTiming(NamedTuple):
    spans: list[OpSpan]
    forward_start_us: float  # When the forward needs its input.
    backward_end_us: float  # When the backward's gradient can leave.
    end_us: float


def issue(
    op: StreamOp, compute_us: float, own_us: float, other_us: float, slowdown: float
) -> tuple[float, float]:
    """Return when the compute stream, and the op's own list, are free after it.

    The arguments say when the stream and the two lists were free before. A list is free later than
    the stream only while its collective runs, so the later list marks the communication stream.
    """
    start_us = own_us if own_us > compute_us else compute_us
    if op.collective:
        return compute_us, (other_us if other_us > start_us else start_us) + op.us
    end_us = start_us + op.us
    if slowdown and other_us > start_us:
        end_us += slowdown * min(op.us, (other_us - start_us) / (1 + slowdown))
    return end_us, end_us


def time_pair(lists: OpLists, cuts: Cuts) -> PairTiming:
    """Issue the chunks in turn, backward first."""
    spans = []
    compute_us = backward_end_us = 0.0
    free_us: dict[Half, float] = {"backward": 0.0, "forward": 0.0}
    for half, chunk in _chunks(lists, cuts):
        other_us = free_us["forward" if half == "backward" else "backward"]
        for op in chunk:
            start_us = max(compute_us, free_us[half], other_us if op.collective else 0.0)
            compute_us, free_us[half] = issue(
                op, compute_us, free_us[half], other_us, lists.slowdown
            )
            spans.append(OpSpan(op, half, start_us, free_us[half]))
        if half == "backward":
            backward_end_us = max(compute_us, free_us[half])
    starts = (span.start_us for span in spans if span.half == "forward")
    forward_start_us = min(next(starts, backward_end_us), backward_end_us)
    return PairTiming(spans, forward_start_us, backward_end_us, max(free_us.values()))


def _chunks(lists: OpLists, cuts: Cuts) -> Iterator[tuple[Half, Sequence[StreamOp]]]:
    backward_edges = pairwise((0, *cuts.backward, len(lists.backward)))
    forward_edges = pairwise((0, *cuts.forward, len(lists.forward)))
    for backward, forward in zip(backward_edges, forward_edges, strict=True):
        yield "backward", lists.backward[slice(*backward)]
        yield "forward", lists.forward[slice(*forward)]


def pauses(backward: Sequence[StreamOp]) -> list[int]:
    """Return where a backward can be cut. Autograd can pause only once it starts a collective."""
    return [index + 1 for index, op in enumerate(backward) if op.collective]


def advancing(cuts: Iterable[tuple[int, int]]) -> Cuts:
    """Take (backward, forward) cuts. One where the forward did not advance changes nothing."""
    kept = [cut for before, cut in pairwise([(0, 0), *cuts]) if cut[1] > before[1]]
    return Cuts(tuple(cut for cut, _ in kept), tuple(cut for _, cut in kept))
