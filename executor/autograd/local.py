"""Moves a gradient between `.grad` and a plain tensor that collectives can work on.

A parameter may be a DTensor, of which this rank has only the local part.
"""

from typing import Any

import torch
from torch import Tensor

from pipeloom.executor.autograd.weight_grads import grad_dtype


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


def as_grad(parameter: Any, grad: Tensor) -> Tensor:
    """Return a plain gradient in the kind of tensor and the strides that optimizers expect."""
    if grad.is_sparse or (parameter.is_contiguous() and not hasattr(parameter, "placements")):
        return grad
    if hasattr(parameter, "placements") and parameter.is_contiguous() and grad.is_contiguous():
        mesh, layout = (
            parameter.device_mesh,
            {"shape": parameter.shape, "stride": parameter.stride()},
        )
        wrapped: Tensor = type(parameter).from_local(grad, mesh, parameter.placements, **layout)
        return wrapped
    shaped = torch.empty_like(parameter, dtype=grad.dtype)
    local(shaped).copy_(grad)
    return shaped


def unshare_grad(leaf: Tensor) -> bool:
    """Give `.grad` its own memory, and return whether there is one yet.

    Autograd may take a view of an activation's gradient as a first `.grad`, then add to it. That
    gradient may still be waiting for W or for its transfer.
    """
    if leaf.grad is None:
        return False
    if _shares_memory(leaf.grad):
        leaf.grad = leaf.grad.clone()
    return True


def _shares_memory(grad: Tensor) -> bool:
    if grad.is_sparse:
        return False
    storage = getattr(grad, "_local_tensor", grad).untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # The tensor's use, and `storage`'s.
