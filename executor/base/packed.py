"""The inputs of a batch whose sequences each hold several samples."""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeloom.executor.base.trees import Tree, to_device


class PackedTokens(NamedTuple):
    """Both are [batch, tokens]. Every stage is called with `positions=`, the first on `tokens`.

    A sample starts wherever a position is not one more than the position before it.
    """

    tokens: Tensor
    positions: Tensor


def inputs_to_device(inputs: Tree, device: torch.device) -> Tree:
    """Positions stay where they are, since the host reads from them where the samples start."""
    if isinstance(inputs, PackedTokens):
        return inputs._replace(tokens=to_device(inputs.tokens, device))
    if type(inputs) is list:
        return [inputs_to_device(each, device) for each in inputs]
    return to_device(inputs, device)
