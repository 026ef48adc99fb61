"""Collectives whose form in torch differs between versions, or is awkward or slow."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_VOTE_TAG = 1  # Keeps votes apart from the transfers that share their group.

# Torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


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
