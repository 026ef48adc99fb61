"""Where one micro-batch's rows go in one layer, worked out from every peer's counts."""

from functools import cached_property

import torch
from torch import Tensor

from pipeloom.executor.parallel.expert.grouped import RowGroups
from pipeloom.executor.parallel.expert.peers import ExpertPeers
from pipeloom.executor.parallel.tensor.peers import InFlight


class Dispatch:
    """`counts` is [ep, expert_tp, experts], by sender. Making this waits for the device.

    Rows leave in the order of their experts. They arrive by `expert_tp` peer, then by sender, then
    by expert.
    """

    def __init__(self, counts: Tensor, peers: ExpertPeers) -> None:
        self._peers = peers
        by_holder = counts.unflatten(2, (peers.ep, -1))
        self._arriving = by_holder[:, :, peers.ep_rank].transpose(0, 1)
        on_host = read_counts(counts).unflatten(2, (peers.ep, -1))
        moved = on_host.sum(3)  # [sender, expert_tp, holder]
        self._sent: list[int] = moved[peers.ep_rank, peers.tp_rank].tolist()
        self._received: list[int] = moved[:, peers.tp_rank, peers.ep_rank].tolist()
        self._by_peer: list[int] = moved[:, :, peers.ep_rank].sum(0).tolist()
        self._by_expert: list[int] = on_host[:, :, peers.ep_rank].sum((0, 1)).tolist()
        by_holder_rows = moved.sum((0, 1)).tolist()
        self.imbalance: float = peers.ep * max(by_holder_rows) / sum(by_holder_rows)
        self.arrived = peers.tp * max(self._by_peer)  # With the padding.

    def send(self, rows: Tensor) -> InFlight:
        return self._peers.start_all_to_all(rows, self._sent, self._received)

    def send_back(self, rows: Tensor) -> InFlight:
        return self._peers.start_all_to_all(rows, self._received, self._sent)

    def gather(self, rows: Tensor) -> InFlight:
        return self._peers.start_gather(rows, max(self._by_peer))

    def scatter(self, rows: Tensor) -> InFlight:
        return self._peers.start_scatter(rows, self._by_peer[self._peers.tp_rank])

    @cached_property
    def groups(self) -> RowGroups:
        """A lone expert's rows are not sorted. It takes the padding too, which has no gradient."""
        sizes = self._arriving.sum((0, 1))
        if len(sizes) == 1:
            return RowGroups(sizes.fill_(self.arrived), [self.arrived])
        return RowGroups(sizes, self._by_expert)

    @cached_property
    def order(self) -> Tensor:
        """The places of the arrived rows, by expert and without the padding."""
        experts, runs = self._arriving.size(2), self._arriving.flatten(1)
        lengths = torch.cat([runs, max(self._by_peer) - runs.sum(1, keepdim=True)], 1)
        run = RowGroups(lengths.flatten()).of_rows(self.arrived) % lengths.size(1)
        of_row = torch.where(run < runs.size(1), run % experts, experts)  # The padding goes last.
        return of_row.argsort(stable=True)[: sum(self._by_expert)]


def read_counts(counts: Tensor) -> Tensor:
    """An all-to-all needs its sizes on the host. This is a layer's only wait for the device."""
    return counts.cpu()
