"""Tells the parameters that FSDP has sharded from the others, without importing it."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from pipeloom.executor.parallel.axes import ParameterAxes, set_axes

_SHARDED, _GATHERED = "pipeloom_fsdp_sharded", "pipeloom_fsdp_gathered"
# Not an attribute, since a deep copy of the stage would read the freed storage.
_gathered_forms: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def mark_sharded(parameter: Tensor, before: ParameterAxes) -> None:
    """Its gradient is summed over its replicas by the time that the pipeline takes it."""
    replicas = before.replica_axes
    rest = tuple(axis for axis in before.summed if axis not in replicas)
    set_axes(parameter, ParameterAxes(before.sharded + replicas, rest))
    setattr(parameter, _SHARDED, True)


def mark_gathered(parameter: Tensor, sharded: Tensor) -> None:
    setattr(parameter, _GATHERED, True)
    _gathered_forms[sharded] = parameter


def is_sharded(parameter: object) -> bool:
    """Say whether it is a DTensor of which each replica has a part."""
    return hasattr(parameter, _SHARDED)


def is_gathered(parameter: object) -> bool:
    """Say whether it stands in for a sharded one while a job runs."""
    return hasattr(parameter, _GATHERED)


def gathered_form(parameter: Tensor) -> Tensor:
    """Return the tensor that a job computes with, and whose `.grad` it adds to."""
    found: torch.Tensor = _gathered_forms.get(parameter, parameter)
    return found
