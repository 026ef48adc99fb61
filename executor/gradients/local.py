"""Moves a gradient between `.grad` and a plain tensor that collectives can work on.

A parameter may be a DTensor, of which this rank has only the local part.
"""

from typing import Any

import torch
from torch import Tensor

from pipeloom.executor.weight_grads import grad_dtype


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part, outside autograd. It shares the tensor's memory."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part.detach()


def take_grad(parameter: Any) -> Tensor | None:
    """Return `.grad`, and leave None in its place."""
    grad, parameter.grad = parameter.grad, None
    if grad is None:
        return None
    if hasattr(grad, "placements"):  # Sums it over tp where each peer has only a share.
        grad = grad.redistribute(placements=parameter.placements)
    return local(grad)


def zero_grad_of(parameter: Tensor) -> Tensor:
    part = local(parameter)
    return part.new_zeros(part.shape, dtype=grad_dtype(parameter))


def as_grad(parameter: Tensor, grad: Tensor) -> Tensor:
    """Return a plain gradient in the kind of tensor and the strides that optimizers expect."""
    if grad.is_sparse or (parameter.is_contiguous() and not hasattr(parameter, "placements")):
        return grad
    shaped = torch.empty_like(parameter, dtype=grad.dtype)
    local(shaped).copy_(grad)
    return shaped
