"""The keys and values, or the latents, that a micro-batch's earlier tokens left in a stage."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pipeloom.simulator.base.errors import InputError


class Cache:
    """Allocated once, for `max_length` tokens of each sequence, padding included."""

    def __init__(
        self,
        batch: int,
        max_length: int,
        heads: Mapping[int, Sequence[tuple[int, int]]],
        like: Tensor,
    ) -> None:
        """`heads` gives for each of a layer's tensors its heads on this peer, and their width."""
        self.batch, self.max_length = batch, max_length
        self.length = 0
        self._tensors = {
            layer: [like.new_empty(batch, count, max_length, width) for count, width in shapes]
            for layer, shapes in heads.items()
        }
        self._mask = like.new_ones(self.batch, self.max_length, dtype=torch.bool)
        self._masked = False

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for tensors in self._tensors.values() for each in tensors)

    def clear(self) -> None:
        """Make room for other sequences."""
        self.length = 0
        self._mask.fill_(True)
        self._masked = False

    def check_room(self, tokens: int) -> None:
        if self.length + tokens > self.max_length:
            raise InputError(
                f"{tokens} more tokens after {self.length} are past the cache's maximum length, "
                f"{self.max_length}. Allocate a longer one."
            )

    def add_tokens(self, batch: int, tokens: int, mask: Tensor | None) -> Tensor | None:
        """Claim the next places. Return the mask of all tokens so far, if any call gave one."""
        if batch != self.batch:
            raise InputError(f"this cache is for {self.batch} sequences, not {batch}.")
        self.check_room(tokens)
        self.length += tokens
        if mask is not None:
            self._mask[:, self.length - mask.size(1) : self.length] = mask
            self._masked = True
        return self._mask[:, : self.length] if self._masked else None

    def store(self, layer: int, *new: Tensor) -> list[Tensor]:
        """Fill the places last claimed, and return the layer's tensors so far."""
        so_far = [each[:, :, : self.length] for each in self._tensors[layer]]
        for stored, added in zip(so_far, new):
            stored[:, :, -added.size(2) :] = added
        return so_far
