"""The ops of each kind of attention, around the core that they share."""

from functools import singledispatch

from pipeloom.simulator.costs.op import Op
from pipeloom.simulator.costs.transformer.attention_core import Core
from pipeloom.simulator.costs.transformer.context_parallel import core_nodes
from pipeloom.simulator.costs.transformer.linear import column_parallel, linear, row_parallel
from pipeloom.simulator.costs.transformer.node import Node, elementwise, in_part
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.layers import (
    AttentionSpec,
    GroupedQueryAttention,
    LatentAttention,
)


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
        # Where only a part of each head is rotated, the rest is copied.
        *([elementwise("rotary", shape, 2 * size, 2 * size)] if spec.rotary else []),
        *_core_and_output(spec, work, window),
    ]


@attention_nodes.register
def _latent(spec: LatentAttention, work: Workload, window: int) -> list[Node]:
    """Every tensor-parallel peer makes the latents of the tokens that it holds."""
    size, tp, rope = work.value_bytes, work.tp, spec.rotary.dim
    batch, held, hidden = work.residual_shape

    def down(name: str, latent: int, outputs: int) -> list[Node]:
        return [
            linear(work._replace(seq_len=held), f"{name}_down_proj", hidden, outputs),
            elementwise(f"{name}_latent_norm", (batch, held, latent), 2 * size, 5 * size, size),
        ]

    def up(name: str, latent: int, outputs: int) -> list[Node]:
        nodes = column_parallel(work, f"{name}_up_proj", outputs // tp, latent)
        return in_part("latent_up", map(_keeping_its_input, nodes))

    kv_down = down("kv", spec.kv_latent, spec.kv_latent + rope)
    kv_down[0] = _sharing_its_input(kv_down[0])
    if spec.q_latent:
        nodes = down("q", spec.q_latent, spec.q_latent) + kv_down
        nodes += up("q", spec.q_latent, spec.q_width)
    else:
        nodes = column_parallel(work, "q_proj", spec.q_width // tp) + kv_down
    # Rotating also joins each head's query and key from their two parts, and copies out its value.
    shape = (batch, work.seq_len, spec.heads // tp, 2 * spec.head_dim + spec.v_head_dim)
    rotary = elementwise("rotary", shape, 2 * size, 2 * size)
    if not spec.q_latent:  # No latent gives the queries again.
        rotary = rotary._replace(checkpoint_bytes=work.tokens * spec.q_width // tp * size)
    return [
        *nodes,
        *up("kv", spec.kv_latent, spec.kv_width),
        *in_part("latent_up", [rotary]),
        *_core_and_output(spec, work, window),
    ]


def _core_and_output(spec: AttentionSpec, work: Workload, window: int) -> list[Node]:
    return [
        *in_part("attention_core", core_nodes(Core.of(spec, work), work, window)),
        *row_parallel(work, "out_proj", spec.heads * spec.value_dim // work.tp),
    ]


def _saved_bytes(op: Op | None) -> int:
    return op.saved_bytes if op else 0


def _keeping_its_input(node: Node) -> Node:
    return node._replace(checkpoint_bytes=_saved_bytes(node.forward))


def _sharing_its_input(node: Node) -> Node:
    """The queries' projection has saved that input already."""
    forward = node.forward and node.forward._replace(saved_bytes=0)
    return node._replace(forward=forward, kept_bytes=node.kept_bytes - _saved_bytes(node.forward))
