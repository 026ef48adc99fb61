"""Cuts the scores that a query may see into tiles, each of which a fused kernel takes unmasked.

All of this is done on the host, which therefore has to know where the samples start.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

ALL = slice(None)


class Piece(NamedTuple):
    """A run of tokens that a tensor holds."""

    places: range  # In the whole sequence.
    start: int  # In the tensor.

    def locate(self, places: range) -> slice:
        shift = self.start - self.places.start
        return slice(places.start + shift, places.stop + shift)


class Spans(NamedTuple):
    """Runs of tokens that attend only within themselves, over all rows laid end to end."""

    bounds: Tensor  # int32, on the device.
    longest: int
    window: int | None


# A query sees every key, or in a square those up to its own index, or those from it on.
Visible = Literal["all", "lower", "upper"]


class Tile(NamedTuple):
    rows: slice
    queries: slice
    keys: slice
    visible: Visible | Spans
    key_places: slice = ALL  # In the whole sequence.


class Samples:
    """Where the samples of a micro-batch start. Without `positions`, each row is one."""

    def __init__(self, batch: int, tokens: int, positions: Tensor | None = None) -> None:
        self._batch = batch
        self._bounds = [[0, tokens]]  # For each row, or for all of them.
        if positions is not None:
            self._bounds = [
                [0, *(row.nonzero().flatten() + 1).tolist(), tokens]
                for row in restarts(positions.cpu())
            ]
        self._spans: dict[object, Spans] = {}

    def tiles(self, queries: Piece, keys: Piece, window: int | None) -> Iterator[Tile]:
        """The two pieces are the same tokens, or have none in common."""
        for row, bounds in enumerate(self._bounds):
            rows = ALL if len(self._bounds) == 1 else slice(row, row + 1)
            for start, stop in pairwise(bounds):
                asking, asked = (_within(piece.places, start, stop) for piece in (queries, keys))
                for own, seen, visible in _cut(asking, asked, window or stop - start):
                    if own and seen:
                        places = slice(seen.start, seen.stop)
                        yield Tile(rows, queries.locate(own), keys.locate(seen), visible, places)

    def diagonal(self, pieces: Sequence[Piece], window: int | None, device: torch.device) -> Tile:
        """Return as one tile the attention of each piece to itself. They fill the tensor."""
        if (key := (*pieces, window)) not in self._spans:
            lengths = [
                length
                for bounds in self._bounds * (self._batch // len(self._bounds))
                for piece in pieces
                for start, stop in pairwise(bounds)
                if (length := len(_within(piece.places, start, stop)))
            ]
            ends = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
            self._spans[key] = Spans(ends.to(device, non_blocking=True), max(lengths), window)
        return Tile(ALL, ALL, ALL, self._spans[key])


def restarts(positions: Tensor) -> Tensor:
    """Say for each token but a row's first whether it starts a sample."""
    return positions.diff(dim=1) != 1


def _within(places: range, start: int, stop: int) -> range:
    return range(max(places.start, start), min(places.stop, stop))


def _cut(queries: range, keys: range, window: int) -> Iterator[tuple[range, range, Visible]]:
    """Both are of one sample. Some of the tiles may be empty."""
    if not (queries and keys) or keys.start > queries.start:
        return
    if queries == keys:
        blocks = [queries[first : first + window] for first in range(0, len(queries), window)]
        yield from ((block, block, "lower") for block in blocks)
        for earlier, later in pairwise(blocks):
            yield from _cut(later, earlier, window)
        return
    yield _within(queries, 0, keys.start + window), keys, "all"
    # Each later query has lost one more of the first keys.
    if losing := _within(queries, keys.start + window, keys.stop + window - 1):
        lost = range(losing.start - window + 1, losing.stop - window + 1)
        yield losing, lost, "upper"
        yield losing, range(lost.stop, keys.stop), "all"
