"""Builds a rank's stages, refuses those that cannot be used, and puts them on their device."""

from collections.abc import Callable, Container, Mapping
from itertools import chain

import torch
from torch import nn

from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.comm.mesh import world_has_nccl
from pipeloom.executor.parallel.data.wrappers import wrapper_problem
from pipeloom.executor.parallel.fsdp.blocks import move_unsharded
from pipeloom.executor.runtime.passes.own_settings import recompute_problem
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.plan import Plan


def build_stages(
    plan: Plan,
    rank: int,
    build_stage: Callable[[int], nn.Module],
    loss_fn: object,
    tp_ranks: Container[int],
) -> dict[int, nn.Module]:
    """Every rank calls this together. What one of them refuses, all do."""
    stages = {index: build_stage(index) for index, at in enumerate(plan.placement) if at == rank}
    problem = stages_problem(stages, tp_ranks, are_new=True)
    for index, module in stages.items():
        problem = problem or recompute_problem(plan, index, module)
    if isinstance(loss_fn, nn.Module):
        problem = problem or wrapper_problem("loss_fn", loss_fn, tp_ranks)
    if first := next(filter(None, gather_objects(problem)), None):
        raise InputError(first)
    return stages


def stages_problem(
    stages: Mapping[int, object], tp_ranks: Container[int], are_new: bool = False
) -> str | None:
    for index, module in stages.items():
        if not isinstance(module, nn.Module):
            return f"build_stage({index}) returned a {type(module).__name__}, not an nn.Module."
        if problem := wrapper_problem(f"stage {index}", module, tp_ranks, are_new):
            return problem
    return None


def move_to_device(
    stages: Mapping[int, nn.Module], wanted: torch.device | str | None, shards: bool = False
) -> torch.device:
    """With `shards`, the parameters that FSDP takes are left for it, to move a block at a time."""
    tensors = [*chain(*(chain(stage.parameters(), stage.buffers()) for stage in stages.values()))]
    if wanted is None:
        default = "cuda" if world_has_nccl() else "cpu"
        wanted = next((tensor.device for tensor in tensors if tensor.is_cuda), default)
    device = torch.empty(0, device=wanted).device  # Fills in the current GPU's index.
    if shards:
        for stage in stages.values():
            move_unsharded(stage, device)
    elif any(tensor.device != device for tensor in tensors):
        for stage in stages.values():
            stage.to(device)
    return device
