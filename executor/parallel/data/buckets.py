"""A bucket is a run of parameters that cross the data-parallel axis in one collective.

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

# The default of torch's DistributedDataParallel.
BUCKET_BYTES = 25 * 2**20


def rows_of_shard(parameter: Tensor, shard: int, shards: int) -> slice:
    rows = len(torch.atleast_1d(local(parameter)))
    each = -(-rows // shards)
    return slice(min(shard * each, rows), min((shard + 1) * each, rows))


class Bucket:
    def __init__(self, parameters: Sequence[Tensor], shards: int) -> None:
        self.parameters = parameters
        self._shards = shards
        self._shapes = [local(parameter).shape for parameter in parameters]
        self._widths = [
            rows_of_shard(parameter, 0, shards).stop * prod(shape[1:])
            for parameter, shape in zip(parameters, self._shapes)
        ]

    def pack(self, tensors: Iterable[Tensor]) -> Tensor:
        """Return a buffer from one whole tensor for each parameter. A lone one is not copied."""
        columns = [
            _padded(tensor, self._shards * width).view(self._shards, width)
            for tensor, width in zip(tensors, self._widths)
        ]
        return columns[0].contiguous() if len(columns) == 1 else torch.cat(columns, dim=1)

    def pack_shard(self, tensors: Iterable[Tensor]) -> Tensor:
        """Return one row of a buffer, from that shard's rows of each parameter."""
        return torch.cat([_padded(tensor, width) for tensor, width in zip(tensors, self._widths)])

    def unpack(self, buffer: Tensor) -> Iterator[Tensor]:
        """Yield the whole tensors. With one shard, they are views of the buffer."""
        for column, shape in zip(buffer.split(self._widths, dim=1), self._shapes):
            yield column.reshape(-1)[: shape.numel()].view(shape)


def fill_buckets(parameters: Iterable[Tensor], shards: int) -> list[Bucket]:
    """Return buckets of one type each, in the order in which they fill up."""
    full: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        kind = parameter.dtype, grad_dtype(parameter)
        members, size = filling.pop(kind, ([], 0))
        members.append(parameter)
        size += local(parameter).numel() * grad_dtype(parameter).itemsize
        if size >= BUCKET_BYTES:
            full.append(members)
        else:
            filling[kind] = members, size
    return [Bucket(members, shards) for members in full + [rest for rest, _ in filling.values()]]


def sum_in_buckets(
    grads: Mapping[Tensor, Tensor], group: dist.ProcessGroup
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each parameter with the sum of its gradient over a group."""
    for bucket in fill_buckets(grads, shards=1):
        buffer = bucket.pack(grads[parameter] for parameter in bucket.parameters)
        dist.all_reduce(as_summable(buffer), group=group)
        yield from zip(bucket.parameters, bucket.unpack(buffer))


def _padded(tensor: Tensor, numel: int) -> Tensor:
    flat = tensor.to_dense().reshape(-1)
    return flat if len(flat) == numel else torch.nn.functional.pad(flat, (0, numel - len(flat)))
