"""A transformer's blocks as nodes, each a forward op with its gradient ops.

Sharding follows Megatron: a column-parallel matmul opens each half of a layer, and a row-parallel
one closes it. Saved bytes follow Korthikanti et al. (2022), section 4.
"""

from pipeloom.simulator.costs.transformer.attention import attention_nodes
from pipeloom.simulator.costs.transformer.embedding import embedding_nodes, head_nodes
from pipeloom.simulator.costs.transformer.mlp import mlp_nodes
from pipeloom.simulator.costs.transformer.node import Node, in_part
from pipeloom.simulator.costs.transformer.norms import norm, residual
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.parameters import BlockSpec


def block_nodes(work: Workload, block: BlockSpec) -> list[Node]:
    if block == "embedding":
        return in_part("embedding", embedding_nodes(work))
    if block == "head":
        return in_part("head", head_nodes(work))
    return [
        norm(work, "attention_norm"),
        *in_part("attention", attention_nodes(block.attention, work, block.attended(work.seq_len))),
        residual(work, "attention_residual", block.residual_dropout),
        norm(work, "mlp_norm"),
        *in_part("mlp", mlp_nodes(block.mlp, work)),
        residual(work, "mlp_residual", block.residual_dropout),
    ]
