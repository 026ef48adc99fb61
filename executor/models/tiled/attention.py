"""Attention by tiles: to a peer's own keys, and then to those that come round its ring.

Each transfer runs under the attention to the keys before it. In the backward, the keys go round
again, and their gradients follow one step behind and then return to their owner.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeloom.executor.autograd.function import Function, once_differentiable
from pipeloom.executor.models.seeds import Mask
from pipeloom.executor.models.tiled.kernels import Flash
from pipeloom.executor.models.tiled.merging import MergedGradients, MergedOutput, TileRunner
from pipeloom.executor.models.tiled.tiles import Piece, Samples, Tile
from pipeloom.executor.parallel.context.ring import Ring


class Pattern(NamedTuple):
    """Which keys the queries see, and where those are."""

    samples: Samples
    window: int | None
    ring: Ring | None = None  # None if this peer has the whole sequence.

    @property
    def transfers(self) -> int:
        return self.ring.transfers if self.ring else 0

    def tiles(self, step: int, runner: TileRunner) -> list[Tile]:
        query = runner.query
        queries, keys = self._pieces(0, query.size(2)), self._pieces(step, query.size(2))
        pairs = self.ring.slot_pairs if self.ring else [(0, 0)]
        found = []
        if step == 0 and isinstance(runner.kernel, Flash):
            found.append(self.samples.diagonal(queries, self.window, query.device))
            pairs = [(own, other) for own, other in pairs if own != other]
        for own, other in pairs:
            found += self.samples.tiles(queries[own], keys[other], self.window)
        return found

    def _pieces(self, step: int, tokens: int) -> list[Piece]:
        if self.ring is None:
            return [Piece(range(tokens), 0)]
        size = tokens // 2
        held = enumerate(self.ring.pieces(step, self.ring.peers.rank))
        return [Piece(range(piece * size, (piece + 1) * size), slot * size) for slot, piece in held]


class TiledAttention:
    """One forward, which can stop between two steps of its ring."""

    def __init__(
        self, pattern: Pattern, dropout: Mask | None, query: Tensor, key: Tensor, value: Tensor
    ) -> None:
        self.pattern, self._dropout = pattern, dropout
        self._runner = TileRunner(query.detach(), value.size(3), dropout)
        self._output = MergedOutput(self._runner)
        self._key, self._value = key.detach(), value.detach()
        self._slots: Tensor | None = None  # What the two are views of, once they have travelled.
        self._done = 0

    def run(self, steps: int) -> None:
        """Go on until so many steps are done."""
        ring = self.pattern.ring
        for step in range(self._done, steps):
            key, value, arrival = self._key, self._value, None
            if ring and step < ring.transfers:
                slots = _joined(key, value) if self._slots is None else self._slots
                arrival = ring.start_move(slots, step, step + 1)
            self._output.add(self.pattern.tiles(step, self._runner), key, value)
            if arrival:
                self._slots = arrival()
                self._key, self._value = _parted(self._slots, key.size(3))
            self._done = step + 1

    def finish(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return [batch, tokens, features], joined to the graph of the three that it began with."""
        self.run(self.pattern.transfers + 1)
        made = self._output.finish()
        output: Tensor = _Attended.apply(query, key, value, made, self.pattern, self._dropout)
        return output


def _joined(key: Tensor, value: Tensor) -> Tensor:
    """With the tokens first, each slot is one run of memory."""
    return torch.cat((key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)), -1)


def _parted(slots: Tensor, key_dim: int) -> tuple[Tensor, Tensor]:
    heads = slots.permute(1, 2, 0, 3)
    return heads[..., :key_dim], heads[..., key_dim:]


class _Attended(Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        made: tuple[Tensor, Tensor],
        pattern: Pattern,
        dropout: Mask | None,
    ) -> Tensor:
        output, lse = made
        ctx.save_for_backward(query, key, value, output, lse, dropout and dropout.kept)
        ctx.pattern, ctx.dropout_scale = pattern, dropout and dropout.scale
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, kept = ctx.saved_tensors
        dropout = None if kept is None else Mask(kept, ctx.dropout_scale)
        runner = TileRunner(query, value.size(3), dropout)
        gradients = MergedGradients(runner, output, lse, grad)
        if ctx.pattern.transfers:
            sums = _round_the_ring(ctx.pattern, runner, gradients, key, value)
        else:
            sums = gradients.add(ctx.pattern.tiles(0, runner), key, value)
        return gradients.of_query, *sums, None, None, None


def _round_the_ring(
    pattern: Pattern, runner: TileRunner, gradients: MergedGradients, key: Tensor, value: Tensor
) -> Sequence[Tensor | None]:
    """Half of the peer's own tiles hide the first transfer, and the other half the last."""
    ring, own_tiles, key_dim = pattern.ring, pattern.tiles(0, runner), key.size(3)
    assert ring is not None
    half = (len(own_tiles) + 1) // 2
    arrival, grads_arrival = ring.start_move(_joined(key, value), 0, 1), None
    own = gradients.add(own_tiles[:half], key, value)
    for step in range(1, ring.transfers + 1):
        slots, following = arrival(), (step + 1) % (ring.transfers + 1)
        if following:
            arrival = ring.start_move(slots, step, following)
        terms = gradients.add(pattern.tiles(step, runner), *_parted(slots, key_dim))
        grads = grads_arrival() if grads_arrival else torch.zeros_like(slots)
        _add_terms(grads, terms, key_dim)
        grads_arrival = ring.start_move(grads, step, following)
    own = gradients.add(own_tiles[half:], key, value, own)
    assert grads_arrival is not None
    return _add_terms(grads_arrival(), own, key_dim)


def _add_terms(slots: Tensor, terms: Sequence[Tensor | None], key_dim: int) -> Sequence[Tensor]:
    parts = _parted(slots, key_dim)
    return [part if term is None else part.add_(term) for part, term in zip(parts, terms)]
