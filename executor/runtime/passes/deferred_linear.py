"""Makes a user's plain `nn.Linear` layers hand their weight gradients to `WeightGrads`.

Each layer has a `forward` of its own for the length of a step. Between steps it is untouched, so
it can be copied, pickled, scripted or exported as ever.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import unwrap_if_dead
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from pipeloom.executor.autograd.function import Function
from pipeloom.executor.autograd.weight_grads import WeightGrads
from pipeloom.executor.parallel.fsdp.marks import is_sharded

# By name, since importing them takes seconds. The first three read `.grad` when a backward ends.
_CLOSED_WRAPPERS = {
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "FSDPModule",
    "OptimizedModule",
    "ScriptModule",
}


@contextmanager
def deferring_linear_layers(stage: nn.Module, weight_grads: WeightGrads) -> Iterator[None]:
    layers = set(_linear_layers(stage))
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer, weight_grads)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Leave out what is compiled, and what a wrapper or a backward hook expects to see finished."""
    if not _CLOSED_WRAPPERS.isdisjoint(kind.__name__ for kind in type(module).__mro__):
        return
    if module._backward_hooks or module._compiled_call_impl is not None:
        return
    if type(module).forward is nn.Linear.forward and "forward" not in vars(module):
        # Not `module.weight`, which would run a parametrization.
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        is_plain = type(weight) is nn.Parameter or is_sharded(weight)  # Then it is, in a job.
        if weight is not None and is_plain and _is_dense_matrix(weight, bias):
            yield module
    for child in module.children():
        yield from _linear_layers(child)


def _is_dense_matrix(weight: Tensor, bias: Tensor | None) -> bool:
    return (
        weight.is_floating_point()
        and weight.layout is torch.strided
        and weight.dim() == 2
        and weight.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _forward(layer: Any, weight_grads: WeightGrads, input: Tensor) -> Tensor:  # torch's name.
    weight, bias = layer.weight, layer.bias
    if _is_transformed() or not _is_deferrable(input, weight, bias):
        return nn.functional.linear(input, weight, bias)
    if torch._C._is_any_autocast_enabled() and _is_autocast(input):
        # Cast out here, so that a second derivative finds its way back to the input.
        input = _as_type(input, torch.get_autocast_dtype(input.device.type))
    output: Tensor = _apply_linear(unwrap_if_dead(input), weight, bias, weight_grads)
    return output


def _is_transformed() -> bool:
    """A tracer, a function transform or a mode must see the plain op."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or (
            torch._C._is_torch_function_mode_enabled()
            and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        )
    )


def _is_deferrable(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """A computed or sharded weight needs its gradient to go through autograd."""
    return (
        type(weight) is nn.Parameter
        and weight.requires_grad
        and torch.is_grad_enabled()
        and (bias is None or type(bias) is nn.Parameter)
        and type(inputs) in (Tensor, nn.Parameter)
        and inputs.layout is torch.strided
        and not inputs.is_nested
    )


def _is_autocast(tensor: Tensor) -> bool:
    is_eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return is_eligible and torch.is_autocast_enabled(tensor.device.type)


def _as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The types differ only under autocast, and asking is cheaper than an idle `to`."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, weight_grads: WeightGrads
    ) -> Tensor:
        # As torch does, keep the weight's data of this moment, and have its version checked.
        ctx.save_for_backward(inputs, weight.detach() if ctx.needs_input_grad[0] else None)
        ctx.set_materialize_grads(False)
        ctx.layer = weight, bias, weight_grads
        # The output can be a view, which the next layer would not be allowed to change in place.
        return nn.functional.linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None, None
        weight, bias, weight_grads = ctx.layer
        inputs, values = ctx.saved_tensors
        grad_inputs = None
        if values is not None:
            factor = weight if torch.is_grad_enabled() else values
            grad_inputs = grad_output.matmul(_as_type(factor, grad_output.dtype))
        bias = bias if ctx.needs_input_grad[2] else None
        return grad_inputs, *weight_grads.linear(weight, bias, inputs, grad_output), None


# `Function.apply` first prepares each argument for function transforms, which `_forward` rules out.
_apply_linear = super(torch.autograd.Function, _Linear).apply
