"""Grouped matmuls: each expert's run of rows times that expert's matrix, with no padding."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.autograd.accumulation import add_product

_ALIGNMENT_BYTES = 16  # Of a row, for torch's grouped kernel.


class RowGroups:
    """How many rows each expert has. `sizes` is on the device, and may hold zeros."""

    def __init__(self, sizes: Tensor, on_host: list[int] | None = None) -> None:
        self.sizes = sizes
        self._on_host = on_host

    @cached_property
    def ends(self) -> Tensor:
        return self.sizes.cumsum(0, dtype=torch.int32)

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Unless the sizes were known on the host, the first call waits for the device."""
        if self._on_host is None:
            self._on_host = self.sizes.tolist()
        return rows.split_with_sizes(self._on_host)

    def of_rows(self, rows: int) -> Tensor:
        """Return each row's group."""
        return torch.bucketize(torch.arange(rows, device=self.sizes.device), self.ends, right=True)


def grouped_product(rows: Tensor, matrices: Tensor, groups: RowGroups) -> Tensor:
    """Multiply [rows, inputs] by [experts, inputs, outputs]."""
    if _has_kernel(rows, matrices.size(2)):
        return functional.grouped_mm(rows, matrices, offs=groups.ends)
    product = rows.new_empty(len(rows), matrices.size(2))
    for own, matrix, out in zip(groups.split(rows), matrices, groups.split(product)):
        torch.mm(own, matrix, out=out)
    return product


def add_grouped_products(totals: Tensor, left: Tensor, right: Tensor, groups: RowGroups) -> None:
    """Do `totals[e] += left[rows of e].T @ right[rows of e]` for each expert."""
    # On a CPU the kernel is this same loop, but could not add in place.
    if left.is_cuda and _has_kernel(left, right.size(1)):
        totals.add_(functional.grouped_mm(left.t(), right, offs=groups.ends))
        return
    for total, own_left, own_right in zip(totals, groups.split(left), groups.split(right)):
        if len(own_left):
            add_product(total, own_left.t(), own_right)


def _has_kernel(rows: Tensor, outputs: int) -> bool:
    dtypes = (torch.bfloat16,) if rows.is_cuda else (torch.bfloat16, torch.float16, torch.float32)
    aligned = all(size * rows.itemsize % _ALIGNMENT_BYTES == 0 for size in (rows.size(1), outputs))
    if rows.is_cuda and torch.cuda.get_device_properties(rows.device).major < 8:
        return False
    return aligned and rows.dtype in dtypes and len(rows) > 0
