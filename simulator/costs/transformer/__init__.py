"""A transformer's blocks as nodes, each a forward op with its gradient ops.

Sharding follows Megatron: a column-parallel matmul opens each half of a layer, and a row-parallel
one closes it. Saved bytes follow Korthikanti et al. (2022), section 4.
"""

from pipeloom.simulator.costs.transformer.embedding import embedding_nodes, head_nodes
from pipeloom.simulator.costs.transformer.layer import layer_nodes
from pipeloom.simulator.costs.transformer.lora import with_lora
from pipeloom.simulator.costs.transformer.mtp import in_head, mtp_nodes
from pipeloom.simulator.costs.transformer.node import Node, in_part
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.parameters import BlockSpec


def block_nodes(work: Workload, block: BlockSpec) -> list[Node]:
    nodes = _plain_nodes(work, block)
    return [*with_lora(work, work.lora, block, nodes)] if work.lora else nodes


def _plain_nodes(work: Workload, block: BlockSpec) -> list[Node]:
    if block == "embedding":
        return in_part("embedding", embedding_nodes(work))
    if block == "head":
        return in_head(head_nodes(work)) + mtp_nodes(work)
    return layer_nodes(work, block)
