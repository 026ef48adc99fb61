"""Recomputed norms: whatever reads a norm's output saves, in its place, how to make it again."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class _Output:
    """Made once for all its readers, and freed with the last of them."""

    def __init__(self, norm: Callable[[Tensor], Tensor], residual: Tensor, normed: Tensor) -> None:
        self._norm, self._residual = norm, residual.detach()
        self._strides = normed.stride()
        self._made: Tensor | None = None

    @torch.no_grad()
    def get(self) -> Tensor:
        if self._made is None:
            made = self._norm(self._residual)
            if made.stride() != self._strides:  # A compiled norm may have chosen others.
                made = made.new_empty_strided(made.shape, self._strides).copy_(made)
            self._made = made
        return self._made


class _View(NamedTuple):
    of: _Output
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def remaking(
    norm: Callable[[Tensor], Tensor], residual: Tensor, normed: Tensor
) -> saved_tensors_hooks:
    """Inside this, autograd does not keep `normed`, which is `norm(residual)`, nor its views."""
    output, start = _Output(norm, residual, normed), normed.storage_offset()
    # Each saved tensor keeps its hooks alive, so they must not hold the storage.
    storage = weakref.ref(normed.untyped_storage())

    def pack(saved: Tensor) -> Tensor | _View:
        if saved.untyped_storage() is not storage():
            return saved.detach()
        return _View(output, saved.shape, saved.stride(), int(saved.storage_offset() - start))

    return saved_tensors_hooks(pack, _unpack)


def _unpack(packed: Tensor | _View) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    return packed.of.get().as_strided(packed.shape, packed.strides, packed.offset)
