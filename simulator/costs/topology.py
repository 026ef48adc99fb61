"""The links that the mesh's groups cross, and what moving bytes over them costs.

This is the one module that takes a pipeline rank's GPUs to be symmetric: one pipeline stands for
all of them, and is given the slowest link that any of them has.
"""

from functools import lru_cache
from math import prod, sqrt
from typing import NamedTuple

from pipeloom.simulator.costs.op import Exchange, Routing
from pipeloom.simulator.spec.device import Device
from pipeloom.simulator.spec.mesh import REPLICA_AXES, Axes, CollectiveKind
from pipeloom.simulator.spec.setup import Setup

_BYTES_PER_US_IN_GB_S = 1e3


class Ports(NamedTuple):
    """How a group that spans nodes reaches the network."""

    members: int  # On each node.
    bytes_per_us: float  # Of each member.


class Group(NamedTuple):
    """GPUs that exchange data, and the link that limits them."""

    size: int
    latency_us: float
    bytes_per_us: float
    ports: Ports | None = None  # None inside a node.

    def message_us(self, size_bytes: float) -> float:
        return self.latency_us + size_bytes / self.bytes_per_us

    def collective_us(self, kind: CollectiveKind, size_bytes: float) -> float:
        """A ring that passes its data on in chunks.

        Small chunks each pay the latency, and large ones take long to fill the ring. At the best
        size the time is (√latency + √traffic)², so only large tensors reach the link's rate.
        """
        if self.size == 1:
            return 0.0
        passes = 2 if kind == "all_reduce" else 1
        traffic_us = passes * size_bytes * (1 - 1 / self.size) / self.bytes_per_us
        return (sqrt(self.latency_us) + sqrt(traffic_us)) ** 2


def exchange_us(setup: Setup, exchange: Exchange) -> float:
    """Return the time of a collective inside a layer."""
    group = axis_group(setup, exchange.axes)
    if group.size == 1:
        return 0.0
    if exchange.kind == "all_to_all":
        return group.latency_us + _all_to_all_traffic_us(setup, group, exchange)
    if exchange.kind == "send_recv":  # A ring's step lasts as long as its slowest link needs.
        link = _between_nodes(setup, 2, 1) if group.ports else _inside_node(setup, 2)
        return link.message_us(exchange.bytes)
    return group.collective_us(exchange.kind, exchange.bytes)


def _all_to_all_traffic_us(setup: Setup, group: Group, exchange: Exchange) -> float:
    """Each GPU sends directly to its peers, so its bytes for other nodes leave through its port.

    The links inside the node work at the same time, so the slower of the two parts counts.
    """
    members = group.ports.members if group.ports else group.size
    nodes = group.size / members
    inside, outside = (members - 1) / group.size, 1 - 1 / nodes  # Shares of the bytes.
    if routing := exchange.routing:  # Whichever GPU a token reaches passes it on inside its node.
        inside = 1 - 1 / members
        outside = (nodes - 1) * _chance_of_node(routing, nodes) / routing.experts_per_token
    us_per_byte = (
        inside / _inside_node(setup, members).bytes_per_us / setup.framework.all_to_all_speed
    )
    if group.ports:
        us_per_byte = max(us_per_byte, outside / group.ports.bytes_per_us)
    return exchange.bytes * us_per_byte


def _chance_of_node(routing: Routing, nodes: float) -> float:
    """Return the chance that a token chooses an expert on a given node, if it chooses evenly."""
    experts, chosen = routing
    elsewhere = experts * (1 - 1 / nodes)
    return 1 - prod(max(0.0, elsewhere - taken) / (experts - taken) for taken in range(chosen))


def axis_group(setup: Setup, axes: Axes, pp_rank: int | None = None) -> Group:
    """Return the worst-placed group of these axes, on one pipeline rank or on any."""
    mesh = setup.mesh
    size, members = mesh.size(axes), mesh.members_per_node(axes, setup.gpus_per_node, pp_rank)
    return _inside_node(setup, size) if members == size else _between_nodes(setup, size, members)


def tp_group(setup: Setup) -> Group:
    return axis_group(setup, "tp")


def dp_group(setup: Setup, rank: int) -> Group:
    """Return the group in which a pipeline rank sums its gradients."""
    return axis_group(setup, REPLICA_AXES, rank)


def pp_group(setup: Setup, rank: int, other: int) -> Group:
    """Return the group of two pipeline ranks."""
    if setup.mesh.share_node(rank, other, setup.gpus_per_node):
        return _inside_node(setup, 2)
    return _between_nodes(setup, 2, 1)


def norm_group(setup: Setup) -> Group:
    """Return the GPUs that each hold a different part of the gradient."""
    mesh = setup.mesh
    size = mesh.size() // (1 if setup.zero else mesh.size(REPLICA_AXES))
    if size == setup.tp:
        return tp_group(setup)
    if mesh.size() <= setup.gpus_per_node:
        return _inside_node(setup, size)
    # Only latency counts for one number. It is taken as a tree over the tensor-parallel groups.
    return _between_nodes(setup, size, min(setup.tp, setup.gpus_per_node))


def _inside_node(setup: Setup, size: int) -> Group:
    return _local_group(setup.device, size)


def _between_nodes(setup: Setup, size: int, members_per_node: int) -> Group:
    return _spread_group(setup.device, setup.inter_node_gbit_s, size, members_per_node)


@lru_cache(maxsize=256)
def _local_group(device: Device, size: int) -> Group:
    bytes_per_us = device.intra_node_gb_s * device.intra_node_efficiency * _BYTES_PER_US_IN_GB_S
    return Group(size, device.intra_node_latency_us, bytes_per_us)


@lru_cache(maxsize=256)
def _spread_group(device: Device, gbit_s: float, size: int, members_per_node: int) -> Group:
    """Members that share a node pool their network rates, up to the rate at which they talk."""
    gb_s = members_per_node * gbit_s / 8 * device.inter_node_efficiency
    bytes_per_us = gb_s * _BYTES_PER_US_IN_GB_S
    if members_per_node > 1:
        bytes_per_us = min(bytes_per_us, _local_group(device, size).bytes_per_us)
    tree_depth = max(1, ((size - 1) // members_per_node).bit_length())
    ports = Ports(members_per_node, gb_s * _BYTES_PER_US_IN_GB_S / members_per_node)
    return Group(size, tree_depth * device.inter_node_latency_us, bytes_per_us, ports)
