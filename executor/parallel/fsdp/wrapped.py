"""Stages to which the user has applied `fully_shard`. They gather and reduce by its own hooks."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.parallel.axes import ParameterAxes
from pipeloom.executor.parallel.fsdp.marks import mark_sharded
from pipeloom.executor.parallel.tensor.linear import ShardedLayer
from pipeloom.simulator.spec.mesh import REPLICA_AXES

_ACCEPTED = "pipeloom_accepted"


def fsdp_modules(stage: nn.Module) -> list[Any]:
    """By name, since importing the class is slow."""
    return [
        module
        for module in stage.modules()
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)
    ]


def is_accepted(module: nn.Module) -> bool:
    return _ACCEPTED in vars(module)


def wrapping_problem(owner: str, stage: nn.Module, groups: Groups) -> str | None:
    """Return why a stage's own `fully_shard` would give wrong gradients, if it would."""
    replicas = groups.along(REPLICA_AXES).ranks
    for wrapper in fsdp_modules(stage):
        wrapper.reshard()
        if any(isinstance(own, ShardedLayer) and own.peers.size > 1 for own in wrapper.modules()):
            return (
                f"{owner} has Pipeloom's tensor-parallel layers under fully_shard. Give Pipeline "
                "the stage without it, and a plan with zero: 3."
            )
    for name, parameter in _managed(stage):
        shards, *others = _ranks_by_dimension(parameter)
        is_split = parameter.placements[0].is_replicate() is False
        if (
            set(shards) != set(replicas)
            or not is_split
            or set().union(*others) - {*groups.tp.ranks}
        ):
            return (
                f"{owner}'s {name} is under fully_shard, but is not sharded over exactly its "
                f"replicas, ranks {list(replicas)}. Give fully_shard the mesh's dp axis, or give "
                "Pipeline the plain stage and a plan with zero: 3."
            )
    return None


def accept(stage: nn.Module) -> None:
    """Backwards start at the scale of the mean over all replicas, so FSDP must only add."""
    for wrapper in fsdp_modules(stage):
        wrapper.set_gradient_divide_factor(1.0)
        wrapper.set_force_sum_reduction_for_comms(True)
        vars(wrapper)[_ACCEPTED] = True
    for _, parameter in _managed(stage):
        by_peers = any(not own.is_replicate() for own in parameter.placements[1:])
        mark_sharded(parameter, ParameterAxes(("tp",) if by_peers else (), REPLICA_AXES))


def _managed(stage: nn.Module) -> Iterator[tuple[str, Any]]:
    """An ignored parameter is a plain one, and the pipeline reduces it."""
    inside = {own for wrapper in fsdp_modules(stage) for own in wrapper.parameters()}
    for name, parameter in stage.named_parameters():
        if parameter in inside and hasattr(parameter, "placements"):
            yield name, parameter


def _ranks_by_dimension(parameter: Any) -> Iterator[list[int]]:
    mesh = parameter.device_mesh
    place = mesh.get_coordinate()
    for dim in range(mesh.ndim):
        yield mesh.mesh[(*place[:dim], slice(None), *place[dim + 1 :])].tolist()
