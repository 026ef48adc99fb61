"""A bucket is a run of parameters that one collective takes, over their common replicas.

Its buffer has one row for each shard. Under ZeRO a replica's shard holds its run of every
parameter's rows, cut as `torch.chunk` cuts them; otherwise there is one shard, with everything.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.autograd.local import local
from pipeloom.executor.autograd.weight_grads import grad_dtype
from pipeloom.executor.comm.collectives import as_summable
from pipeloom.executor.comm.groups import AxisGroup

# The default of torch's DistributedDataParallel.
BUCKET_BYTES = 25 * 2**20


def rows_of_shard(parameter: Tensor, shard: int, shards: int) -> slice:
    rows = len(torch.atleast_1d(local(parameter)))
    each = -(-rows // shards)
    return slice(min(shard * each, rows), min((shard + 1) * each, rows))


def owned_rows(parameter: Tensor, replicas: AxisGroup, zero: bool) -> slice:
    shard, shards = (replicas.group.rank(), replicas.size) if zero else (0, 1)
    return rows_of_shard(parameter, shard, shards)


class Bucket:
    def __init__(self, parameters: Sequence[Tensor], replicas: AxisGroup, zero: bool) -> None:
        self.parameters, self.replicas, self.zero = parameters, replicas, zero
        self._shards = shards = replicas.size if zero else 1
        self._shapes = [local(parameter).shape for parameter in parameters]
        self.widths = [
            rows_of_shard(parameter, 0, shards).stop * prod(shape[1:])
            for parameter, shape in zip(parameters, self._shapes)
        ]

    def pack(self, tensors: Iterable[Tensor]) -> Tensor:
        """Return a buffer from one whole tensor for each parameter. A lone one is not copied."""
        columns = [
            _padded(tensor, self._shards * width).view(self._shards, width)
            for tensor, width in zip(tensors, self.widths)
        ]
        return columns[0].contiguous() if len(columns) == 1 else torch.cat(columns, dim=1)

    def pack_shard(self, tensors: Iterable[Tensor]) -> Tensor:
        """Return one row of a buffer, from that shard's rows of each parameter."""
        return torch.cat([_padded(tensor, width) for tensor, width in zip(tensors, self.widths)])

    def unpack(self, buffer: Tensor) -> Iterator[Tensor]:
        """Yield the whole tensors. With one shard, they are views of the buffer."""
        for column, shape in zip(buffer.split(self.widths, dim=1), self._shapes):
            yield column.reshape(-1)[: shape.numel()].view(shape)


def fill_buckets(parameters: Iterable[tuple[Tensor, AxisGroup]], zero: bool) -> list[Bucket]:
    """Return buckets of one type and group each, in the order in which they fill up."""
    full: list[Bucket] = []
    filling: dict[object, tuple[list[Tensor], AxisGroup, int]] = {}
    for parameter, replicas in parameters:
        kind = parameter.dtype, grad_dtype(parameter), replicas.ranks
        members, _, size = filling.pop(kind, ([], replicas, 0))
        members.append(parameter)
        size += local(parameter).numel() * grad_dtype(parameter).itemsize
        if size >= BUCKET_BYTES:
            full.append(Bucket(members, replicas, zero))
        else:
            filling[kind] = members, replicas, size
    return full + [Bucket(members, replicas, zero) for members, replicas, _ in filling.values()]


def sum_in_buckets(
    grads: Mapping[Tensor, Tensor], peers: AxisGroup
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each parameter with the sum of its gradient over a group."""
    for bucket in fill_buckets(((parameter, peers) for parameter in grads), zero=False):
        buffer = bucket.pack(grads[parameter] for parameter in bucket.parameters)
        dist.all_reduce(as_summable(buffer), group=peers.group)
        yield from zip(bucket.parameters, bucket.unpack(buffer))


def _padded(tensor: Tensor, numel: int) -> Tensor:
    flat = tensor.to_dense().reshape(-1)
    return flat if len(flat) == numel else torch.nn.functional.pad(flat, (0, numel - len(flat)))
