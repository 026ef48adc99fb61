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
from pipeloom.executor.parallel.data.buckets import Bucket, owned_rows


class _Started(NamedTuple):
    bucket: Bucket
    buffer: Tensor
    work: dist.Work


class Reduction:
    """Under ZeRO, each replica gets the sums of its own rows, and zeros in the others."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = {parameter: bucket for bucket in buckets for parameter in bucket.parameters}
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
            if bucket.zero:
                shard = bucket.replicas.group.rank()
                buffer[:shard].zero_()
                buffer[shard + 1 :].zero_()
            sums.update(zip(bucket.parameters, bucket.unpack(buffer)))
        for parameter in late:
            bucket, rest = self._buckets[parameter], _take_dense(parameter)
            dist.all_reduce(as_summable(rest), group=bucket.replicas.group)
            rows = owned_rows(parameter, bucket.replicas, bucket.zero)
            torch.atleast_1d(sums[parameter])[rows] += torch.atleast_1d(rest)[rows]
        return {parameter: sums[parameter] for parameter in used}

    def _start_next(self) -> None:
        bucket, _ = self._waiting.popleft()
        self._used.update(p for p in bucket.parameters if p.grad is not None)
        buffer, group = bucket.pack(map(_take_dense, bucket.parameters)), bucket.replicas.group
        whole = as_summable(buffer.view(-1))
        if bucket.zero:  # In place, into this replica's row.
            own = as_summable(buffer[group.rank()])
            work = reduce_scatter_single(own, whole, group=group, async_op=True)
        else:
            work = dist.all_reduce(whole, group=group, async_op=True)
        self._started.append(_Started(bucket, buffer, work))

    def _ask_replicas(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters with a gradient on any replica, and those with a late one."""
        by_group: dict[dist.ProcessGroup, list[Tensor]] = {}
        for parameter, bucket in self._buckets.items():
            by_group.setdefault(bucket.replicas.host_group, []).append(parameter)
        used: list[Tensor] = []
        late: list[Tensor] = []
        for group, parameters in by_group.items():
            grew = [parameter.grad is not None for parameter in parameters]
            has_grad = [own or p in self._used for p, own in zip(parameters, grew)]
            flags = torch.tensor([has_grad, grew], dtype=torch.uint8)
            dist.all_reduce(flags, dist.ReduceOp.MAX, group)
            has_grad, grew = flags.tolist()
            used += compress(parameters, has_grad)
            late += compress(parameters, grew)
        return used, late


def _take_dense(parameter: Tensor) -> Tensor:
    unshare_grad(parameter)  # It may be summed in place.
    grad = take_grad(parameter)
    return zero_grad_of(parameter) if grad is None else grad.to_dense().contiguous()
