"""A rank's peers along any axes of the mesh, and the process groups that join them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pipeloom.executor.comm.mesh import Backend, new_group, world_has_nccl
from pipeloom.simulator.spec.mesh import Axes, Mesh


class AxisGroup(NamedTuple):
    """The ranks that differ from this one along some axes only."""

    ranks: tuple[int, ...]  # In the world, in the order of their coordinates.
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
    """Every rank of the world makes this together.

    `grid` gives the world's rank at each place of the mesh, if they are not in the mesh's order.
    """

    def __init__(
        self,
        mesh: Mesh,
        device: torch.device,
        timeout_s: float,
        grid: torch.Tensor | None = None,
    ) -> None:
        on_nccl = device.type == "cuda" and world_has_nccl()
        self.backend = Backend("nccl" if on_nccl else "gloo", device)
        self.mesh = mesh
        self.device = device
        self.timeout_s = timeout_s
        self._gloo = "gloo" if world_has_nccl() else None  # None is the world's own backend.
        self._for_tensors = None if on_nccl else self._gloo
        self.world_ranks = [*range(mesh.size())] if grid is None else grid.flatten().tolist()
        self.rank = self.world_ranks.index(dist.get_rank())  # In the mesh.
        self._made: dict[str, AxisGroup] = {}
        for axis, _ in mesh:
            self.along(axis)
        self.pp, self.dp, self.tp = self.along("pp"), self.along("dp"), self.along("tp")

    def along(self, axes: Axes) -> AxisGroup:
        """Return this rank's group of one axis or several.

        The first call for several axes makes the group, so every rank of the world must make it.
        """
        names = (axes,) if isinstance(axes, str) else axes
        # Axes of size 1 add no ranks, and so no second process group of the same ranks.
        use = "+".join(sorted(axis for axis in names if self.mesh.size(axis) > 1) or names[:1])
        if use not in self._made:
            groups = [self._in_world(group) for group in self.mesh.groups(axes)]
            own = self.mesh.group(axes, self.rank)
            self._made[use] = AxisGroup(
                tuple(self._in_world(own)),
                own.index(self.rank),
                new_group(groups, self.timeout_s, self._for_tensors, use),
                new_group(groups, self.timeout_s, self._gloo, use),
            )
        return self._made[use]

    def own_channel(self, axes: Axes, use: str) -> ProcessGroup:
        """Return a group whose collectives queue behind no other use's. Every rank calls this."""
        groups = [self._in_world(group) for group in self.mesh.groups(axes)]
        return new_group(groups, self.timeout_s, self._for_tensors, use)

    def among(
        self, pipeline_ranks: Sequence[int], use: str, max_ctas: int | None = None
    ) -> ProcessGroup:
        """Return a group of some ranks of this pipeline. Those outside it must call this too."""
        groups = [
            self._in_world([pipeline[rank] for rank in pipeline_ranks])
            for pipeline in self.mesh.groups("pp")
        ]
        return new_group(groups, self.timeout_s, self._for_tensors, use, max_ctas)

    def __str__(self) -> str:
        """Name this rank in a message."""
        return self.mesh.rank_name(self.rank, dist.get_rank())

    def _in_world(self, ranks: Sequence[int]) -> list[int]:
        return [self.world_ranks[rank] for rank in ranks]
