"""A link carries contiguous tensors one way between two ranks, matched by their order alone."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from pipeloom.executor.comm.collectives import as_sendable
from pipeloom.executor.comm.groups import Groups

Ends = tuple[int, int]  # The pipeline ranks of the sender and the receiver.
_NO_TAG = 0
# A posted receive spins until its message comes, on as many SMs as it has thread blocks (CTAs).
# Over NVLink, NCCL's default would take about a quarter of the GPU from the running job.
MAX_LINK_CTAS = 4


class Link(NamedTuple):
    """This rank's end of a link."""

    group: ProcessGroup
    peer: int  # Within the group.

    def send(self, tensor: Tensor) -> Work:
        return self.group.send([as_sendable(tensor)], self.peer, _NO_TAG)

    def receive(self, tensor: Tensor) -> Work:
        return self.group.recv([as_sendable(tensor)], self.peer, _NO_TAG)


class _GlooLink(Link):
    def receive(self, tensor: Tensor) -> Work:
        work = super().receive(tensor)
        # If this thread's time slice ran out inside a later post, gloo's thread would spin on the
        # connection's lock for a slice of its own. So it gets its turn now, while the lock is free.
        os.sched_yield()
        return work


def shared_links(groups: Groups, links: Iterable[Ends]) -> dict[Ends, Link]:
    """Return this rank's links over gloo, where no transfer waits behind another."""
    return {
        ends: _GlooLink(*_link(groups, ends, groups.pp.host_group))
        for ends in links
        if groups.pp.position in ends
    }


def separate_links(groups: Groups, links: Iterable[Ends]) -> dict[Ends, Link]:
    """Return this rank's links with a group each, since NCCL runs a group's transfers in turn."""
    own = {}
    for ends in sorted(links):
        group = groups.among(ends, f"link {ends}", MAX_LINK_CTAS)
        if groups.pp.position in ends:
            own[ends] = _link(groups, ends, group)
    # A link's first use blocks the host, so all ranks take theirs now, in one order.
    for (source, _), link in own.items():
        post = link.send if source == groups.pp.position else link.receive
        post(torch.zeros(1, device=groups.device)).wait()
    return own


def _link(groups: Groups, ends: Ends, group: ProcessGroup) -> Link:
    source, target = ends
    peer = target if source == groups.pp.position else source
    return Link(group, dist.get_group_rank(group, groups.pp.ranks[peer]))
