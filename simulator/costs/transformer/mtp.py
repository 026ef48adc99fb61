"""The ops of the multi-token prediction modules, which run in the head's block."""

from pipeloom.simulator.costs.op import Exchange, Op
from pipeloom.simulator.costs.transformer.embedding import embedding_nodes, head_nodes
from pipeloom.simulator.costs.transformer.layer import layer_nodes
from pipeloom.simulator.costs.transformer.linear import column_parallel
from pipeloom.simulator.costs.transformer.node import Node
from pipeloom.simulator.costs.transformer.norms import norm
from pipeloom.simulator.costs.workload import Workload


def mtp_nodes(work: Workload) -> list[Node]:
    """Each joins the hidden state to the next token's embedding, and runs a layer and the head."""
    model = work.model
    if not model.mtp_layers:
        return []
    projection = column_parallel(work, "mtp_proj", model.hidden // work.tp, 2 * model.hidden)
    if work.tp > 1:  # The layer needs the whole width.
        size = work.tokens * model.hidden * work.value_bytes
        shape = (work.tp, work.batch, work.seq_len, model.hidden)
        gather = Op("all_gather", shape, bytes=size, collective=Exchange("all_gather", "tp", size))
        projection.append(Node(gather, None))
    norms = [norm(work, "mtp_embedding_norm"), norm(work, "mtp_hidden_norm")]
    return model.mtp_layers * [
        *in_head([*embedding_nodes(work), *norms, *projection]),
        *layer_nodes(work, model.layer_specs[-1]),
        *in_head(head_nodes(work)),
    ]


def in_head(nodes: list[Node]) -> list[Node]:
    """Put all the nodes in the head's part, norms too, which is never recomputed."""
    return [node._replace(part="head") for node in nodes]
