"""Refuses modules that reduce their gradients over replicas by themselves.

The pipeline broadcasts the first replica's weights, which would overwrite another replica's shards,
and it sums gradients after many backwards, some of them split.
"""

from collections.abc import Container

from torch import Tensor, nn

from pipeloom.executor.parallel.fsdp.marks import is_sharded
from pipeloom.executor.parallel.fsdp.wrapped import fsdp_modules, is_accepted

# By name, since importing them is slow, and other libraries' wrappers go by these names too.
_WRAPPERS = {
    "DistributedDataParallel": "DistributedDataParallel",
    "DDP": "replicate",
    "FSDPModule": "fully_shard",
    "FullyShardedDataParallel": "FullyShardedDataParallel",
    "ShardedDataParallel": "ShardedDataParallel",
    "DeepSpeedEngine": "DeepSpeed",
}
_ADVICE = (
    "Pipeline sums gradients over the plan's dp replicas itself, so give it the plain module. "
    "To shard it, set zero in the plan."
)


def wrapper_problem(
    owner: str, module: nn.Module, tp_ranks: Container[int], is_new_stage: bool = False
) -> str | None:
    """Return why a module cannot be used, if it cannot. `tp_ranks` are this rank and its peers.

    A stage may come under `fully_shard`, but may not be put under it later.
    """
    allowed = [own for own in fsdp_modules(module) if is_new_stage or is_accepted(own)]
    managed = {parameter for own in allowed for parameter in own.parameters()}
    for path, part in module.named_modules():
        for kind in type(part).__mro__ if part not in allowed else ():
            if wrapper := _WRAPPERS.get(kind.__name__):
                where = f"{owner}'s {path}" if path else owner
                return f"{where} is under {wrapper}, which reduces gradients by itself. {_ADVICE}"
    for name, parameter in module.named_parameters():
        if parameter in managed or is_sharded(parameter):
            continue
        if any(rank not in tp_ranks for rank in _ranks_with_shards(parameter)):
            return f"{owner}'s {name} is sharded over ranks that are not its tp peers. {_ADVICE}"
    return None


def _ranks_with_shards(parameter: Tensor) -> list[int]:
    """Return the ranks that hold the other parts of a DTensor."""
    mesh = getattr(parameter, "device_mesh", None)
    if mesh is None or (place := mesh.get_coordinate()) is None:
        return []
    placements = zip(getattr(parameter, "placements", ()), place)
    along = tuple(at if placement.is_replicate() else slice(None) for placement, at in placements)
    ranks: list[int] = mesh.mesh[along].flatten().tolist()
    return ranks
