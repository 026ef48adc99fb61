"""Which samples make up a step. That depends on the seed and the global batch, never the layout.

A run numbers its samples from 0. A step takes the next `global_batch_size` numbers, and each
data-parallel replica an equal slice of those.
"""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch

from pipeloom.executor.base.packed import PackedTokens
from pipeloom.simulator.spec.setup import Setup

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@runtime_checkable
class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[Any, Any]: ...


def replica_numbers(setup: Setup, first: int, dp_rank: int) -> range:
    """Return a replica's part of the step that starts with sample number `first`."""
    share = setup.global_batch_size // setup.dp
    return range(first + dp_rank * share, first + (dp_rank + 1) * share)


def read_batch(dataset: Dataset, seed: int, numbers: Sequence[int]) -> tuple[Any, Any]:
    """Return these samples' inputs and targets, each stacked along a new first dimension."""
    indices = [sample_index(number, len(dataset), seed) for number in numbers]
    samples = [dataset[index] for index in indices or [0]]  # An empty batch still has a shape.
    inputs, targets = _stack(samples, len(indices))
    return inputs, targets


def sample_index(number: int, size: int, seed: int) -> int:
    """Visit every sample once an epoch, from a seeded start.

    Strides of the golden ratio spread any few samples evenly over the file, so batches resemble
    each other. Unlike a shuffled list, they take no memory, however large the file.
    """
    epoch, place = divmod(number, size)
    start = int(random.Random(f"{seed} {epoch}").random() * size)
    return (start + place * golden_stride(size)) % size


def golden_stride(size: int) -> int:
    """Return the stride near the golden ratio of `size` that reaches every index below it."""
    stride = round(size * _GOLDEN_RATIO)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride


def _stack(samples: Sequence[Any], count: int) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _stack([sample[key] for sample in samples], count) for key in first}
    if isinstance(first, tuple):
        parts = [_stack(parts, count) for parts in zip(*samples)]
        return PackedTokens(*parts) if isinstance(first, PackedTokens) else tuple(parts)
    return torch.stack([torch.as_tensor(sample) for sample in samples])[:count]
