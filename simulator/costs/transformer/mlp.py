"""The ops of each kind of MLP."""

from functools import singledispatch

from pipeloom.simulator.costs.transformer.activation import activation
from pipeloom.simulator.costs.transformer.experts import routed_nodes
from pipeloom.simulator.costs.transformer.linear import column_parallel, row_parallel
from pipeloom.simulator.costs.transformer.node import Node, in_part
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.layers import DenseMlp, Sublayer


@singledispatch
def mlp_nodes(mlp: Sublayer, work: Workload) -> list[Node]:
    raise NotImplementedError(f"{type(mlp).__name__} has no op list.")


@mlp_nodes.register
def _dense(mlp: DenseMlp, work: Workload) -> list[Node]:
    width = mlp.ffn_hidden // work.tp
    return [
        *column_parallel(work, "up_proj", len(mlp.up_sections) * width),
        activation(mlp, work, "activation", (work.batch, work.seq_len, width)),
        *row_parallel(work, "down_proj", width),
    ]


@mlp_nodes.register
def _experts(mlp: ExpertMlp, work: Workload) -> list[Node]:
    shared = _dense(mlp.shared, work) if mlp.shared else []
    return in_part("experts", [*routed_nodes(mlp, work), *shared])
