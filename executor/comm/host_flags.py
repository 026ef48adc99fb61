"""Sends a few booleans between ranks on the CPU, so that neither has to sync with its GPU."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from pipeloom.executor.comm.groups import AxisGroup

_FIRST_TAG = 2  # Transfers and votes may share the group.


def send_flags(flags: Sequence[bool], axis: AxisGroup, peer: int, topic: int) -> dist.Work:
    """`peer` is a position along the axis. Flags on one topic arrive in order."""
    group = axis.host_group
    packed = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    work: dist.Work = group.send([packed], _in_group(axis, peer), _FIRST_TAG + topic)
    return work


def receive_flags(count: int, axis: AxisGroup, peer: int, topic: int) -> list[bool]:
    packed = torch.tensor([0] * count, dtype=torch.uint8, device="cpu")
    axis.host_group.recv([packed], _in_group(axis, peer), _FIRST_TAG + topic).wait()
    return [*map(bool, packed.tolist())]


def _in_group(axis: AxisGroup, peer: int) -> int:
    return dist.get_group_rank(axis.host_group, axis.ranks[peer])
