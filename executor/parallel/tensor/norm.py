"""The p-norm of a tensor whose first dimension is split over a group, without gathering it."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.autograd.function import Function, once_differentiable
from pipeloom.executor.parallel.tensor.peers import Group, process_group
from pipeloom.simulator.base.errors import InputError


def p_norm(
    shard: Tensor, p: float, group: Group | None, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    """Return `torch.linalg.vector_norm` of the tensor that the group's shards make up.

    Shards may be uneven or empty. The result is replicated for `dim` None or 0, and sharded
    otherwise. The backward exchanges nothing: it expects the same gradient of a replicated result
    on every rank. A `group` of None is the default group.
    """
    if not (p >= 0 or p == -math.inf):
        raise InputError(f"p_norm: p should be 0, positive, inf or -inf, not {p}.")
    if not shard.is_floating_point():
        raise InputError(f"p_norm: the tensor should hold floats, not {shard.dtype}.")
    if dim is not None and not -shard.ndim <= dim < shard.ndim:
        raise InputError(f"p_norm: there is no dim {dim} in a tensor of {shard.ndim} dimensions.")
    if dim is not None and dim % shard.ndim:
        own: Tensor = torch.linalg.vector_norm(shard, p, dim, keepdim, dtype=_wide(shard))
        return own.to(shard.dtype)
    # Either way, the norm runs down the first dimension of `rows`.
    rows = shard.reshape(-1) if dim is None else shard
    norm: Tensor = (_Extreme if math.isinf(p) else _PowerSum).apply(rows, p, process_group(group))
    if not keepdim:
        return norm
    return norm.reshape([1] * shard.ndim) if dim is None else norm.unsqueeze(0)


def _wide(shard: Tensor) -> torch.dtype:
    """Squares overflow fp16 long before the norm does."""
    return torch.promote_types(shard.dtype, torch.float32)


class _PowerSum(Function):
    """A finite p: the ranks add up their sums of |x|^p, or for p = 0 their counts."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, p: float, group: dist.ProcessGroup | None) -> Tensor:
        if p == 0:
            total = rows.count_nonzero(0).double()
        else:
            total = torch.linalg.vector_norm(rows, p, 0, dtype=_wide(rows)).double() ** p
        dist.all_reduce(total, group=group)
        norm = total ** (1 / p) if p else total
        ctx.save_for_backward(rows, norm.to(_wide(rows)))
        ctx.p = p
        return norm.to(rows.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows, norm = ctx.saved_tensors
        if ctx.p == 0:
            return torch.zeros_like(rows), None, None
        # A ratio of at most 1 keeps large powers finite. At zero, torch's subgradient is 0.
        slope = (rows.abs().to(norm.dtype) / norm) ** (ctx.p - 1) * rows.sign()
        return (slope.masked_fill_(rows == 0, 0) * grad).to(rows.dtype), None, None


class _Extreme(Function):
    """p = ±inf: the largest or smallest magnitude. Entries that tie share its gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, p: float, group: dist.ProcessGroup | None) -> Tensor:
        if len(rows):
            norm: Tensor = torch.linalg.vector_norm(rows, p, 0).to(_wide(rows))
        else:
            norm = rows.new_full(rows.shape[1:], 0 if p > 0 else math.inf, dtype=_wide(rows))
        own_nan = norm.isnan()
        dist.all_reduce(norm, dist.ReduceOp.MAX if p > 0 else dist.ReduceOp.MIN, group)
        # MAX and MIN may drop a NaN, so it travels in the sum.
        ties = (rows.abs() == norm).sum(0, dtype=torch.float64).masked_fill_(own_nan, math.nan)
        dist.all_reduce(ties, group=group)
        norm = norm.masked_fill(ties.isnan(), math.nan)
        ctx.save_for_backward(rows, norm, ties.to(norm.dtype))
        return norm.to(rows.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows, norm, ties = ctx.saved_tensors
        return (rows.sign() * (rows.abs() == norm) * (grad / ties)).to(rows.dtype), None, None
