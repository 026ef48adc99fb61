"""The tensor-parallel peers of a layer, and the collectives among them.

A collective is started, and awaited apart, so that something else can compute in between. Hidden
states are [..., sequence, hidden]; a sequence shard is one peer's equal run of the sequence.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.comm.collective_log import Work
from pipeloom.executor.comm.collectives import all_gather_single, reduce_scatter_single
from pipeloom.simulator.base.errors import InputError

Group = dist.ProcessGroup | DeviceMesh

_SEQUENCE = -2


def process_group(group: Group | None) -> dist.ProcessGroup | None:
    """Of a mesh, return the only axis, or else the one named "tp"."""
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim == 1:
        return group.get_group()
    if "tp" not in (group.mesh_dim_names or ()):
        raise InputError(
            f"a mesh of shape {tuple(group.shape)} needs an axis named 'tp', "
            f"but its names are {group.mesh_dim_names}. Pass one axis of it."
        )
    return group.get_group("tp")


class InFlight(NamedTuple):
    """A collective that has started. `result` may be passed around, but not read before `wait`."""

    result: Tensor
    work: Work | None  # None without peers.

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result


class Peers:
    """A tensor-parallel group, and how the layers that share it communicate. None is no group."""

    def __init__(
        self, group: Group | None, sequence_parallel: bool = False, overlap: bool = True
    ) -> None:
        self.group = process_group(group)
        self.size = 1 if self.group is None else self.group.size()
        self.rank = 0 if self.group is None else self.group.rank()
        self.sequence_parallel = sequence_parallel and self.size > 1
        self._overlap = overlap
        # Set during a pair: the other micro-batch's turn, taken under each backward collective.
        self.pause: Callable[[], None] | None = None
        self.pair_hides = True  # Whether that turn replaces the weight gradient under a collective.

    @property
    def overlaps_weight_grad(self) -> bool:
        """Whether a backward's collectives run under the weight gradient."""
        return self._overlap and (self.pause is None or not self.pair_hides)

    def wait_in_backward(self, collective: InFlight) -> Tensor:
        if self.pause is not None and collective.work is not None:
            self.pause()
        return collective.wait()

    def start_gather(self, shard: Tensor) -> InFlight:
        """All-gather a sequence shard. The result is outside autograd."""
        rows = shard.detach().movedim(_SEQUENCE, 0).contiguous()
        whole = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        work = all_gather_single(whole, rows, group=self.group, async_op=True)
        return InFlight(whole.movedim(0, _SEQUENCE), work)

    def start_reduce(self, partial: Tensor) -> InFlight:
        """Sum over the peers: to sequence shards under sequence parallelism, else in place."""
        if self.size == 1:
            return InFlight(partial, None)
        if not self.sequence_parallel:
            # Autograd need not know: nothing has saved `partial`, and a sum's gradient is its own.
            work = dist.all_reduce(partial.data, group=self.group, async_op=True)
            return InFlight(partial, work)
        rows = partial.detach().movedim(_SEQUENCE, 0).contiguous()
        shard = rows.new_empty(self.shard_length(len(rows)), *rows.shape[1:])
        work = reduce_scatter_single(shard, rows, group=self.group, async_op=True)
        return InFlight(shard.movedim(0, _SEQUENCE), work)

    def gather_features(self, share: Tensor) -> Tensor:
        """Join the peers' shares of the last dimension, outside autograd."""
        share = share.detach()
        if self.size == 1:
            return share
        shares = [share.new_empty(share.shape) for _ in range(self.size)]
        dist.all_gather(shares, share.contiguous(), self.group)
        return torch.cat(shares, -1)

    def shard_length(self, tokens: int) -> int:
        if not self.sequence_parallel:
            return tokens
        if tokens % self.size:
            raise InputError(
                f"sequence parallelism needs tp {self.size} to divide the sequence length, "
                f"{tokens}. Pad the sequence to a multiple of {self.size}."
            )
        return tokens // self.size

    def whole_length(self, shard_tokens: int) -> int:
        return shard_tokens * self.size if self.sequence_parallel else shard_tokens

    def own_tokens(self, whole: Tensor) -> Tensor:
        """Return this peer's sequence shard, or all of `whole` without sequence parallelism."""
        if not self.sequence_parallel:
            return whole
        length = self.shard_length(whole.size(_SEQUENCE))
        return whole.narrow(_SEQUENCE, self.rank * length, length)

    def __deepcopy__(self, memo: object) -> "Peers":
        """A copy of a layer talks to the same peers."""
        return self
