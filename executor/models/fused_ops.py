"""Ops that save only their input for the backward, as the cost model's fused kernels do.

Composed from torch's operators, they would also save what lies between those. The
compiler takes the composed form, and finds for itself what to save.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.autograd.function import Function, once_differentiable


def swiglu(gate_and_up: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        gate, up = gate_and_up.chunk(2, -1)
        return functional.silu(gate) * up
    output: Tensor = _SwiGlu.apply(gate_and_up)
    return output


def rms_norm(hidden: Tensor, gain: Tensor, eps: float) -> Tensor:
    if hidden.is_cuda or torch.compiler.is_compiling():  # Only there is torch's own one kernel.
        return functional.rms_norm(hidden, gain.shape, gain, eps)
    output: Tensor = _RmsNorm.apply(hidden, gain, eps)
    return output


class _SwiGlu(Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_and_up,) = ctx.saved_tensors
        gate, up = gate_and_up.chunk(2, -1)
        both = torch.empty_like(gate_and_up)
        grad_gate, grad_up = both.chunk(2, -1)
        torch.mul(functional.silu(gate), grad, out=grad_up)
        torch.ops.aten.silu_backward(grad * up, gate, grad_input=grad_gate)
        return both


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gain: Tensor, eps: float) -> Tensor:
        wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        scale = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, gain, scale)
        return (wide * scale).mul_(gain).to(hidden.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, gain, scale = ctx.saved_tensors
        normed, gain = hidden * scale, gain.to(scale.dtype)
        product = grad * normed
        # The output's length is fixed, so the part of the gradient along it has no effect.
        along = (product @ gain).unsqueeze(-1) / len(gain)
        grad_hidden = (grad * gain).addcmul_(normed, along, value=-1).mul_(scale)
        return grad_hidden, product.sum_to_size(gain.shape), None
