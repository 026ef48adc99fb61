"""Adds a matrix product to a gradient that may be of a wider type than its factors."""

import torch
from torch import Tensor

_HALVES = (torch.bfloat16, torch.float16)
_CHUNK_ELEMENTS = 1 << 22  # Of each widened copy: 16 MiB in fp32.


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Do `total += left @ right`. The product is never rounded to the factors' type, nor stored."""
    if total.dtype == left.dtype == right.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and total.dtype == torch.float32 and left.dtype in _HALVES:
        torch.addmm(total, left, right.to(left.dtype), out_dtype=total.dtype, out=total)
    else:
        # Only CUDA has a mixed-precision matmul. Widened factors give the same products and sums.
        step = max(1, _CHUNK_ELEMENTS // max(1, left.size(1)))
        right = right.to(total.dtype)
        for start in range(0, len(total), step):
            total[start : start + step].addmm_(left[start : start + step].to(total.dtype), right)
