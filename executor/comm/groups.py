"""A rank's peers along each axis of the mesh, and the process groups that join them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pipeloom.executor.comm.mesh import Backend, new_group_along, world_has_nccl


class AxisGroup(NamedTuple):
    """The ranks that differ from this one in one coordinate only."""

    ranks: tuple[int, ...]  # In the world, by that coordinate.
    position: int
    group: ProcessGroup
    # Always gloo. What the hosts tell each other goes here, so that it never waits for a device.
    host_group: ProcessGroup

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def peers(self) -> tuple[int, ...]:
        return self.ranks[: self.position] + self.ranks[self.position + 1 :]


class Groups:
    """Every rank of the world makes this together, from the same (pp, dp, tp) grid of ranks."""

    def __init__(self, grid: torch.Tensor, device: torch.device, timeout_s: float) -> None:
        on_nccl = device.type == "cuda" and world_has_nccl()
        self.backend = Backend("nccl" if on_nccl else "gloo", device)
        self.device = device
        self.timeout_s = timeout_s
        self._grid = grid
        self._gloo = "gloo" if world_has_nccl() else None  # None is the world's own backend.
        self._for_tensors = None if on_nccl else self._gloo
        self._place: list[int] = (grid == dist.get_rank()).nonzero()[0].tolist()
        self.pp, self.dp, self.tp = (self._line(*axis) for axis in enumerate(("pp", "dp", "tp")))

    def among(
        self, pipeline_ranks: Sequence[int], use: str, max_ctas: int | None = None
    ) -> ProcessGroup:
        """Return a group of some ranks of this pipeline. Those outside it must call this too."""
        chosen = self._grid[list(pipeline_ranks)]
        return new_group_along(chosen, 0, self.timeout_s, self._for_tensors, use, max_ctas)

    def __str__(self) -> str:
        """Name this rank in a message."""
        if self._grid.numel() == self.pp.size:
            return f"rank {dist.get_rank()}"
        return "rank {} (pp {}, dp {}, tp {})".format(dist.get_rank(), *self._place)

    def _line(self, dim: int, axis: str) -> AxisGroup:
        along = tuple(slice(None) if d == dim else at for d, at in enumerate(self._place))
        group, host_group = (
            new_group_along(self._grid, dim, self.timeout_s, backend, axis)
            for backend in (self._for_tensors, self._gloo)
        )
        return AxisGroup(tuple(self._grid[along].tolist()), self._place[dim], group, host_group)
