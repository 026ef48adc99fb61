"""Collectives whose form in torch differs between versions, or is awkward."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

# Torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def gather_objects(own: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return every rank's object, on every rank."""
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, own, group)
    return gathered
