"""The two ends of the model: the embedding, and the head with its loss."""

from math import prod

from pipeloom.simulator.costs.op import Exchange, Op, Shape
from pipeloom.simulator.costs.transformer.linear import column_parallel, sum_partials
from pipeloom.simulator.costs.transformer.node import Node
from pipeloom.simulator.costs.transformer.norms import norm
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload
from pipeloom.simulator.spec.models.parameters import vocab_shard

TOKEN_BYTES = 8


def embedding_nodes(work: Workload) -> list[Node]:
    work = work._replace(fp8=False)  # FP8 is for the layers alone.
    model, size = work.model, work.value_bytes
    values = work.tokens * model.hidden
    rows = vocab_shard(model, work.tp)
    shape: Shape = (work.batch, work.seq_len, rows, model.hidden)
    # The gradient is scattered into a dense matrix of zeros, which is then accumulated.
    scatter_bytes = values * size + rows * model.hidden * 2 * (size + work.grad_bytes)
    lookup = Node(
        Op("embedding", shape, bytes=2 * values * size, saved_bytes=work.tokens * TOKEN_BYTES),
        grad=None,
        weight_grad=Op("embedding_weight_grad", shape, bytes=scatter_bytes),
        kept_bytes=values * size,
        output_bytes=values * size,
    )
    if not model.learned_positions:
        return [lookup, *sum_partials(work)]
    shape = work.residual_shape
    stream_bytes = prod(shape) * size
    positions = Node(
        Op("positions", shape, bytes=3 * stream_bytes),
        grad=None,
        weight_grad=Op("positions_weight_grad", shape, bytes=2 * stream_bytes),
    )
    return [lookup, *sum_partials(work), positions]


def head_nodes(work: Workload) -> list[Node]:
    work = work._replace(fp8=False)
    width = vocab_shard(work.model, work.tp)
    logits = work.tokens * width * work.value_bytes
    # A fused cross-entropy: the logits keep their dtype, and their gradient overwrites them.
    shape = (work.batch, work.seq_len, width)
    # Peers agree on each token's largest logit, its target's logit and its sum of exponentials.
    inner = (Exchange("all_reduce", "tp", work.tokens * FP32_BYTES),) * 3 if work.tp > 1 else ()
    loss = Node(
        Op("loss", shape, bytes=3 * logits, saved_bytes=logits, inner=inner),
        Op("loss_grad", shape, bytes=2 * logits),
    )
    return [norm(work, "final_norm"), *column_parallel(work, "lm_head", width), loss]
