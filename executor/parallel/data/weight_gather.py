"""ZeRO's all-gather: every replica gets the rows of the weights that the others have updated.

All buckets start at once, in one order and before any transfer of the next step, as NCCL needs.
Each is awaited and copied into its parameters only when one of them is about to be used.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pipeloom.executor.autograd.local import local
from pipeloom.executor.comm.collectives import all_gather_single, as_sendable
from pipeloom.executor.parallel.data.buckets import Bucket, owned_rows


class _Started(NamedTuple):
    bucket: Bucket
    buffer: Tensor
    work: dist.Work


class WeightGather:
    def __init__(self) -> None:
        self.pending: set[Tensor] = set()  # Parameters whose other rows are out of date.
        self._started: deque[_Started] = deque()
        self._hooks: list[RemovableHandle] = []

    def run(self, buckets: Iterable[Bucket]) -> None:
        """Gather now, with one bucket's buffer at a time."""
        for bucket in buckets:
            self._start(bucket)
            self._finish_next()

    def start(self, buckets: Iterable[Bucket], stages: Iterable[nn.Module]) -> None:
        """Until the gather is over, saving or loading a stage's state dict waits for it."""
        for bucket in buckets:
            self._start(bucket)
        for stage in stages if self._started else ():
            # Lambdas, since a deep copy of the stage would copy a bound method's object.
            self._hooks.append(stage.register_state_dict_pre_hook(lambda *_: self._finish_all()))
            self._hooks.append(
                stage.register_load_state_dict_pre_hook(lambda *_: self._finish_all())
            )

    @contextmanager
    def under_forward(self, stage: nn.Module) -> Iterator[None]:
        """The built-in model asks for each layer's weights. Other stages may read any at once."""
        if not hasattr(stage, "await_weights"):
            self.wait_for(stage)
            yield
            return
        vars(stage)["await_weights"] = self.wait_for
        try:
            yield
        finally:
            vars(stage)["await_weights"] = None
        self.wait_for(stage)

    def wait_for(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            while parameter in self.pending:
                self._finish_next()

    def wait(self) -> None:
        self._finish_all()
        while self._hooks:
            self._hooks.pop().remove()

    def _finish_all(self) -> None:
        """For the hooks, which must not be removed while torch goes through them."""
        while self._started:
            self._finish_next()

    def _start(self, bucket: Bucket) -> None:
        """The gather works in place: in the buffer, which a lone parameter may be itself."""
        replicas, values = bucket.replicas, [*map(local, bucket.parameters)]
        if len(values) == 1:
            buffer = bucket.pack(values)
        else:
            rows = (torch.atleast_1d(v)[owned_rows(v, replicas, zero=True)] for v in values)
            shard = bucket.pack_shard(rows)
            buffer = shard.new_empty(replicas.size, len(shard))
            buffer[replicas.group.rank()] = shard
        whole = as_sendable(buffer).view(-1)
        own = as_sendable(buffer[replicas.group.rank()]).view(-1)
        work = all_gather_single(whole, own, replicas.group, async_op=True)
        self._started.append(_Started(bucket, buffer, work))
        self.pending.update(bucket.parameters)

    def _finish_next(self) -> None:
        bucket, buffer, work = self._started.popleft()
        self.pending.difference_update(bucket.parameters)
        work.wait()
        for parameter, whole in zip(bucket.parameters, bucket.unpack(buffer)):
            local(parameter).copy_(whole)
