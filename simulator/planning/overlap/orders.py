"""Small changes to a job order that put a backward directly before a forward, as a pair needs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import inf
from operator import itemgetter

from pipeloom.simulator.schedules.jobs import Job, JobLists

_MORE_PAIRS = 1.1


def pairable_orders(jobs: JobLists, placement: Sequence[int]) -> Iterator[JobLists]:
    """Yield the variants that are worth timing. No job moves by more than one place.

    DualPipeV lists each pair's forward first, and zero-bubble schedules put a W inside the pair.
    A variant may deadlock.
    """
    count = _count_pairs(jobs)
    turns_back = any(rank == following for rank, following in pairwise(placement))
    for swaps, fewest in (
        (_forward_before_other_stage, count / _MORE_PAIRS if turns_back else inf),
        (_forward_before_backward, count * _MORE_PAIRS),
        (_weight_before_forward, count * _MORE_PAIRS),
    ):
        order = [_swapped(listed, swaps) for listed in jobs]
        if _count_pairs(order) > fewest and order != [*map(list, jobs)]:
            yield order


def _count_pairs(jobs: JobLists) -> int:
    kinds = " ".join("".join(map(itemgetter(1), listed)) for listed in jobs)
    return kinds.count("BF") + kinds.count("IF")


def _forward_before_backward(first: Job, second: Job) -> bool:
    return first.kind == "F" and second.kind in "BI" and first.micro_batch != second.micro_batch


def _forward_before_other_stage(first: Job, second: Job) -> bool:
    return first.stage != second.stage and _forward_before_backward(first, second)


def _weight_before_forward(first: Job, second: Job) -> bool:
    return first.kind == "W" and second.kind == "F"


def _swapped(jobs: Sequence[Job], swaps: Callable[[Job, Job], bool]) -> list[Job]:
    order, index = list(jobs), 0
    while index + 1 < len(order):
        if swaps(order[index], order[index + 1]):
            order[index], order[index + 1] = order[index + 1], order[index]
            index += 1
        index += 1
    return order
