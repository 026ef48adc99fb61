"""One projection of all of a rank's experts, split by `ep` and inside each expert by `expert_tp`.

The weight is one matrix, with the experts one below the other. A down projection is held as
[inputs, outputs], so that both kinds are sharded along their rows alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.function import Function, once_differentiable
from pipeloom.executor.autograd.weight_grads import WeightGrads, grad_dtype
from pipeloom.executor.parallel.axes import set_axes
from pipeloom.executor.parallel.expert.grouped import (
    RowGroups,
    add_grouped_products,
    grouped_product,
)
from pipeloom.executor.parallel.expert.peers import ExpertPeers
from pipeloom.executor.parallel.tensor.sharding import Block, Sharding, sharded_parameter
from pipeloom.simulator.spec.models.modules import Module


@dataclass(frozen=True)
class ExpertSharding(Sharding):
    """`sections` are one expert's. `rank` and `size` count over `ep` × `parts`."""

    parts: int  # Of each section.

    @property
    def experts(self) -> range:
        """Those of which this peer holds a part."""
        each = self.whole_shape[0] // sum(self.sections) // (self.size // self.parts)
        first = self.rank // self.parts * each
        return range(first, first + each)

    @property
    def local_sections(self) -> list[int]:
        return [section // self.parts for section in self.sections] * len(self.experts)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        first = self.experts.start * sum(self.sections)
        if self.parts == 1:
            return (Block(first, 0, self.local_shape[0]),)
        blocks, done = [], 0
        for share in self.local_sections:
            start = first + done * self.parts + self.rank % self.parts * share
            blocks.append(Block(start, done, share))
            done += share
        return tuple(blocks)

    def join(self, shares: Sequence[Tensor]) -> Tensor:
        whole = shares[0].new_empty(self.whole_shape)
        for rank, share in enumerate(shares):
            theirs = ExpertSharding(self.whole_shape, 0, self.sections, rank, self.size, self.parts)
            for start, local_start, length in theirs.blocks:
                whole[start : start + length] = share[local_start : local_start + length]
        return whole


class ExpertLinear(nn.Module):
    """Its weight gradient can wait for a pipeline's W job. An expert without rows gets zeros."""

    bias: nn.Parameter | None

    def __init__(self, module: Module, peers: ExpertPeers) -> None:
        super().__init__()
        self.is_down = module.kind == "row_parallel"
        self.experts = module.copies // peers.ep
        self.weight_grads = WeightGrads()
        # Every `expert_tp` peer has a down projection's whole bias and gradient. The first adds it.
        self.adds_bias = not self.is_down or peers.tp_rank == 0

        def parameter(sections: tuple[int, ...], *width: int, splits: bool = True) -> nn.Parameter:
            parts, part = (peers.tp, peers.tp_rank) if splits else (1, 0)
            shape, rank = (module.copies * sum(sections), *width), peers.ep_rank * parts + part
            sharding = ExpertSharding(shape, 0, sections, rank, peers.ep * parts, parts)
            made = sharded_parameter(sharding, None, None)
            set_axes(made, peers.axes(splits))
            return made

        if self.is_down:
            self.weight = parameter((module.columns,), module.rows)
        else:
            self.weight = parameter(module.sections, module.columns)
        bias = parameter(module.sections, splits=not self.is_down) if module.bias else None
        self.register_parameter("bias", bias)

    def forward(self, rows: Tensor, groups: RowGroups) -> Tensor:
        output: Tensor = _Grouped.apply(rows, self.weight, self.bias, groups, self)
        return output

    def matrices(self, weight: Tensor) -> Tensor:
        """Return a view of the weight as [experts, inputs, outputs]."""
        stacked = weight.view(self.experts, -1, weight.size(1))
        return stacked if self.is_down else stacked.mT

    def add_grads(
        self, totals: Sequence[Tensor | None], rows: Tensor, grad: Tensor, groups: RowGroups
    ) -> None:
        """Add to the gradients of the weight and the bias, where they are given."""
        weight, bias = totals
        if weight is not None:
            left, right = (rows, grad) if self.is_down else (grad, rows)
            add_grouped_products(weight.view(self.experts, -1, weight.size(1)), left, right, groups)
        if bias is not None:
            by_expert = bias.view(self.experts, -1)
            by_expert.index_add_(0, groups.of_rows(len(grad)), grad.to(bias.dtype))


class _Grouped(Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: RowGroups,
        layer: ExpertLinear,
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.layer, ctx.groups, ctx.parameters = layer, groups, (weight, bias)
        output = grouped_product(rows, layer.matrices(weight), groups)
        if bias is not None and layer.adds_bias:
            output += bias.view(layer.experts, -1)[groups.of_rows(len(rows))]
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        layer: ExpertLinear = ctx.layer
        grad, groups, weight_grads = grad.contiguous(), ctx.groups, layer.weight_grads
        grad_rows = None
        if ctx.needs_input_grad[0]:
            grad_rows = grouped_product(grad, layer.matrices(weight).mT, groups)
        trained = [own if own is not None and own.requires_grad else None for own in ctx.parameters]
        if not weight_grads.takes(*trained):
            totals = [None if own is None else _zero_grad(own) for own in trained]
            layer.add_grads(totals, rows, grad, groups)
            return grad_rows, *totals, None, None
        if present := [own for own in trained if own is not None]:
            kept = weight_grads.keep(rows), weight_grads.keep(grad)
            weight_grads.submit(partial(_add_to_grads, layer, trained, *kept, groups), *present)
        return grad_rows, None, None, None, None


def _add_to_grads(
    layer: ExpertLinear,
    parameters: Sequence[Tensor | None],
    rows: Tensor,
    grad: Tensor,
    groups: RowGroups,
) -> None:
    for own in parameters:
        if own is not None and own.grad is None:
            own.grad = _zero_grad(own)
    layer.add_grads([None if own is None else own.grad for own in parameters], rows, grad, groups)


def _zero_grad(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=grad_dtype(parameter))
