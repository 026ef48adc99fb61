"""Sums one step's gradients over the data-parallel replicas, a bucket at a time.

Buckets start in one order on every replica, each as soon as its gradients are thought final. A
gradient that grows after that, as a weight that is used twice may, is summed again at the end. So
a wrong guess costs time and never correctness.
"""

from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.autograd.local import take_grad, unshare_grad, zero_grad_of
from pipeloom.executor.comm.collectives import as_summable, reduce_scatter_single
from pipeloom.executor.comm.groups import AxisGroup
from pipeloom.executor.parallel.data.buckets import Bucket, rows_of_shard


class _Started(NamedTuple):
    bucket: Bucket
    buffer: Tensor
    work: dist.Work


class Reduction:
    """When `sharded`, each replica gets the sums of its own rows, and zeros in the others."""

    def __init__(self, replicas: AxisGroup, buckets: Sequence[Bucket], sharded: bool) -> None:
        self._replicas = replicas
        self._sharded = sharded
        self._parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self._waiting = deque((bucket, set(bucket.parameters)) for bucket in buckets)
        self._unfinished = {p: missing for _, missing in self._waiting for p in missing}
        self._started: deque[_Started] = deque()
        self._used: set[Tensor] = set()

    def mark_final(self, parameter: Tensor) -> None:
        self._unfinished.get(parameter, set()).discard(parameter)
        while self._waiting and not self._waiting[0][1]:
            self._start_next()

    def finish(self) -> dict[Tensor, Tensor]:
        """Return the sums, for the parameters that any replica used."""
        while self._waiting:
            self._start_next()
        used, late = self._ask_replicas()
        sums: dict[Tensor, Tensor] = {}
        while self._started:
            bucket, buffer, work = self._started.popleft()
            work.wait()
            if self._sharded:
                shard = self._replicas.group.rank()
                buffer[:shard].zero_()
                buffer[shard + 1 :].zero_()
            sums.update(zip(bucket.parameters, bucket.unpack(buffer)))
        for parameter in late:
            rest = _take_dense(parameter)
            dist.all_reduce(as_summable(rest), group=self._replicas.group)
            rows = owned_rows(parameter, self._replicas, self._sharded)
            torch.atleast_1d(sums[parameter])[rows] += torch.atleast_1d(rest)[rows]
        return {parameter: sums[parameter] for parameter in used}

    def _start_next(self) -> None:
        bucket, _ = self._waiting.popleft()
        self._used.update(p for p in bucket.parameters if p.grad is not None)
        buffer, group = bucket.pack(map(_take_dense, bucket.parameters)), self._replicas.group
        whole = as_summable(buffer.view(-1))
        if self._sharded:  # In place, into this replica's row.
            own = as_summable(buffer[group.rank()])
            work = reduce_scatter_single(own, whole, group=group, async_op=True)
        else:
            work = dist.all_reduce(whole, group=group, async_op=True)
        self._started.append(_Started(bucket, buffer, work))

    def _ask_replicas(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters with a gradient on any replica, and those with a late one."""
        if not self._parameters:
            return [], []
        late = [parameter.grad is not None for parameter in self._parameters]
        used = [grew or p in self._used for p, grew in zip(self._parameters, late)]
        flags = torch.tensor([used, late], dtype=torch.uint8)
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._replicas.host_group)
        used, late = flags.tolist()
        return [*compress(self._parameters, used)], [*compress(self._parameters, late)]


def owned_rows(parameter: Tensor, replicas: AxisGroup, sharded: bool) -> slice:
    shard, shards = (replicas.group.rank(), replicas.size) if sharded else (0, 1)
    return rows_of_shard(parameter, shard, shards)


def _take_dense(parameter: Tensor) -> Tensor:
    unshare_grad(parameter)  # It may be summed in place.
    grad = take_grad(parameter)
    return zero_grad_of(parameter) if grad is None else grad.to_dense().contiguous()
