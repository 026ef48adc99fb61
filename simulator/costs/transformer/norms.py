"""The ops on the residual stream: norms, and the adds that end each half of a layer."""

from pipeloom.simulator.costs.transformer.node import MASK_BYTES, Node, elementwise
from pipeloom.simulator.costs.workload import Workload


def norm(work: Workload, name: str) -> Node:
    stream, size = work.residual_bytes, work.value_bytes
    # The backward reads the input and the gradient twice: for the input, and for the gain.
    node = elementwise(name, work.residual_shape, stream + size, 3 * stream + 2 * size, stream)
    return node._replace(part="norms")


def residual(work: Workload, name: str, dropout: bool) -> Node:
    """Bias, dropout and add. The backward also sums the gradients of the two branches."""
    stream, size = work.residual_bytes, work.value_bytes
    dropout = dropout and work.drops
    mask = MASK_BYTES if dropout else 0
    backward = 3 * stream + (stream + 2 * size + mask if dropout else 0)
    node = elementwise(name, work.residual_shape, 2 * stream + size + mask, backward, mask)
    return node._replace(part="residual")
