"""Where ranks land on nodes, and what moving bytes between them costs.

This is the one module that takes tensor- and data-parallel peers to be symmetric: one pipeline
stands for all of them, and is given the slowest link that any of its peers has. GPUs fill the
nodes in the mesh's order, so tensor-parallel peers are neighbours and pipeline ranks farthest.
"""

from math import gcd, sqrt
from typing import NamedTuple

from pipeloom.simulator.spec.mesh import CollectiveKind
from pipeloom.simulator.spec.setup import Setup

_BYTES_PER_US_IN_GB_S = 1e3


class Group(NamedTuple):
    """GPUs that exchange data, and the link that limits them."""

    size: int
    latency_us: float
    bytes_per_us: float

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


def tp_group(setup: Setup) -> Group:
    node = setup.gpus_per_node
    if setup.gpus <= node or node % setup.tp == 0:
        return _inside_node(setup, setup.tp)
    return _between_nodes(setup, setup.tp, gcd(setup.tp, node))


def dp_group(setup: Setup, rank: int) -> Group:
    node, width = setup.gpus_per_node, setup.dp * setup.tp
    if _share_node(setup, rank, rank):
        return _inside_node(setup, setup.dp)
    on_first_node = node - rank * width % node
    on_last_node = (rank + 1) * width % node or node
    return _between_nodes(setup, setup.dp, max(1, min(on_first_node, on_last_node) // setup.tp))


def pp_group(setup: Setup, rank: int, other: int) -> Group:
    """Return the group of two pipeline ranks."""
    if _share_node(setup, min(rank, other), max(rank, other)):
        return _inside_node(setup, 2)
    return _between_nodes(setup, 2, 1)


def norm_group(setup: Setup) -> Group:
    """Return the GPUs that each hold a different part of the gradient."""
    size = setup.gpus if setup.zero else setup.pp * setup.tp
    if size == setup.tp:
        return tp_group(setup)
    if _share_node(setup, 0, setup.pp - 1):
        return _inside_node(setup, size)
    return _between_nodes(setup, size, min(setup.tp, setup.gpus_per_node))


def _share_node(setup: Setup, first_rank: int, last_rank: int) -> bool:
    """Say whether one node holds every peer of these ranks and of those between them."""
    node, width = setup.gpus_per_node, setup.dp * setup.tp
    return first_rank * width // node == ((last_rank + 1) * width - 1) // node


def _inside_node(setup: Setup, size: int) -> Group:
    device = setup.device
    bytes_per_us = device.intra_node_gb_s * device.intra_node_efficiency * _BYTES_PER_US_IN_GB_S
    return Group(size, device.intra_node_latency_us, bytes_per_us)


def _between_nodes(setup: Setup, size: int, members_per_node: int) -> Group:
    """Members that share a node pool their network rates, up to the rate at which they talk."""
    device = setup.device
    gb_s = members_per_node * setup.inter_node_gbit_s / 8 * device.inter_node_efficiency
    bytes_per_us = gb_s * _BYTES_PER_US_IN_GB_S
    if members_per_node > 1:
        bytes_per_us = min(bytes_per_us, _inside_node(setup, size).bytes_per_us)
    tree_depth = max(1, ((size - 1) // members_per_node).bit_length())
    return Group(size, tree_depth * device.inter_node_latency_us, bytes_per_us)
