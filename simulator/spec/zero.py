"""What each ZeRO stage shards, and when it gathers and reduces. Costs and plans both follow it."""

from typing import NamedTuple

from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.spec.mesh import REPLICA_AXES
from pipeloom.simulator.spec.setup import Setup


class Zero(NamedTuple):
    """What a parameter's replicas share out among them."""

    optimizer_state: bool
    gradients: bool  # Reduced in every micro-batch, and not once after the last.
    weights: bool  # Gathered in every job, and not once after the optimizer.

    def gathers_in(self, kind: Kind) -> bool:
        """A weight gradient needs no weights, and one gather serves recomputation and backward."""
        return self.weights and kind != "W"

    def reduces_in(self, kind: Kind) -> bool:
        return self.gradients and kind in "BW"


def zero_of(setup: Setup) -> Zero:
    # Under a pipeline, stage 2 reduces once a step, and so keeps whole gradients until then.
    gradients = setup.zero == 3 or (setup.zero == 2 and setup.pp == 1)
    return Zero(setup.zero > 0, gradients, setup.zero == 3)


def has_own_expert_replicas(setup: Setup) -> bool:
    """Say whether the experts' replicas are several, and other ranks than the dense weights'."""
    mesh = setup.mesh
    return mesh.size("expert_dp") not in (1, mesh.size(REPLICA_AXES))
