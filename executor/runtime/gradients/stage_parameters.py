"""The parameters of a rank's stages, which may be frozen, added or replaced between steps."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.local import local
from pipeloom.executor.autograd.weight_grads import grad_dtype
from pipeloom.executor.comm.collectives import broadcast, gather_objects
from pipeloom.executor.comm.groups import AxisGroup, Groups
from pipeloom.executor.parallel.axes import axes_of
from pipeloom.executor.parallel.data.buckets import Bucket, fill_buckets, owned_rows
from pipeloom.executor.parallel.fsdp.wrapped import fsdp_modules
from pipeloom.executor.parallel.tied import Tie
from pipeloom.simulator.plan.plan import Plan


class StageParameters:
    """Every rank of the world makes this together. With `zero`, replicas share out the rows."""

    def __init__(
        self,
        plan: Plan,
        groups: Groups,
        stages: Mapping[int, nn.Module],
        ties: Sequence[Tie],
        zero: bool,
    ) -> None:
        self.zero, self.ties = zero, ties
        self.by_stage: dict[int, list[nn.Parameter]] = {}
        self.replicas: dict[Tensor, AxisGroup] = {}  # Has every parameter, in order.
        # Stages as they finish, each with its parameters backwards. A shared one goes last.
        self.by_completion: dict[int, list[nn.Parameter]] = {}
        self._groups, self._stages = groups, stages
        jobs = plan.jobs[groups.pp.position]
        self._last_first = [*dict.fromkeys(job.stage for job in reversed(jobs))]
        self._buckets: tuple[list[bool], list[Bucket]] | None = None  # With what was trainable.
        found = self._find()
        # All ranks must make a group, also those whose stages have no use for it.
        used = {axes_of(parameter).replica_axes for parameter in chain(*found.values())}
        for axes in sorted(set().union(*gather_objects(used))):
            groups.along(axes)
        self.adopt(found)

    def __contains__(self, tensor: object) -> bool:
        return tensor in self.replicas

    @property
    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.replicas]

    def with_fp32_grads(self) -> list[Tensor]:
        """Leave out those under a user's own `fully_shard`, whose policy sets their types."""
        wrappers = chain(*map(fsdp_modules, self._stages.values()))
        wrapped = {parameter for wrapper in wrappers for parameter in wrapper.parameters()}
        return [p for p in self.replicas if grad_dtype(p) == torch.float32 and p not in wrapped]

    def changes(self) -> dict[int, list[nn.Parameter]] | None:
        """Return each stage's parameters, if they are not those of the last `adopt`."""
        found = self._find()
        is_same = all([*map(id, own)] == [*map(id, self.by_stage[i])] for i, own in found.items())
        return None if is_same else found

    def adopt(self, found: Mapping[int, list[nn.Parameter]]) -> None:
        """Take these as the stages' parameters. New ones start from their first replica."""
        replicas: dict[Tensor, AxisGroup] = {
            p: self._groups.along(axes_of(p).replica_axes) for p in chain(*found.values())
        }
        self.ties = [tie.following(self._stages, replicas) for tie in self.ties]
        for parameter, group in replicas.items():
            if parameter not in self.replicas:
                copy_first_replica([parameter], group)
        self.by_stage, self.replicas, self._buckets = dict(found), replicas, None
        by_completion: dict[int, list[nn.Parameter]] = {}
        seen: set[nn.Parameter] = set()
        for index in self._last_first:
            by_completion[index] = [p for p in reversed(found[index]) if p not in seen]
            seen.update(found[index])
        self.by_completion = dict(reversed(by_completion.items()))

    def owned_rows(self, parameter: Tensor) -> slice:
        return owned_rows(parameter, self._groups.along(axes_of(parameter).replica_axes), self.zero)

    def gradient_buckets(self) -> list[Bucket]:
        """No bucket spans two stages, so none waits for a stage that finishes later."""
        trainable = self.trainable
        if self._buckets is None or trainable != self._buckets[0]:
            self._buckets = trainable, self._fill(self.by_completion.values())
        return self._buckets[1]

    def weight_buckets(self) -> list[Bucket]:
        """In the order of the forward, taken to be that of the stages and of their parameters."""
        place = {parameter: index for index, parameter in enumerate(self.replicas)}
        first_users = {p: index for index, own in reversed(self.by_stage.items()) for p in own}
        buckets = self._fill(
            [p for p in own if first_users[p] == index] for index, own in self.by_stage.items()
        )
        return sorted(buckets, key=lambda bucket: place[bucket.parameters[0]])

    def _find(self) -> dict[int, list[nn.Parameter]]:
        return {index: [*stage.parameters()] for index, stage in self._stages.items()}

    def _fill(self, runs: Iterable[list[nn.Parameter]]) -> list[Bucket]:
        """A parameter that has no other replica is in no bucket."""
        replicas = self.replicas
        trained = (
            ((p, replicas[p]) for p in run if p.requires_grad and replicas[p].size > 1)
            for run in runs
        )
        return [bucket for run in trained for bucket in fill_buckets(run, self.zero)]


def copy_first_replica(tensors: Iterable[Tensor], replicas: AxisGroup) -> None:
    """Replicas only stay equal if they start so."""
    for tensor in tensors if replicas.size > 1 else ():
        broadcast(local(tensor), replicas.ranks[0], replicas.group)
