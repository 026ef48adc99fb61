"""The activation between an MLP's two matmuls."""

from pipeloom.simulator.costs.op import Shape
from pipeloom.simulator.costs.transformer.node import Node, elementwise
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.layers import DenseMlp


def activation(mlp: DenseMlp, work: Workload, name: str, shape: Shape) -> Node:
    """`shape` is its output's. A gated one reads two inputs of that shape."""
    size = work.value_bytes
    inputs = len(mlp.up_sections) * size
    return elementwise(name, shape, inputs + size, size + (2 + mlp.bias) * inputs, inputs)
