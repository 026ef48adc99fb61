"""Makes a user's plain `nn.Linear` layers hand their weight gradients to `WeightGrads`.

Each layer gets a `forward` of its own. Its class, its parameters and its state dict stay as they
are, and so does every other layer in the process.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeloom.executor.parallel.function import Function
from pipeloom.executor.weight_grads import WeightGrads


def defer_linear_layers(stage: nn.Module) -> None:
    for layer in stage.modules():
        if type(layer).forward is nn.Linear.forward and "forward" not in vars(layer):
            vars(layer).update(forward=partial(_forward, layer), weight_grads=WeightGrads())


def _forward(layer: Any, input: Tensor) -> Tensor:  # Named as `nn.Linear` names it.
    weight, bias = layer.weight, layer.bias
    deferrable = _is_plain(weight) and (bias is None or _is_plain(bias))
    if not (deferrable and weight.requires_grad and torch.is_grad_enabled()):
        return nn.functional.linear(input, weight, bias)
    output: Tensor = _Linear.apply(input, weight, bias, layer.weight_grads)
    return output


def _is_plain(parameter: Tensor) -> bool:
    """A computed, sharded or hooked weight needs its gradient to go through autograd."""
    return (
        type(parameter) is nn.Parameter
        and parameter.is_floating_point()
        and not parameter._backward_hooks
    )


def _as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The types differ only under autocast, and asking is cheaper than an idle `to`."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, weight_grads: WeightGrads
    ) -> Tensor:
        output = nn.functional.linear(inputs, weight, bias)
        ctx.save_for_backward(_as_type(inputs, output.dtype))
        ctx.layer = weight, bias, weight_grads
        # The output can be a view, which the next layer would not be allowed to change in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, weight_grads = ctx.layer
        (inputs,) = ctx.saved_tensors
        grad_inputs = None
        if ctx.needs_input_grad[0]:
            grad_inputs = grad_output.matmul(_as_type(weight, grad_output.dtype))
        return grad_inputs, *weight_grads.linear(weight, bias, inputs, grad_output), None
