"""A list with a value for each layer, which keeps the value of equal layers once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class PerLayer(Generic[T]):
    distinct: tuple[T, ...]
    order: tuple[int, ...]  # Each layer's index into `distinct`.

    @staticmethod
    def of(values: Iterable[U]) -> "PerLayer[U]":
        indexes: dict[U, int] = {}
        order = tuple(indexes.setdefault(value, len(indexes)) for value in values)
        return PerLayer(tuple(indexes), order)

    def __getitem__(self, layer: int) -> T:
        return self.distinct[self.order[layer]]

    def __iter__(self) -> Iterator[T]:
        return map(self.distinct.__getitem__, self.order)

    def map(self, function: Callable[[T], U]) -> "PerLayer[U]":
        """Call `function` once for each distinct value."""
        return PerLayer(tuple(map(function, self.distinct)), self.order)

    def counts(self) -> list[tuple[T, int]]:
        """Return each distinct value, with how many layers have it."""
        return [(value, self.order.count(index)) for index, value in enumerate(self.distinct)]

    def indexes(self, layers: range) -> tuple[int, ...]:
        """They are equal for ranges whose layers are alike, and so serve as a cache's key."""
        return self.order[layers.start : layers.stop]

    def runs(self, indexes: Iterable[int]) -> list[tuple[T, int]]:
        """Return the values in order, with equal neighbours as one value and their count."""
        return [(self.distinct[index], len(list(run))) for index, run in groupby(indexes)]
