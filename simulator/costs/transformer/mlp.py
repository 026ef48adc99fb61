"""The ops of each kind of MLP."""

from functools import singledispatch

from pipeloom.simulator.costs.transformer.linear import column_parallel, row_parallel
from pipeloom.simulator.costs.transformer.node import Node, elementwise
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.layers import DenseMlp, Sublayer


@singledispatch
def mlp_nodes(mlp: Sublayer, work: Workload) -> list[Node]:
    raise NotImplementedError(f"{type(mlp).__name__} has no op list.")


@mlp_nodes.register
def _dense(mlp: DenseMlp, work: Workload) -> list[Node]:
    width, sections, size = mlp.ffn_hidden // work.tp, len(mlp.up_sections), work.value_bytes
    shape, inputs = (work.batch, work.seq_len, width), sections * size
    return [
        *column_parallel(work, "up_proj", sections * width),
        elementwise("activation", shape, inputs + size, size + (2 + mlp.bias) * inputs, inputs),
        *row_parallel(work, "down_proj", width),
    ]
