"""Small changes to a job order that put a backward directly before a forward, as a pair needs."""

from collections.abc import Callable, Sequence

from pipeloom.simulator.schedules.jobs import Job, JobLists


def pairable_orders(jobs: JobLists) -> list[JobLists]:
    """Return the variants that differ from `jobs`. No job moves by more than one place.

    DualPipeV lists each pair's forward first, and zero-bubble schedules put a W inside the pair.
    A variant may deadlock.
    """
    orders: list[JobLists] = [[list(listed) for listed in jobs]]
    for swaps in (_forward_before_other_stage, _forward_before_backward, _weight_before_forward):
        if (order := [_swapped(listed, swaps) for listed in jobs]) not in orders:
            orders.append(order)
    return orders[1:]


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
