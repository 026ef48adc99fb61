"""The GPUs that hold the same weights, and the collectives among them."""

from collections import Counter
from typing import NamedTuple

from pipeloom.simulator.costs.topology import Group, axis_group, dp_group
from pipeloom.simulator.spec.mesh import CollectiveKind
from pipeloom.simulator.spec.models.modules import Sharding
from pipeloom.simulator.spec.setup import Setup


class Replicas(NamedTuple):
    dense: Group
    experts: Group

    def of(self, sharding: Sharding) -> Group:
        return self.experts if "ep" in sharding else self.dense

    def split(self, parameters: Counter[Sharding]) -> dict[Group, int]:
        """Count parameters by the group that replicates them."""
        counts: dict[Group, int] = {}
        for sharding, count in parameters.items():
            group = self.of(sharding)
            counts[group] = counts.get(group, 0) + count
        return counts

    def replicated(self, parameters: Counter[Sharding]) -> int:
        """Count those that have other replicas, and so take part in collectives."""
        return sum([count for sharding, count in parameters.items() if self.of(sharding).size > 1])

    def shard(self, parameters: Counter[Sharding]) -> float:
        """Count those that are left to one GPU when the replicas share them out."""
        return sum(count / group.size for group, count in self.split(parameters).items())

    def collective_us(
        self, kind: CollectiveKind, parameters: Counter[Sharding], bytes_each: int
    ) -> float:
        return sum(
            group.collective_us(kind, count * bytes_each)
            for group, count in self.split(parameters).items()
            if count
        )


def replicas_of(setup: Setup, rank: int) -> Replicas:
    """Return a pipeline rank's groups: `dp` × `cp` for dense weights, `expert_dp` for experts."""
    return Replicas(dp_group(setup, rank), axis_group(setup, "expert_dp", rank))
