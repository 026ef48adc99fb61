"""Gives a stage, which is built on the meta device, its dtypes and its values."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pipeloom.executor.models.hf.stage import TransformersStage
from pipeloom.executor.models.hf.structure import aliases
from pipeloom.executor.models.hf.weights import compute_buffers, set_tensor


def cast_parameters(model: Any, dtype: torch.dtype) -> None:
    """Buffers stay in fp32, and so do the weights that the family asks for."""
    kept = [re.compile(name.replace("*", ".*")) for name in model._get_dtype_plan(dtype)]
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(each.search(name) for each in kept):
            parameter.data = parameter.data.to(dtype)


def fill_buffers(
    stage: TransformersStage, value_of: Callable[[str], Tensor], device: torch.device | str
) -> None:
    """`value_of` takes a name of the uncut model."""
    model, structure = stage.model, stage.structure
    compute_buffers(model)
    for name, _ in [*model.named_buffers()]:
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        if attribute not in owner._non_persistent_buffers_set:
            # Every stage has those outside the layers, but only the first one saves them.
            is_saved = stage.part.has_embedding or structure.block_of(name) != name
            owner.register_buffer(attribute, value_of(name).clone(), persistent=is_saved)
    stage._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def fill_parameters(
    stage: TransformersStage,
    value_of: Callable[[str], Tensor],
    device: torch.device | str,
    unrounded: dict[Tensor, Tensor] | None = None,
) -> None:
    """`value_of` takes a name of the stage. `unrounded` gets the fp32 values of what trains."""
    for first, names in aliases(stage).items():
        empty = stage.get_parameter(first)
        if not empty.is_meta:
            continue
        value = value_of(first)
        parameter = nn.Parameter(value.to(device, empty.dtype), empty.requires_grad)
        set_tensor(stage, names, parameter)
        if unrounded is not None and empty.requires_grad and value.dtype != empty.dtype:
            unrounded[parameter] = value.to(device)
