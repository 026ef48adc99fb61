"""The inputs of a batch whose sequences each hold several samples."""

from typing import NamedTuple

from torch import Tensor


class PackedTokens(NamedTuple):
    """Both are [batch, tokens]. Every stage is called with `positions=`, the first on `tokens`.

    A sample starts wherever a position is not one more than the position before it.
    """

    tokens: Tensor
    positions: Tensor
