"""Copies of tensors that cost nothing until one side is written to."""

import torch
from torch import Tensor


def lazy_copy(tensor: Tensor) -> Tensor:
    """Return a detached copy-on-write clone.

    Unlike a check of the version, it also holds against writes through `.data` or a custom kernel.
    """
    if type(tensor) is not Tensor or torch.is_grad_enabled():
        tensor = tensor.detach()
    if type(tensor) is not Tensor:
        return tensor.clone()
    try:
        return tensor._lazy_clone()
    except RuntimeError:  # Sparse, or in memory that torch does not own, such as NumPy's.
        return tensor.clone()
