"""The ops of each kind of attention, and of the core that they share."""

from functools import singledispatch
from math import prod

from pipeloom.simulator.costs.op import Op, Shape
from pipeloom.simulator.costs.transformer.linear import column_parallel, row_parallel
from pipeloom.simulator.costs.transformer.node import MASK_BYTES, Node, elementwise, in_part
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.layers import AttentionSpec, GroupedQueryAttention


@singledispatch
def attention_nodes(spec: AttentionSpec, work: Workload, window: int) -> list[Node]:
    """A query attends to at most `window` tokens."""
    raise NotImplementedError(f"{type(spec).__name__} has no op list.")


@attention_nodes.register
def _grouped_query(spec: GroupedQueryAttention, work: Workload, window: int) -> list[Node]:
    size, tp = work.value_bytes, work.tp
    shape = (work.batch, work.seq_len, (spec.heads + spec.kv_heads) // tp, spec.head_dim)
    return [
        *column_parallel(work, "qkv_proj", sum(spec.qkv_sections) // tp),
        *([elementwise("qk_norm", shape, 2 * size, 5 * size, size)] if spec.qk_norm else []),
        *([elementwise("rotary", shape, 2 * size, 2 * size)] if spec.rotary else []),
        *_core(spec, work, window),
        *row_parallel(work, "out_proj", spec.heads * spec.head_dim // tp),
    ]


def _core(spec: AttentionSpec, work: Workload, window: int) -> list[Node]:
    if work.flash_attention:
        return in_part("attention_core", [_flash_attention(spec, work, window)])
    return in_part("attention_core", _plain_attention(spec, work))


def _attention_sizes(spec: AttentionSpec, work: Workload) -> tuple[Shape, int, int]:
    """Return the attention's shape, and the bytes of its queries and of its keys."""
    heads, kv_heads = spec.heads // work.tp, spec.kv_heads // work.tp
    head_bytes = work.tokens * spec.head_dim * work.value_bytes
    shape = (work.batch, work.seq_len, heads, kv_heads, spec.head_dim)
    return shape, heads * head_bytes, kv_heads * head_bytes


def _flash_attention(spec: AttentionSpec, work: Workload, window: int) -> Node:
    shape, queries, keys = _attention_sizes(spec, work)
    unmasked = window * (2 * work.seq_len - window + 1) // 2
    product = 2 * work.batch * spec.heads // work.tp * unmasked * spec.head_dim
    inputs = queries + 2 * keys  # The output is saved too, as the next matmul's input.
    return Node(
        Op("attention", shape, 2 * product, inputs + queries, saved_bytes=inputs),
        # Four products for the gradients, and one to make the scores again.
        Op("attention_grad", shape, 5 * product, 2 * (inputs + queries)),
        checkpoint_bytes=inputs,
    )


def _plain_attention(spec: AttentionSpec, work: Workload) -> list[Node]:
    """Every score is computed and stored, masked or not."""
    size = work.value_bytes
    shape, queries, keys = _attention_sizes(spec, work)
    square = (work.batch, spec.heads // work.tp, work.seq_len, work.seq_len)
    count = prod(square)
    flops, scores = 2 * count * spec.head_dim, count * size

    def product(name: str, outputs: int, saved: int) -> Node:
        # Heads are moved in front of the sequence, or back, by a copy.
        moved = scores + 3 * queries + keys
        forward = Op(name, shape, flops, moved, saved, outputs)
        grad = Op(f"{name}_grad", shape, 2 * flops, 2 * moved, outputs=outputs)
        return Node(forward, grad, output_bytes=outputs * size, checkpoint_bytes=saved)

    on_scores = [elementwise("softmax", square, 2 * size, 3 * size, saved=size)]
    if spec.dropout:
        moved, saved = 2 * size + MASK_BYTES, size + MASK_BYTES
        on_scores.append(elementwise("attention_dropout", square, moved, moved, saved))
    return [
        product("attention_scores", count, queries + keys),
        *on_scores,
        product("attention_values", queries // size, keys),
    ]
