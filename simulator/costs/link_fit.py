"""A device's link constants, from measured times of messages and collectives."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import log
from typing import Literal, NamedTuple

from pipeloom.simulator.costs.topology import Group
from pipeloom.simulator.spec.device import Device
from pipeloom.simulator.spec.mesh import CollectiveKind

_ROUNDS = 24

LinkKind = CollectiveKind | Literal["message"]


class LinkSample(NamedTuple):
    kind: LinkKind
    ranks: int
    size_bytes: int  # Of the whole, unsharded tensor.
    us: float


def link_constants(samples: Sequence[LinkSample]) -> dict[str, float]:
    """Return the device file's keys for samples that were timed inside one node."""
    latency_us, bytes_per_us = _fit(samples)
    return {
        "intra_node_gb_s": bytes_per_us / 1e3,
        "intra_node_efficiency": 1.0,
        "intra_node_latency_us": latency_us,
    }


def with_constants(device: Device, measured: Mapping[str, float]) -> Device:
    """Return the device with measured constants, at the four digits that they can support."""
    return Device.parse(
        dict(device) | {key: float(f"{value:.4g}") for key, value in measured.items()}
    )


def _fit(samples: Sequence[LinkSample]) -> tuple[float, float]:
    """Minimise the relative errors of the cost model's own formulas, on a shrinking grid."""

    def error(constants: tuple[float, float]) -> float:
        return sum(log(_predicted_us(sample, *constants) / sample.us) ** 2 for sample in samples)

    best = min(sample.us for sample in samples), max(each.size_bytes / each.us for each in samples)
    factor = 2.0
    for _ in range(_ROUNDS):
        around = [(value / factor, value, value * factor) for value in best]
        best = min(product(around[0], around[1]), key=error)
        factor **= 0.75
    return best


def _predicted_us(sample: LinkSample, latency_us: float, bytes_per_us: float) -> float:
    group = Group(sample.ranks, latency_us, bytes_per_us)
    if sample.kind == "message":
        return group.message_us(sample.size_bytes)
    return group.collective_us(sample.kind, sample.size_bytes)
