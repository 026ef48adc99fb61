"""The kernels that a framework runs for an op. Nodes are written as Megatron's fused kernels."""

from math import prod
from typing import NamedTuple

from pipeloom.simulator.costs.op import Op
from pipeloom.simulator.costs.transformer.node import MASK_BYTES, Node
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.framework import FusedOp


class _Eager(NamedTuple):
    """What composing an op from PyTorch's operators adds, in bytes per 16-bit element."""

    forward: int
    backward: int
    saved: int
    scratch: int  # Held for a moment in the backward.
    kernels: int  # In all, in each pass.


_EAGER: dict[FusedOp, _Eager] = {
    # To fp32, square, mean, scale, back to 16 bits, gain. It saves the fp32 and the scaled values.
    "norms": _Eager(32, 70, 4, 12, 8),
    # To fp32, a complex product, and back, for the queries and for the keys.
    "rotary": _Eager(16, 16, 0, 0, 6),
    # A gate's function and its product are two kernels, and the first one's result is saved.
    "activation": _Eager(4, 8, 2, 2, 2),
    # The dropout is a kernel before the add.
    "residual": _Eager(4, 0, 0, 0, 2),
    # The logits go to fp32, and their log-softmax is saved beside them. The backward fills a
    # gradient for that, makes the logits' from it, and casts it.
    "loss": _Eager(12, 18, 4, 8, 4),
}
# Passes over the attention scores outside a fused kernel: the product's, the mask's, the
# softmax's, the dropout's and the next product's.
_SCORE_PASSES = 1 + 2 + 2 + 2 + 1


def as_run(work: Workload, node: Node) -> Node:
    """Return the node as the workload's framework runs it."""
    if node.forward is None or node.grad is None:
        return node
    forward, grad, name = node.forward, node.grad, node.forward.name
    if name == "attention_dropout" and not work.drops:
        return node._replace(forward=_idle(forward), grad=_idle(grad))
    if name == "attention" and work.model.dropout and not work.framework.flash_dropout:
        forward, grad = _storing_scores(work, forward, grad)
    elif (kind := _unfused_kind(work, forward)) is not None:
        eager, count = _EAGER[kind], prod(forward.shape)
        forward = forward._replace(
            bytes=forward.bytes + count * eager.forward,
            saved_bytes=forward.saved_bytes + count * eager.saved,
            kernels=eager.kernels,
        )
        grad = grad._replace(
            bytes=grad.bytes + count * eager.backward,
            scratch_bytes=count * eager.scratch,
            kernels=eager.kernels,
        )
    return node._replace(forward=forward, grad=grad)


def _unfused_kind(work: Workload, op: Op) -> FusedOp | None:
    """Return what the op is, if it runs as several kernels."""
    last_word = op.name.rpartition("_")[2]
    kind: FusedOp
    if last_word == "loss":  # It lies outside the layers, which are what `compile` covers.
        return None if "loss" in work.framework.fused else "loss"
    if last_word == "norm":
        kind = "norms"
    elif last_word == "rotary":
        kind = "rotary"
    elif last_word == "activation" and op.saved_bytes > prod(op.shape) * work.value_bytes:
        kind = "activation"  # It saves two inputs, so it is gated.
    elif last_word == "residual" and op.saved_bytes:  # All that it saves is a dropout's mask.
        kind = "residual"
    else:
        return None
    return None if work.fuses(kind) else kind


def _idle(op: Op) -> Op:
    return op._replace(bytes=0, saved_bytes=0, kernels=0)


def _storing_scores(work: Workload, forward: Op, grad: Op) -> tuple[Op, Op]:
    """Every score is made, masked or not, and made again in the backward."""
    batch, tokens, heads, _, head_dim = forward.shape[:5]
    count, size = batch * heads * tokens * tokens, work.value_bytes
    product, moved = 2 * count * head_dim, count * (_SCORE_PASSES * size + MASK_BYTES)
    # The softmax's result, the mask, what the dropout leaves, and one more tensor in flight.
    held = count * (3 * size + MASK_BYTES)
    return (
        forward._replace(flops=2 * product, side_bytes=moved, scratch_bytes=held, kernels=6),
        grad._replace(flops=6 * product, side_bytes=2 * moved, scratch_bytes=held, kernels=12),
    )
