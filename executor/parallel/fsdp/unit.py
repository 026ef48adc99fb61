"""A unit is a set of parameters that one all-gather takes: one `fully_shard` group.

`fully_shard` is applied to a module that only holds them and is never called, so none of its hooks
runs. They would follow one forward and one backward, and reduce before a W job has added its part.
Between jobs the stage has the DTensors, and while a unit is held it has the gathered parameters.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.autograd.local import local, take_grad, unshare_grad, zero_grad_of
from pipeloom.executor.autograd.weight_grads import grad_dtype
from pipeloom.executor.comm.collective_log import CollectiveLog, Started
from pipeloom.executor.comm.collectives import reduce_scatter_single
from pipeloom.executor.comm.groups import AxisGroup
from pipeloom.executor.parallel.axes import axes_of
from pipeloom.executor.parallel.data.buckets import Bucket, fill_buckets
from pipeloom.executor.parallel.fsdp.marks import mark_gathered, mark_sharded
from pipeloom.simulator.base.errors import InputError

Slot = tuple[nn.Module, str]  # A module, and its name for a parameter.


class Member(NamedTuple):
    name: str  # For messages.
    slots: list[Slot]

    def install(self, parameter: nn.Parameter) -> None:
        for module, attribute in self.slots:
            module._parameters[attribute] = parameter


class Unit:
    def __init__(
        self, members: Sequence[Member], values: Sequence[nn.Parameter], replicas: AxisGroup
    ) -> None:
        from torch.distributed.fsdp import fully_shard  # It takes a second to import.

        self.members, self.replicas = members, replicas
        self.gathered: list[nn.Parameter] = []  # Known after the first gather. Empty unless held.
        self.keeps = False  # Whether it stays gathered until `drop`.
        self.collectives: list[int] = []  # Shared by the rank's units: who started one, in order.
        self.number, self.log = 0, CollectiveLog()
        holder = nn.Module()
        for index, value in enumerate(values):
            holder.register_parameter(str(index), value)
        mesh = DeviceMesh.from_group(replicas.group, values[0].device.type)
        self._holder: Any = fully_shard(holder, mesh=mesh, reshard_after_forward=True)
        self.sharded = list(holder.parameters())
        self._attributes = [dict(vars(value)) for value in values]
        for sharded, value in zip(self.sharded, values):
            vars(sharded).update(vars(value))
            mark_sharded(sharded, axes_of(value))
        self._holds, self._is_whole, self._versions = 0, False, [0]
        self._gathering: tuple[Started, Any] | None = None
        self._buckets: list[Bucket] | None = None
        self._reducing: list[tuple[Started, Bucket, Tensor, dist.Work]] = []
        self._sums: dict[Bucket, Tensor] = {}  # This replica's row of each, over the step so far.
        self.used: set[Tensor] = set()  # The gathered parameters that have had a gradient.
        self._install(self.sharded)

    def begin_step(self) -> None:
        for member, sharded in zip(self.members, self.sharded):
            if any(module._parameters.get(name) is not sharded for module, name in member.slots):
                raise InputError(
                    f"{member.name} was replaced after zero had sharded it. Change it in place, "
                    "or make a new Pipeline.",
                    "zero",
                )
            refuse_hooks(member.name, sharded)
        self._follow_sharded()

    def hold(self) -> None:
        """Start the gather, unless the parameters are whole or on their way."""
        self._holds += 1
        if not self._is_whole and self._gathering is None:
            self.collectives.append(self.number)
            self._gathering = self.log.start("unshard"), self._holder.unshard(async_op=True)

    def wait(self) -> None:
        if self._gathering is None:
            return
        (started, gathering), self._gathering = self._gathering, None
        if self.gathered:
            gathering.wait()
        else:
            with torch.inference_mode(False):  # The same parameters serve later steps.
                gathering.wait()
            self._adopt_gathered()
        self.log.end(started)
        self._is_whole, self._versions = True, [own._version for own in self.gathered]
        self._install(self.gathered)

    def release(self) -> None:
        self._holds -= 1
        if self._holds == 0 and not self.keeps:
            self.wait()
            self.check_unchanged()
            self._reshard()

    def check_unchanged(self) -> None:
        for member, own, version in zip(self.members, self.gathered, self._versions):
            if self._is_whole and own._version != version:
                raise InputError(
                    f"a stage changes {member.name} in place, which would be lost once zero "
                    "shards it again. Make it a buffer, or use zero: 1.",
                    "zero",
                )

    def start_reduce(self) -> None:
        """Reduce-scatter the gradients so far. Zeros stand in for those that this replica lacks."""
        if self._buckets is None:
            # The largest first, so that each of those is a bucket by itself, and is not copied.
            trained = [own for own in self.gathered if own.requires_grad]
            trained.sort(key=Tensor.numel, reverse=True)
            self._buckets = fill_buckets(((own, self.replicas) for own in trained), zero=True)
        group = self.replicas.group
        for bucket in self._buckets:
            self.collectives.append(-1 - self.number)
            buffer = bucket.pack(map(self._take, bucket.parameters))
            own_row = buffer[group.rank()]  # In place.
            started = self.log.start("reduce_grad")
            work = reduce_scatter_single(own_row, buffer.view(-1), group=group, async_op=True)
            self._reducing.append((started, bucket, own_row, work))

    def finish_reduce(self) -> None:
        while self._reducing:
            started, bucket, own_row, work = self._reducing.pop(0)
            work.wait()
            self.log.end(started)
            if bucket in self._sums:
                self._sums[bucket].add_(own_row)
            else:
                self._sums[bucket] = own_row.clone()

    def sums(self) -> dict[Tensor, Tensor]:
        """Return this replica's rows of the step's gradients, by gathered parameter."""
        pairs = zip(self.gathered, self.sharded)
        shapes: dict[Tensor, torch.Size] = {own: local(sharded).shape for own, sharded in pairs}
        return {
            own: part[: shapes[own].numel()].view(shapes[own])
            for bucket, row in self._sums.items()
            for own, part in zip(bucket.parameters, row.split(bucket.widths))
        }

    def drop(self) -> None:
        """End a step, even a failed one. A gather that is in flight must not serve the next."""
        self.wait()
        self._reshard()
        for own in self.gathered:
            own.grad = None
        self._holds, self._reducing, self._sums, self.used = 0, [], {}, set()

    def _take(self, parameter: Tensor) -> Tensor:
        unshare_grad(parameter)
        if (grad := take_grad(parameter)) is None:
            return zero_grad_of(parameter)
        self.used.add(parameter)
        return grad.to_dense().contiguous()

    def _reshard(self) -> None:
        if self._is_whole:
            self._holder.reshard()
            self._is_whole = False
            self._install(self.sharded)

    def _adopt_gathered(self) -> None:
        self.gathered = list(self._holder.parameters())
        for own, sharded, attributes in zip(self.gathered, self.sharded, self._attributes):
            vars(own).update(attributes)
            mark_gathered(own, sharded)
        self._follow_sharded()

    def _follow_sharded(self) -> None:
        for own, sharded in zip(self.gathered, self.sharded):
            wanted = sharded.requires_grad, grad_dtype(sharded)
            if (own.requires_grad, grad_dtype(own)) != wanted:
                own.requires_grad, own.grad_dtype = wanted
                self._buckets = None

    def _install(self, parameters: Sequence[nn.Parameter]) -> None:
        for member, parameter in zip(self.members, parameters):
            member.install(parameter)


def refuse_hooks(name: str, parameter: Tensor) -> None:
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        raise InputError(
            f"{name} has a gradient hook, which would never run once zero shards it. Remove the "
            "hook, or use zero: 1.",
            "zero",
        )
