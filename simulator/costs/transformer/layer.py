"""A layer: its attention and its MLP, with their norms and residual adds."""

from typing import Literal

from pipeloom.simulator.costs.transformer.attention import attention_nodes
from pipeloom.simulator.costs.transformer.mlp import mlp_nodes
from pipeloom.simulator.costs.transformer.node import Node, in_part
from pipeloom.simulator.costs.transformer.norms import norm, residual
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.layers import LayerSpec


def layer_nodes(work: Workload, layer: LayerSpec) -> list[Node]:
    return attention_half(work, layer) + half(work, layer, "mlp", mlp_nodes(layer.mlp, work))


def attention_half(work: Workload, layer: LayerSpec) -> list[Node]:
    attention = attention_nodes(layer.attention, work, layer.attended(work.whole_seq_len))
    if layer.parallel and (last := attention[-1].forward) and last.collective:
        attention.pop()  # Tensor-parallel peers sum both halves' partial results at once.
    return half(work, layer, "attention", attention)


def half(
    work: Workload, layer: LayerSpec, name: Literal["attention", "mlp"], nodes: list[Node]
) -> list[Node]:
    """Return the nodes between their norms, with the residual add."""
    before, after = layer.norms_around(name)
    return [
        *(norm(work, each) for each in before),
        *in_part(name, nodes),
        *(norm(work, each) for each in after),
        residual(work, f"{name}_residual", layer.residual_dropout),
    ]
