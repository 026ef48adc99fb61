"""The ranks that share a layer's experts, and the collectives among them.

A row is a token's copy for one of its experts. As with tensor-parallel peers, a collective is
started, and awaited apart.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.comm.collective_log import CollectiveLog
from pipeloom.executor.comm.collectives import all_gather_single, reduce_scatter_single
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.mesh import DEFAULT_TIMEOUT_S, check_world_size, world_has_nccl
from pipeloom.executor.parallel.axes import ParameterAxes
from pipeloom.executor.parallel.tensor.peers import InFlight
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.mesh import REPLICA_AXES, Axis
from pipeloom.simulator.spec.setup import Setup

_SPLITTING: tuple[Axis, ...] = ("ep", "expert_tp")


class ExpertPeers:
    """Every rank of the world makes this together.

    Where no rows are exchanged, it needs no `groups`, but only the rank's place along `tp`.
    """

    def __init__(self, setup: Setup, groups: Groups | None, tp_rank: int = 0) -> None:
        mesh = setup.mesh

        def group(*axes: Axis, use: str) -> dist.ProcessGroup | None:
            return groups.own_channel(axes, use) if groups and mesh.size(axes) > 1 else None

        self.groups, self.log = groups, CollectiveLog()
        self.mesh_rank = groups.rank if groups else tp_rank
        self.ep, self.tp = mesh.size("ep"), mesh.size("expert_tp")
        self.ep_rank = mesh.coordinate(self.mesh_rank, "ep")
        self.tp_rank = mesh.coordinate(self.mesh_rank, "expert_tp")
        # Whether tensor-parallel peers route the same tokens to the same experts, and so send none.
        self.replicated = self.ep == 1 and self.tp == setup.tp and not setup.sequence_parallel
        self.exchanges = self.ep * self.tp > 1 and not self.replicated
        self._ep = group("ep", use="ep")
        self._tp = group("expert_tp", use="expert_tp") if self.exchanges else None
        # Counts have their own channel, or they would queue behind another micro-batch's rows.
        self._counts = group(*_SPLITTING, use="expert_counts") if self.exchanges else None
        sequence: tuple[Axis, ...] = ("cp",) if self.replicated else ("cp", "tp")
        self._sequence = group(*sequence, use="sequence_counts")
        self.sequence_peers = mesh.size(sequence)  # Those that each route a part of a sequence.
        self.copies = setup.tp if self.replicated else 1  # Those that route the same tokens.
        own_replicas = mesh.size("expert_dp") != mesh.size(REPLICA_AXES)
        self._replicas: tuple[Axis, ...] = ("expert_dp",) if own_replicas else REPLICA_AXES

    def axes(self, split_inside: bool = True) -> ParameterAxes:
        """Return how the experts' parameters lie on the mesh."""
        return ParameterAxes(_SPLITTING if split_inside else ("ep",), self._replicas)

    def start_counts(self, counts: Tensor) -> InFlight:
        """Gather each peer's rows for each expert: [ep, expert_tp, experts]."""
        every = counts.new_empty(self.ep * self.tp * len(counts))
        work = all_gather_single(every, counts, group=self._counts, async_op=True)
        return InFlight(every.view(self.ep, self.tp, -1), work)

    def start_sequence_sum(self, counts: Tensor) -> InFlight:
        """Sum in place over the peers that each route a part of a sequence."""
        if self._sequence is None:
            return InFlight(counts, None)
        return InFlight(counts, dist.all_reduce(counts, group=self._sequence, async_op=True))

    def start_all_to_all(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> InFlight:
        """`sent` and `received` count the rows for each `ep` peer."""
        result = rows.new_empty(sum(received), rows.size(1))
        work = dist.all_to_all_single(
            result, rows.contiguous(), list(received), list(sent), self._ep, async_op=True
        )
        return InFlight(result, self.log.watch("expert_all_to_all", work))

    def start_gather(self, rows: Tensor, most: int) -> InFlight:
        """Join the `expert_tp` peers' rows, each padded with zeros to the `most` that any has."""
        result = rows.new_empty(self.tp * most, rows.size(1))
        padded = functional.pad(rows, (0, 0, 0, most - len(rows))) if len(rows) < most else rows
        work = all_gather_single(result, padded.contiguous(), group=self._tp, async_op=True)
        return InFlight(result, self.log.watch("expert_all_gather", work))

    def start_scatter(self, rows: Tensor, own: int) -> InFlight:
        """Sum rows that lie as `start_gather` leaves them, and keep this peer's `own`."""
        result = rows.new_empty(len(rows) // self.tp, rows.size(1))
        work = reduce_scatter_single(result, rows.contiguous(), group=self._tp, async_op=True)
        return InFlight(result[:own], self.log.watch("expert_reduce_scatter", work))

    def __deepcopy__(self, memo: object) -> "ExpertPeers":
        """A copy of a layer talks to the same peers."""
        return self


def joins_replicas(setup: Setup) -> bool:
    """Say whether rows pass between data-parallel replicas, which must then run the same passes."""
    return bool(setup.tp * setup.cp % setup.mesh.size(_SPLITTING))


def expert_peers(
    setup: Setup, groups: Groups | None, tp_rank: int, device: torch.device | str
) -> ExpertPeers:
    """Return a stage's peers, in the plan's own order of ranks unless `groups` gives another."""
    alone = ExpertPeers(setup, None, tp_rank)
    if not (setup.model and setup.model.experts and (alone.exchanges or alone.sequence_peers > 1)):
        return alone
    if groups is None:
        if not dist.is_initialized():
            raise InputError(f"the plan's experts need its {setup.gpus} ranks ({setup.mesh}).")
        check_world_size(setup)
        if torch.device(device).type == "meta":
            device = "cuda" if world_has_nccl() else "cpu"
        groups = Groups(setup.mesh, torch.device(device), DEFAULT_TIMEOUT_S)
    return ExpertPeers(setup, groups)
