"""From tokens to rows in the order of their experts, and back.

Every sum is over a token's own few rows, in a fixed order, so no result depends on atomic adds.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.autograd.function import Function, once_differentiable


class Permutation:
    """`choices` is [tokens, experts_per_token]."""

    def __init__(self, choices: Tensor) -> None:
        self.order = choices.flatten().argsort(stable=True)  # Each row's place in `choices`.
        self.tokens = self.order // choices.size(1)  # Each row's token.
        places = torch.arange(len(self.order), device=choices.device)
        self.rows = torch.empty_like(places).scatter_(0, self.order, places).view_as(choices)

    def permute(self, tokens: Tensor) -> Tensor:
        rows: Tensor = _Permute.apply(tokens, self)
        return rows

    def unpermute(self, rows: Tensor, gates: Tensor) -> Tensor:
        """Return each token's sum of its rows, weighed by [tokens, experts_per_token]."""
        tokens: Tensor = _Unpermute.apply(rows, gates.to(rows.dtype), self)
        return tokens

    def sum_rows(self, rows: Tensor, gates: Tensor | None = None) -> Tensor:
        """One kernel gathers, weighs and adds."""
        gates = None if gates is None else gates.detach()
        return functional.embedding_bag(
            self.rows, rows.detach(), mode="sum", per_sample_weights=gates
        )


def take_rows(rows: Tensor, order: Tensor) -> Tensor:
    """Return `rows[order]`, where `order` names no row twice."""
    taken: Tensor = _Reorder.apply(rows, order, None)
    return taken


def put_rows(rows: Tensor, order: Tensor, length: int) -> Tensor:
    """Undo `take_rows`. The rows that it left out are zeros."""
    put: Tensor = _Reorder.apply(rows, order, length)
    return put


class _Permute(Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return tokens.index_select(0, permutation.tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.permutation.sum_rows(grad), None


class _Unpermute(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gates: Tensor, permutation: Permutation) -> Tensor:
        ctx.save_for_backward(rows, gates)
        ctx.permutation = permutation
        return permutation.sum_rows(rows, gates)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, gates = ctx.saved_tensors
        permutation: Permutation = ctx.permutation
        grad_rows = grad.index_select(0, permutation.tokens)
        grad_gates = torch.linalg.vecdot(grad_rows, rows)[permutation.rows]
        return grad_rows.mul_(gates.flatten()[permutation.order].unsqueeze(1)), grad_gates, None


class _Reorder(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, length: int | None) -> Tensor:
        ctx.order, ctx.length = order, len(rows) if length is None else None
        return _reordered(rows, order, length)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _reordered(grad, ctx.order, ctx.length), None, None


def _reordered(rows: Tensor, order: Tensor, length: int | None) -> Tensor:
    if length is None:
        return rows.index_select(0, order)
    make = rows.new_empty if length == len(rows) else rows.new_zeros
    return make(length, rows.size(1)).index_copy_(0, order, rows)
