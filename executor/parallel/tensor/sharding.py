"""How a parameter relates to the whole one that a single process would hold.

A parameter is sharded, or replicated. The gradient of a replicated one is whole on every peer,
unless it is marked partial: each peer then saw only some of the tokens or heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

_SHARDING = "pipeloom_sharding"
_PARTIAL_GRAD = "pipeloom_partial_grad"


class Block(NamedTuple):
    """A run of indices along the sharded dimension."""

    start: int  # In the whole tensor.
    local_start: int
    length: int


@dataclass(frozen=True)
class Sharding:
    """One peer's share of a tensor: an equal part of each section along `dim`.

    A fused projection has several sections, such as query, key and value. A section that the peers
    do not divide, a vocabulary, is padded with zeros at its end.
    """

    whole_shape: tuple[int, ...]
    dim: int
    sections: tuple[int, ...]
    rank: int
    size: int

    @property
    def local_sections(self) -> list[int]:
        return [-(-section // self.size) for section in self.sections]

    @property
    def local_shape(self) -> tuple[int, ...]:
        before, after = self.whole_shape[: self.dim], self.whole_shape[self.dim + 1 :]
        return (*before, sum(self.local_sections), *after)

    @property
    def blocks(self) -> tuple[Block, ...]:
        """What this peer holds of each section, without the padding."""
        starts = accumulate(self.sections, initial=0)
        local_starts = accumulate(self.local_sections, initial=0)
        blocks = []
        for section, share, start, local_start in zip(
            self.sections, self.local_sections, starts, local_starts
        ):
            first = min(self.rank * share, section)
            blocks.append(Block(start + first, local_start, min(share, section - first)))
        return tuple(blocks)

    def take(self, whole: Tensor) -> Tensor:
        """Return a copy of this peer's share."""
        local = whole.new_zeros(self.local_shape)
        for start, local_start, length in self.blocks:
            local.narrow(self.dim, local_start, length).copy_(whole.narrow(self.dim, start, length))
        return local

    def join(self, shares: Sequence[Tensor]) -> Tensor:
        """Return the whole tensor, given every peer's share."""
        by_section = zip(*(share.split(self.local_sections, self.dim) for share in shares))
        sections = [
            torch.cat(parts, self.dim).narrow(self.dim, 0, length)
            for parts, length in zip(by_section, self.sections)
        ]
        return torch.cat(sections, self.dim)


def sharded_parameter(
    sharding: Sharding, device: torch.device | str | None, dtype: torch.dtype | None
) -> nn.Parameter:
    """Return a parameter of zeros that knows its sharding."""
    parameter = nn.Parameter(torch.zeros(sharding.local_shape, device=device, dtype=dtype))
    if sharding.size > 1:
        setattr(parameter, _SHARDING, sharding)
    return parameter


def allocate(module: nn.Module, device: torch.device | str, dtype: torch.dtype) -> None:
    """Give zeros to a module that was built on the meta device. `to_empty` would lose shardings."""
    for part in module.modules():
        for name, empty in list(part.named_parameters(recurse=False)):
            parameter = nn.Parameter(torch.zeros(empty.shape, device=device, dtype=dtype))
            vars(parameter).update(vars(empty))
            setattr(part, name, parameter)
        for name, buffer in list(part.named_buffers(recurse=False)):
            # A buffer keeps its dtype, and has values even where the parameters wait for theirs.
            home = "cpu" if torch.device(device).type == "meta" else device
            setattr(part, name, torch.zeros_like(buffer, device=home))


def sharding_of(parameter: Tensor) -> Sharding | None:
    """Return None for a parameter that every tensor-parallel peer holds whole."""
    return getattr(parameter, _SHARDING, None)


@torch.no_grad()
def load_whole(parameter: Tensor, whole: Tensor) -> None:
    """Set a parameter to this peer's share of `whole`."""
    sharding = sharding_of(parameter)
    parameter.copy_(sharding.take(whole) if sharding else whole)


def whole_of(local: Tensor, sharding: Sharding | None, group: dist.ProcessGroup | None) -> Tensor:
    """Gather a parameter, or a tensor of its shape, on every peer."""
    if sharding is None:
        return local.detach()
    shares = [local.new_empty(local.shape) for _ in range(sharding.size)]
    dist.all_gather(shares, local.detach().contiguous(), group)
    return sharding.join(shares)


def mark_partial_grad(parameter: Tensor) -> None:
    setattr(parameter, _PARTIAL_GRAD, True)


def has_partial_grad(parameter: Tensor) -> bool:
    """Say whether the tensor-parallel peers' gradients still have to be summed."""
    return getattr(parameter, _PARTIAL_GRAD, False)
