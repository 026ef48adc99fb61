"""Holds a share of the data out for validation. It is the same under every seed and layout."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeloom.executor.data.batches import Dataset, golden_stride


class Share(NamedTuple):
    """One side of the split."""

    held_share: float
    is_held: bool

    def count(self, size: int) -> int:
        """Training keeps at least one of `size` items, and validation gets one if there are two."""
        held = min(max(1, round(self.held_share * size)), size - 1) if size else 0
        return held if self.is_held else size - held

    def has(self, indices: NDArray[Any], size: int) -> NDArray[np.bool_]:
        """The held items are spread over the file without a period, which its own could match."""
        stride, held = golden_stride(size), self._replace(is_held=True).count(size)
        places = ((index + 1) * stride % size for index in indices.tolist())
        return np.array([(place < held) == self.is_held for place in places], np.bool_)


@dataclass(frozen=True)
class Subset:
    """One side of any dataset. The held items lie evenly apart, so that an index needs no list."""

    dataset: Dataset
    share: Share

    def __len__(self) -> int:
        return self.share.count(len(self.dataset))

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        size = len(self.dataset)
        # Rounding up on one side and down on the other gives each item to exactly one of them.
        if self.share.is_held:
            return self.dataset[-(-(index + 1) * size // len(self)) - 1]
        return self.dataset[index * size // len(self)]
