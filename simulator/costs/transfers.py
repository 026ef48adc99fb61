"""The activations and gradients that pipeline ranks send each other."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from pipeloom.simulator.costs.topology import Group, pp_group, tp_group
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup


def boundary_ms(setup: Setup, work: Workload, stages: Sequence[Stage]) -> tuple[float, ...]:
    """Return the time of one message over each boundary between stages."""
    hops = list(pairwise(stage.rank for stage in stages))
    links = {hop: pp_group(setup, *hop) for hop in set(hops)}
    link_ms = {link: transfer_us(setup, work, link) / 1e3 for link in set(links.values())}
    return tuple(link_ms[links[hop]] for hop in hops)


def transfer_us(setup: Setup, work: Workload, link: Group) -> float:
    """Return the time of one activation or gradient between two ranks."""
    size = message_bytes(work)
    if work.sequence_parallel or not setup.scatter_gather:
        return link.message_us(size)
    return link.message_us(size / setup.tp) + tp_group(setup).collective_us("all_gather", size)


def message_bytes(work: Workload) -> int:
    return prod(work.residual_shape) * work.residual_bytes
