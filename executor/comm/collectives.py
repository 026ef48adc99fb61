"""Collectives whose form in torch differs between versions, or is awkward or slow."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_VOTE_TAG = 1  # Keeps votes apart from the transfers that share their group.

# Torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# The types that both NCCL and gloo have.
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_BACKEND_TYPES = _INTEGERS | {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def as_sendable(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor, or a view of its bytes if a backend lacks its type.

    For operations that only copy: sends, receives, broadcasts and gathers.
    """
    return tensor if tensor.dtype in _BACKEND_TYPES else tensor.unsqueeze(-1).view(torch.uint8)


def as_summable(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor, or if it is complex a flat view of its real and imaginary parts.

    For all-reduces and reduce-scatters that add.
    """
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


def in_plain_memory(tensor: Tensor) -> Tensor:
    """Return the values as a backend reads them: contiguous, with no pending `conj` or negation."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def broadcast(tensor: Tensor, source: int, group: dist.ProcessGroup | None = None) -> None:
    """Overwrite a tensor of any type and strides with that of `source`, a global rank."""
    plain = in_plain_memory(tensor)
    dist.broadcast(as_sendable(plain), source, group)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor.detach().copy_(plain)


def gather_objects(own: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return every rank's object, on every rank."""
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, own, group)
    return gathered


def largest_of_all(values: list[int], host_group: dist.ProcessGroup) -> list[int]:
    """Return each value's maximum over a gloo group.

    This takes log2(size) hops. gloo's all-reduce goes twice round a ring, from another thread.
    """
    rank, size = host_group.rank(), host_group.size()
    for hop in (2**power for power in range((size - 1).bit_length())):
        ours = torch.tensor(values, device="cpu")
        theirs = torch.empty_like(ours)
        receiving = host_group.recv([theirs], (rank - hop) % size, _VOTE_TAG)
        sending = host_group.send([ours], (rank + hop) % size, _VOTE_TAG)
        receiving.wait()
        sending.wait()
        values = [*map(max, values, theirs.tolist())]
    return values
