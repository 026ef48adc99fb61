"""The parameters of a rank's stages, which may be frozen, added or replaced between steps."""

from collections.abc import Iterable, Mapping
from itertools import chain

from torch import Tensor, nn

from pipeloom.executor.autograd.local import local
from pipeloom.executor.comm.collectives import broadcast
from pipeloom.executor.comm.groups import AxisGroup
from pipeloom.executor.parallel.data.buckets import Bucket, fill_buckets
from pipeloom.simulator.plan.plan import Plan


class StageParameters:
    def __init__(self, plan: Plan, rank: int, stages: Mapping[int, nn.Module], shards: int) -> None:
        self.shards = shards
        self.by_stage: dict[int, list[nn.Parameter]] = {}
        self.all: dict[nn.Parameter, None] = {}  # An ordered set.
        # Stages as they finish, each with its parameters backwards. A shared one goes last.
        self.by_completion: dict[int, list[nn.Parameter]] = {}
        self._stages = stages
        self._last_first = [*dict.fromkeys(job.stage for job in reversed(plan.jobs[rank]))]
        self._buckets: tuple[list[bool], list[Bucket]] | None = None  # With what was trainable.

    def __contains__(self, tensor: object) -> bool:
        return tensor in self.all

    @property
    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.all]

    def refresh(self, found: Mapping[int, list[nn.Parameter]]) -> None:
        self.by_stage, self._buckets = dict(found), None
        self.all = dict.fromkeys(chain(*found.values()))
        by_completion: dict[int, list[nn.Parameter]] = {}
        seen: set[nn.Parameter] = set()
        for index in self._last_first:
            by_completion[index] = [p for p in reversed(found[index]) if p not in seen]
            seen.update(found[index])
        self.by_completion = dict(reversed(by_completion.items()))

    def changes(self) -> dict[int, list[nn.Parameter]] | None:
        """Return each stage's parameters, if they are not those of the last `refresh`."""
        found = {index: [*stage.parameters()] for index, stage in self._stages.items()}
        is_same = self.by_stage and all(
            [*map(id, own)] == [*map(id, self.by_stage[index])] for index, own in found.items()
        )
        return None if is_same else found

    def gradient_buckets(self) -> list[Bucket]:
        """No bucket spans two stages, so none waits for a stage that finishes later."""
        trainable = self.trainable
        if self._buckets is None or trainable != self._buckets[0]:
            self._buckets = trainable, self._fill(self.by_completion.values())
        return self._buckets[1]

    def weight_buckets(self) -> list[Bucket]:
        """In the order of the forward, taken to be that of the stages and of their parameters."""
        place: dict[Tensor, int] = {parameter: index for index, parameter in enumerate(self.all)}
        first_users = {p: index for index, own in reversed(self.by_stage.items()) for p in own}
        buckets = self._fill(
            [p for p in own if first_users[p] == index] for index, own in self.by_stage.items()
        )
        return sorted(buckets, key=lambda bucket: place[bucket.parameters[0]])

    def _fill(self, runs: Iterable[list[nn.Parameter]]) -> list[Bucket]:
        trained = ([p for p in run if p.requires_grad] for run in runs)
        return [*chain(*(fill_buckets(run, self.shards) for run in trained))]


def copy_first_replica(tensors: Iterable[Tensor], replicas: AxisGroup) -> None:
    """Replicas only stay equal if they start so."""
    for tensor in tensors if replicas.size > 1 else ():
        broadcast(local(tensor), replicas.ranks[0], replicas.group)
