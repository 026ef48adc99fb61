"""Launches fused transfers in NCCL's order, without letting a late peer block the others."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")


def in_order_once_ready(
    queues: Sequence[Sequence[int]], make_ready: Callable[[int], T], order_wait_s: float
) -> Iterator[tuple[int, T]]:
    """Yield each item with its `make_ready(item)`, which may block, in the caller's thread.

    A queue's items are made ready in turn, each after the caller is done with the one before.
    Earlier queues go first, but keep a later one that is ready waiting for `order_wait_s` at most.
    """
    if len(queues) < 2:
        yield from ((item, make_ready(item)) for queue in queues for item in queue)
        return
    left = {place: list(queue) for place, queue in enumerate(queues)}
    threads = ThreadPoolExecutor(len(queues))
    heads = {place: threads.submit(make_ready, queue[0]) for place, queue in left.items()}
    try:
        while heads:
            wait(heads.values(), return_when=FIRST_COMPLETED)
            wait([heads[min(heads)]], order_wait_s)
            place = min(place for place, head in heads.items() if head.done())
            yield left[place].pop(0), heads.pop(place).result()
            if left[place]:
                heads[place] = threads.submit(make_ready, left[place][0])
    finally:
        threads.shutdown(wait=False)  # After a fault, the other peers may never arrive.
