"""A transformer's embedding, layer and head as nodes: each a forward op with its gradient ops.

Sharding follows Megatron: a column-parallel matmul opens each half of a layer, and a row-parallel
one closes it. Saved bytes follow Korthikanti et al. (2022), section 4.
"""

from math import prod
from typing import NamedTuple

from pipeloom.simulator.costs.op import Exchange, Op, Shape
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload
from pipeloom.simulator.spec.mesh import CollectiveKind
from pipeloom.simulator.spec.models.parameters import qkv_width, up_width, vocab_shard

_MASK_BYTES = 1
_TOKEN_BYTES = 8
_ACCUMULATE_BYTES = 2 * FP32_BYTES  # A weight gradient is read and written in fp32.


class Node(NamedTuple):
    forward: Op | None
    grad: Op | None
    weight_grad: Op | None = None
    kept_bytes: int = 0  # What the weight gradient needs once the input gradient is done.
    output_bytes: int = 0
    # In the attention core, which selective recomputation redoes: what it saves even so.
    checkpoint_bytes: int | None = None


def embedding_nodes(work: Workload) -> list[Node]:
    model, size = work.model, work.value_bytes
    values = work.tokens * model.hidden
    rows = vocab_shard(model, work.tp)
    shape: Shape = (work.batch, work.seq_len, rows, model.hidden)
    # The gradient is scattered into a dense matrix of zeros, which is then accumulated.
    scatter_bytes = values * size + rows * model.hidden * (2 * size + _ACCUMULATE_BYTES)
    lookup = Node(
        Op("embedding", shape, bytes=2 * values * size, saved_bytes=work.tokens * _TOKEN_BYTES),
        grad=None,
        weight_grad=Op("embedding_weight_grad", shape, bytes=scatter_bytes),
        kept_bytes=values * size,
        output_bytes=values * size,
    )
    if model.gated_mlp:
        return [lookup, *_leave_shards(work)]
    shape = work.residual_shape
    stream_bytes = prod(shape) * size
    positions = Node(
        Op("positions", shape, bytes=3 * stream_bytes),
        grad=None,
        weight_grad=Op("positions_weight_grad", shape, bytes=2 * stream_bytes),
    )
    return [lookup, *_leave_shards(work), positions]


