"""Cross-entropy over a vocabulary that is split over tensor-parallel peers.

The arithmetic is fp32, but on a few rows at a time, so no fp32 copy of the logits is ever held. The
backward turns the saved logits into their gradient in place, unless something else can see them.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.autograd.function import Function, once_differentiable
from pipeloom.executor.base.compilation import compiled
from pipeloom.executor.parallel.tensor.peers import Peers
from pipeloom.executor.parallel.tensor.token_ids import check_range, local_indices
from pipeloom.simulator.base.errors import InputError

IGNORED = -100  # A target that the loss does not count, as in torch.

_CHUNKS = 32
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 << 16, 1 << 24  # Of a chunk.


def counted_targets(targets: Tensor) -> Tensor:
    """Return the count that `cross_entropy` will."""
    return (targets != IGNORED).sum()


def cross_entropy(
    logits: Tensor, targets: Tensor, peers: Peers, vocab: int, compiles: bool = False
) -> tuple[Tensor, Tensor]:
    """Like `vocab_parallel_cross_entropy`, but the logits must not change before the backward."""
    if logits.shape[:-1] != targets.shape:
        raise InputError(
            f"targets of shape {list(targets.shape)} do not fit logits of shape "
            f"{list(logits.shape)}. There should be one target per token."
        )
    logits, targets = logits.reshape(-1, logits.size(-1)), targets.reshape(-1, 1).long()
    counted = targets != IGNORED
    targets = targets * counted
    check_range(targets, vocab, "target")
    return _CrossEntropy.apply(logits, targets, counted, vocab, peers, compiles), counted.sum()


class _CrossEntropy(Function):
    """Apart from the logits, every tensor is a column: one number per token."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        counted: Tensor,
        vocab: int,
        peers: Peers,
        compiles: bool,
    ) -> Tensor:
        logits, share = logits.detach(), logits.size(1)
        ctx.words, ctx.compiles = min(share, max(0, vocab - peers.rank * share)), compiles
        words = logits[:, : ctx.words]  # Without the padding.
        nothing = torch.full_like(logits[:, :1], -math.inf)
        largest = words.amax(1, keepdim=True) if ctx.words else nothing
        largest = largest.to(torch.promote_types(logits.dtype, torch.float32))
        if peers.size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, peers.group)
        columns, foreign = local_indices(targets, share, peers)
        own = logits.gather(1, columns) - largest
        exp_sums = compiled(_exp_sums) if compiles else _exp_sums
        sums = torch.stack((exp_sums(words, largest), own.masked_fill(foreign, 0)))
        if peers.size > 1:
            dist.all_reduce(sums, group=peers.group)
        total, picked = sums
        # softmax − one-hot, at the column that was picked.
        own_grad = (own.exp() / total - (~foreign).to(total.dtype)) * counted
        ctx.save_for_backward(logits, largest, counted / total, columns, own_grad)
        losses: Tensor = total.log() - picked
        return losses.masked_fill_(~counted, 0).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, largest, scale, columns, own_grad = ctx.saved_tensors
        if not _may_overwrite(logits):
            logits = logits.clone(memory_format=torch.contiguous_format)
        (compiled(_softmax_) if ctx.compiles else _softmax_)(logits, largest, scale * grad)
        logits.scatter_(1, columns, (own_grad * grad).to(logits.dtype))
        logits[:, ctx.words :].zero_()
        return logits, None, None, None, None, None


def _may_overwrite(saved: Tensor) -> bool:
    """Say whether no other tensor shares a saved tensor's memory, and no other backward follows."""
    storage = saved.untyped_storage()
    alone = torch._C._storage_Use_Count(storage._cdata) == 2  # `saved` and `storage`.
    kept = torch._C._autograd._get_current_graph_task_keep_graph()
    return alone and not kept and saved.is_contiguous()


def _exp_sums(logits: Tensor, largest: Tensor) -> Tensor:
    chunks = _chunks(logits, largest)
    return torch.cat([(rows - top).exp_().sum(1, keepdim=True) for rows, top in chunks])


def _softmax_(logits: Tensor, largest: Tensor, scale: Tensor) -> None:
    for rows, top, factor in _chunks(logits, largest, scale):
        rows.copy_((rows - top).exp_().mul_(factor))


def _chunks(logits: Tensor, *columns: Tensor) -> Iterable[tuple[Tensor, ...]]:
    if torch.compiler.is_compiling():  # A fused kernel keeps its fp32 values in registers.
        return [(logits, *columns)]
    elements = min(max(logits.numel() // _CHUNKS, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    rows = max(1, elements // max(1, logits.size(1)))
    return zip(*(tensor.split(rows) for tensor in (logits, *columns)))
