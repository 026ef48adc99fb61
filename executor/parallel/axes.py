"""How a parameter lies on the mesh. Reduction, the norm and start-up copies all go by this.

Along an axis that a parameter does not name, every rank has the same values and the same gradient.
"""

from typing import NamedTuple

from torch import Tensor

from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.parallel.tensor.sharding import has_partial_grad, sharding_of
from pipeloom.simulator.spec.mesh import REPLICA_AXES, Axis

_AXES = "pipeloom_axes"


class ParameterAxes(NamedTuple):
    sharded: tuple[Axis, ...]  # Each rank has another part of the parameter.
    summed: tuple[Axis, ...]  # Each rank has a term of its gradient.

    @property
    def replica_axes(self) -> tuple[Axis, ...]:
        """The data-parallel ones: their sums overlap the backward, and ZeRO shards along them."""
        return tuple(axis for axis in self.summed if axis != "tp")

    def is_first_copy(self, groups: Groups, zero: bool) -> bool:
        """Say whether this is the first of the ranks that end a step with the same gradient."""
        mesh, distinct = groups.mesh, self.sharded + (self.replica_axes if zero else ())
        first = mesh.group(distinct, groups.rank)[0]
        return all(mesh.coordinate(first, axis) == 0 for axis, _ in mesh if axis != "pp")


def set_axes(parameter: Tensor, axes: ParameterAxes) -> None:
    """For a parameter that is no dense weight, such as an expert's, before `Pipeline` sees it."""
    setattr(parameter, _AXES, axes)


def axes_of(parameter: Tensor) -> ParameterAxes:
    declared: ParameterAxes | None = getattr(parameter, _AXES, None)
    if declared is not None:
        return declared
    placements = getattr(parameter, "placements", ())
    is_split = sharding_of(parameter) or any(own.is_shard() for own in placements)
    return ParameterAxes(
        sharded=("tp",) if is_split else (),
        summed=(*REPLICA_AXES, "tp") if has_partial_grad(parameter) else REPLICA_AXES,
    )