def layer_nodes(work: Workload) -> list[Node]:
    model, tp = work.model, work.tp
    return [
        _norm(work, "attention_norm"),
        *_column_parallel(work, "qkv_proj", qkv_width(model) // tp),
        *_on_queries_and_keys(work),
        *([_flash_attention(work)] if work.flash_attention else _plain_attention(work)),
        *_row_parallel(work, "out_proj", model.heads * model.head_dim // tp),
        _residual(work, "attention_residual"),
        _norm(work, "mlp_norm"),
        *_column_parallel(work, "up_proj", up_width(model) // tp),
        _activation(work),
        *_row_parallel(work, "down_proj", model.ffn_hidden // tp),
        _residual(work, "mlp_residual"),
    ]


def head_nodes(work: Workload) -> list[Node]:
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
    return [_norm(work, "final_norm"), *_column_parallel(work, "lm_head", width), loss]


def _elementwise(name: str, shape: Shape, forward: int, backward: int, saved: int = 0) -> Node:
    """The sizes are bytes per element of `shape`."""
    count = prod(shape)
    return Node(
        Op(name, shape, bytes=count * forward, saved_bytes=count * saved),
        Op(f"{name}_grad", shape, bytes=count * backward),
    )


def _norm(work: Workload, name: str) -> Node:
    stream, size = work.residual_bytes, work.value_bytes
    # The backward reads the input and the gradient twice: for the input, and for the gain.
    return _elementwise(name, work.residual_shape, stream + size, 3 * stream + 2 * size, stream)


def _residual(work: Workload, name: str) -> Node:
    """Bias, dropout and add. The backward also sums the gradients of the two branches."""
    stream, size = work.residual_bytes, work.value_bytes
    forward, backward = 2 * stream + size, 3 * stream
    if work.model.gated_mlp and not work.model.dropout:
        return _elementwise(name, work.residual_shape, forward, backward)
    backward += stream + 2 * size + _MASK_BYTES
    return _elementwise(name, work.residual_shape, forward + _MASK_BYTES, backward, _MASK_BYTES)


def _activation(work: Workload) -> Node:
    model, size = work.model, work.value_bytes
    shape = (work.batch, work.seq_len, model.ffn_hidden // work.tp)
    inputs = size * up_width(model) // model.ffn_hidden
    backward = size + (2 + model.mlp_bias) * inputs
    return _elementwise("activation", shape, inputs + size, backward, saved=inputs)


def _on_queries_and_keys(work: Workload) -> list[Node]:
    model, size = work.model, work.value_bytes
    shape = (work.batch, work.seq_len, (model.heads + model.kv_heads) // work.tp, model.head_dim)
    norm = [_elementwise("qk_norm", shape, 2 * size, 5 * size, size)] if model.qk_norm else []
    return norm + ([_elementwise("rotary", shape, 2 * size, 2 * size)] if model.gated_mlp else [])


def _attention_sizes(work: Workload) -> tuple[Shape, int, int]:
    """Return the attention's shape, and the bytes of its queries and of its keys."""
    model = work.model
    heads, kv_heads = model.heads // work.tp, model.kv_heads // work.tp
    head_bytes = work.tokens * model.head_dim * work.value_bytes
    shape = (work.batch, work.seq_len, heads, kv_heads, model.head_dim)
    return shape, heads * head_bytes, kv_heads * head_bytes


def _flash_attention(work: Workload) -> Node:
    model = work.model
    shape, queries, keys = _attention_sizes(work)
    window = min(model.sliding_window or work.seq_len, work.seq_len)
    unmasked = window * (2 * work.seq_len - window + 1) // 2
    product = 2 * work.batch * model.heads // work.tp * unmasked * model.head_dim
    inputs = queries + 2 * keys  # The output is saved too, as the next matmul's input.
    return Node(
        Op("attention", shape, 2 * product, inputs + queries, saved_bytes=inputs),
        # Four products for the gradients, and one to make the scores again.
        Op("attention_grad", shape, 5 * product, 2 * (inputs + queries)),
        checkpoint_bytes=inputs,
    )


def _plain_attention(work: Workload) -> list[Node]:
    """Every score is computed and stored, masked or not."""
    model, size = work.model, work.value_bytes
    shape, queries, keys = _attention_sizes(work)
    square = (work.batch, model.heads // work.tp, work.seq_len, work.seq_len)
    count = prod(square)
    flops, scores = 2 * count * model.head_dim, count * size

    def product(name: str, outputs: int, saved: int) -> Node:
        # Heads are moved in front of the sequence, or back, by a copy.
        moved = scores + 3 * queries + keys
        forward = Op(name, shape, flops, moved, saved, outputs)
        grad = Op(f"{name}_grad", shape, 2 * flops, 2 * moved, outputs=outputs)
        return Node(forward, grad, output_bytes=outputs * size, checkpoint_bytes=saved)

    on_scores = [_elementwise("softmax", square, 2 * size, 3 * size, saved=size)]
    if not model.gated_mlp:
        moved, saved = 2 * size + _MASK_BYTES, size + _MASK_BYTES
        on_scores.append(_elementwise("attention_dropout", square, moved, moved, saved))
    return [
        product("attention_scores", count, queries + keys),
        *(node._replace(checkpoint_bytes=0) for node in on_scores),
        product("attention_values", queries // size, keys),
    ]


def _linear(
    work: Workload, name: str, inputs: int, outputs: int, gather: Exchange | None = None
) -> Node:
    """With `gather`, the input is saved as a shard and gathered again for the weight gradient."""
    tokens, size = work.tokens, work.value_bytes
    shape = (work.batch, work.seq_len, inputs, outputs)
    weights = inputs * outputs
    flops, activations = 2 * tokens * weights, tokens * (inputs + outputs) * size
    saved = tokens * inputs * size // (work.tp if gather else 1)
    return Node(
        Op(name, shape, flops, activations + weights * size, saved, tokens * outputs),
        Op(f"{name}_grad", shape, flops, activations + weights * size, outputs=tokens * inputs),
        Op(
            f"{name}_weight_grad",
            shape,
            flops,
            activations + weights * _ACCUMULATE_BYTES,
            outputs=weights,
            inner=(gather,) if gather else (),
        ),
        kept_bytes=saved + tokens * outputs * size,
        output_bytes=tokens * outputs * size,
    )


def _column_parallel(work: Workload, name: str, outputs: int) -> list[Node]:
    hidden = work.model.hidden
    if work.sequence_parallel:
        gather = _collective(work, "all_gather")
        entry = Node(gather, _collective(work, "reduce_scatter"))
        return [entry, _linear(work, name, hidden, outputs, gather.collective)]
    linear = _linear(work, name, hidden, outputs)
    return [Node(None, _collective(work, "all_reduce")), linear] if work.tp > 1 else [linear]


def _row_parallel(work: Workload, name: str, inputs: int) -> list[Node]:
    return [_linear(work, name, inputs, work.model.hidden), *_leave_shards(work)]


def _leave_shards(work: Workload) -> list[Node]:
    """Sum the peers' partial results."""
    if work.sequence_parallel:
        return [Node(_collective(work, "reduce_scatter"), _collective(work, "all_gather"))]
    return [Node(_collective(work, "all_reduce"), None)] if work.tp > 1 else []


def _collective(work: Workload, kind: CollectiveKind) -> Op:
    size = work.tokens * work.model.hidden * work.value_bytes
    shape = (work.tp, work.batch, work.seq_len, work.model.hidden)
    return Op(kind, shape, bytes=size, collective=Exchange(kind, "tp", size))
