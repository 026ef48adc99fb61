"""A node is a forward op with its gradient ops."""

from collections.abc import Iterable
from math import prod
from typing import Literal, NamedTuple

from pipeloom.simulator.costs.op import Op, Shape

# The attention's core goes from queries, keys and values to the output projection's input.
# `latent_up` makes those from latent attention's latents. `experts` is a whole expert MLP.
Part = Literal[
    "embedding",
    "norms",
    "attention",
    "latent_up",
    "attention_core",
    "mlp",
    "experts",
    "residual",
    "head",
]
MASK_BYTES = 1


class Node(NamedTuple):
    forward: Op | None
    grad: Op | None
    weight_grad: Op | None = None
    kept_bytes: int = 0  # What the weight gradient needs once the input gradient is done.
    output_bytes: int = 0
    checkpoint_bytes: int = 0  # What it still saves when its part is recomputed.
    part: Part | None = None  # Set on every node of a block.


def in_part(part: Part, nodes: Iterable[Node]) -> list[Node]:
    """Assign the nodes that are not yet in a narrower part."""
    return [node if node.part else node._replace(part=part) for node in nodes]


def elementwise(name: str, shape: Shape, forward: int, backward: int, saved: int = 0) -> Node:
    """The sizes are bytes per element of `shape`."""
    count = prod(shape)
    return Node(
        Op(name, shape, bytes=count * forward, saved_bytes=count * saved),
        Op(f"{name}_grad", shape, bytes=count * backward),
    )
