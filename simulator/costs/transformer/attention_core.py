"""The core of every kind of attention: from queries, keys and values to the heads' outputs."""

from math import prod
from typing import NamedTuple, Self

from pipeloom.simulator.costs.op import Op, Shape
from pipeloom.simulator.costs.transformer.node import MASK_BYTES, Node, elementwise
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.layers import AttentionSpec


class Core(NamedTuple):
    """The sizes that one GPU's core works on."""

    batch: int
    seq_len: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    value_bytes: int
    dropout: bool

    @classmethod
    def of(cls, spec: AttentionSpec, work: Workload) -> Self:
        heads = spec.heads // work.tp, spec.kv_heads // work.tp
        dims = spec.head_dim, spec.value_dim
        return cls(work.batch, work.seq_len, *heads, *dims, work.value_bytes, spec.dropout)

    @property
    def shape(self) -> Shape:
        shape = (self.batch, self.seq_len, self.heads, self.kv_heads, self.head_dim)
        return shape if self.value_dim == self.head_dim else (*shape, self.value_dim)

    def tensor_bytes(self, heads: int, dim: int) -> int:
        return self.batch * self.seq_len * heads * dim * self.value_bytes

    @property
    def query_bytes(self) -> int:
        return self.tensor_bytes(self.heads, self.head_dim)

    @property
    def key_value_bytes(self) -> int:
        return self.tensor_bytes(self.kv_heads, self.head_dim + self.value_dim)

    @property
    def input_bytes(self) -> int:
        return self.query_bytes + self.key_value_bytes

    @property
    def output_bytes(self) -> int:
        return self.tensor_bytes(self.heads, self.value_dim)


def unmasked_scores(tokens: int, window: int) -> int:
    """Count one head's scores among a sequence's first `tokens`, under a causal window."""
    window = min(window, tokens)
    return window * (2 * tokens - window + 1) // 2


def flash_attention(core: Core, scores: int) -> Node:
    """`scores` are the unmasked ones of one head and sequence."""
    flops = 2 * core.batch * core.heads * scores
    with_keys, with_values = flops * core.head_dim, flops * core.value_dim
    # The output is saved too, as the next matmul's input.
    inputs, moved = core.input_bytes, core.input_bytes + core.output_bytes
    keys = max(1, scores // core.seq_len)
    return Node(
        Op("attention", core.shape, with_keys + with_values, moved, saved_bytes=inputs, keys=keys),
        # Four products for the gradients, and one to make the scores again.
        Op("attention_grad", core.shape, 3 * with_keys + 2 * with_values, 2 * moved, keys=keys),
        checkpoint_bytes=inputs,
    )


def plain_attention(core: Core) -> list[Node]:
    """Every score is computed and stored, masked or not."""
    size = core.value_bytes
    square = (core.batch, core.heads, core.seq_len, core.seq_len)
    count = prod(square)

    def product(name: str, dim: int, outputs: int, also_saved: int) -> Node:
        flops, operand = 2 * count * dim, core.tensor_bytes(core.kv_heads, dim)
        # Heads are moved in front of the sequence, or back, by a copy.
        moved = count * size + 3 * core.tensor_bytes(core.heads, dim) + operand
        saved = operand + also_saved
        forward = Op(name, core.shape, flops, moved, saved, outputs)
        grad = Op(f"{name}_grad", core.shape, 2 * flops, 2 * moved, outputs=outputs)
        return Node(forward, grad, output_bytes=outputs * size, checkpoint_bytes=saved)

    on_scores = [elementwise("softmax", square, 2 * size, 3 * size, saved=size)]
    if core.dropout:
        moved, saved = 2 * size + MASK_BYTES, size + MASK_BYTES
        on_scores.append(elementwise("attention_dropout", square, moved, moved, saved))
    return [
        product("attention_scores", core.head_dim, count, core.query_bytes),
        *on_scores,
        product("attention_values", core.value_dim, core.output_bytes // size, 0),
    ]


def local_attention(core: Core, window: int, flash: bool) -> list[Node]:
    """Return the core of a GPU that holds its heads' whole sequence."""
    if flash:
        return [flash_attention(core, unmasked_scores(core.seq_len, window))]
    return plain_attention(core)
