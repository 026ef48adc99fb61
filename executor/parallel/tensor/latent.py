"""The column layer that latent attention makes its keys and values with."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.autograd.function import Function
from pipeloom.executor.parallel.tensor.linear import ShardedLayer, column_grads


def up_product(layer: ShardedLayer, inputs: Tensor, gathered: Tensor | None) -> tuple[Tensor, ...]:
    """Like `column_product`, but also return the input's features beyond the weight's columns.

    Every peer's heads use those too, so they travel in the same collectives.
    """
    return tuple(_Up.apply(inputs, layer.weight, gathered, layer))


class _Up(Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, gathered: Tensor | None, layer: ShardedLayer
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(inputs, weight)
        ctx.layer, ctx.parameters, ctx.hooks_differ = layer, (weight, None), False
        whole, columns = inputs if gathered is None else gathered, weight.size(1)
        product = functional.linear(whole[..., :columns].contiguous(), weight)
        return product, whole[..., columns:].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_beyond: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        used = inputs[..., : weight.size(1)]
        of_inputs, of_weight, _ = column_grads(ctx, used, weight, grad, grad_beyond)
        return of_inputs, of_weight, None, None
