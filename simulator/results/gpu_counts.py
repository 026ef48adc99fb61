"""The numbers of GPUs that a job can be launched on, and the fewest of them that fit."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from math import ceil, lcm

from pipeloom.simulator.base.limits import GIB, MAX_GPUS
from pipeloom.simulator.costs.fit import memory_limits
from pipeloom.simulator.costs.resident_memory import gradient_bytes, weight_bytes
from pipeloom.simulator.costs.throughput import parameter_count
from pipeloom.simulator.spec.setup import Setup

_ONE_BY_ONE = 12  # So many counts are tried in turn, before they double.
_DOUBLINGS = 8
_MOMENT_BYTES = 8  # Adam's two.


def gpu_counts(setup: Setup, least: int = 1, unit: int = 1) -> Iterator[int]:
    """Yield the multiples of `unit` from `least` on that are part of a node, or whole nodes.

    torchrun starts as many ranks on each node, and clusters are rented by the node.
    """
    node = setup.gpus_per_node
    yield from range(_round_up(least, unit), node + 1, unit)
    step = lcm(node, unit)
    yield from range(_round_up(max(least, node + 1), step), MAX_GPUS + 1, step)


def least_gpus(setup: Setup) -> int:
    """Return the count below which weights, gradients and optimizer state cannot be held."""
    if setup.model is None:
        return 1
    each = (weight_bytes(setup) + _MOMENT_BYTES) * setup.device.state_factor
    each += gradient_bytes(setup) * setup.device.gradient_factor
    return max(1, ceil(parameter_count(setup.model) * each / GIB / memory_limits(setup).usable_gib))


def fewest(setup: Setup, works: Callable[[int], bool], least: int = 1, unit: int = 1) -> int | None:
    """Return the first count from `least` on that `works`, or None if even many more do not.

    A larger count may fail where a smaller works, as its layouts are other ones. So the nearest
    counts are tried in turn. Beyond them, the count doubles, and then the gap is bisected.
    """
    counts = list(gpu_counts(setup, max(least, least_gpus(setup)), unit))
    near = counts[: bisect_right(counts, setup.gpus_per_node) + _ONE_BY_ONE]
    if found := next(filter(works, near), None):
        return found
    far = counts[len(near) :]
    for _ in range(_DOUBLINGS):
        if not far:
            break
        count = roundest([count for count in far if count <= 2 * far[0]])
        if works(count):
            return _bisected([each for each in far if each < count], count, works)
        far = [each for each in far if each > count]
    return None


def roundest(counts: list[int]) -> int:
    """Return the multiple of the highest power of two. It tends to have the best layouts."""
    return max(counts, key=lambda count: count & -count)


def _bisected(below: list[int], found: int, works: Callable[[int], bool]) -> int:
    while below:
        if works(count := roundest(below)):
            found, below = count, [each for each in below if each < count]
        else:
            below = [each for each in below if each > count]
    return found


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
