"""Runs a kernel on tile after tile, and merges the results as if one softmax had seen all keys."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pipeloom.executor.models.seeds import Mask
from pipeloom.executor.models.tiled.kernels import WIDTH_MULTIPLE, Call, choose_kernel, sum_dtype
from pipeloom.executor.models.tiled.tiles import ALL, Spans, Tile


class TileRunner:
    """Fits tiles to the kernel. `dropout` is [batch, heads, queries, keys of the sequence]."""

    def __init__(self, query: Tensor, value_dim: int, dropout: Mask | None) -> None:
        self.query, self.value_dim, self._dropout = query, value_dim, dropout
        self._width = -(-max(query.size(3), value_dim) // WIDTH_MULTIPLE) * WIDTH_MULTIPLE
        self.kernel = choose_kernel(query, self._width, dropout is not None)

    def forward(self, tile: Tile, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = self.kernel.forward(self._call(tile, key, value))
        return _turned(tile, output[..., : self.value_dim]), _turned(tile, lse)

    def backward(
        self, tile: Tile, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, grad: Tensor
    ) -> list[Tensor]:
        output, grad = (self._fitted(tile, tile.queries, each) for each in (output, grad))
        lse = _turned(tile, lse[tile.rows, :, tile.queries])
        grads = self.kernel.backward(self._call(tile, key, value), output, lse, grad)
        found = []
        for each, like in zip(grads, (self.query, key, value)):
            if each.size(1) != like.size(1):
                each = each.unflatten(1, (like.size(1), -1)).sum(2)
            found.append(_turned(tile, each[..., : like.size(3)]))
        return found

    def _call(self, tile: Tile, key: Tensor, value: Tensor) -> Call:
        key, value = (self._fitted(tile, tile.keys, each) for each in (key, value))
        if not self.kernel.takes_groups and (group := self.query.size(1) // key.size(1)) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        if dropout := self._dropout:
            kept = dropout.kept[tile.rows, :, tile.queries, tile.key_places]
            dropout = dropout._replace(kept=kept.flip(2, 3) if tile.visible == "upper" else kept)
        return Call(
            self._fitted(tile, tile.queries, self.query),
            key,
            value,
            causal=tile.visible != "all",
            scale=self.query.size(3) ** -0.5,
            spans=tile.visible if isinstance(tile.visible, Spans) else None,
            dropout=dropout,
        )

    def _fitted(self, tile: Tile, tokens: slice, heads: Tensor) -> Tensor:
        part = _turned(tile, heads[tile.rows, :, tokens])
        missing = self._width - part.size(3)
        return functional.pad(part, (0, missing)) if missing else part


def _turned(tile: Tile, heads: Tensor) -> Tensor:
    """With its tokens in reverse, an upper triangle is a causal one."""
    return heads.flip(2) if tile.visible == "upper" else heads


class MergedOutput:
    """The attention of some queries to the tiles so far."""

    def __init__(self, runner: TileRunner) -> None:
        self._runner = runner
        self._so_far: tuple[Tensor, Tensor] | None = None

    def add(self, tiles: Iterable[Tile], key: Tensor, value: Tensor) -> None:
        for tile in tiles:
            output, lse = self._runner.forward(tile, key, value)
            if self._so_far is None and tile.queries == ALL:
                self._so_far = output, lse
                continue
            merged, total = (each[tile.rows, :, tile.queries] for each in self._sums())
            merged.lerp_(output.to(merged.dtype), (lse - total).sigmoid_().unsqueeze(-1))
            total.copy_(torch.logaddexp(total, lse))

    def finish(self) -> tuple[Tensor, Tensor]:
        """Return the output as [batch, tokens, features], and the log-sum-exp."""
        assert self._so_far is not None
        output, lse = self._so_far
        return output.transpose(1, 2).to(self._runner.query.dtype).contiguous().flatten(2), lse

    def _sums(self) -> tuple[Tensor, Tensor]:
        query = self._runner.query
        if self._so_far is None:
            lse = query.new_full(query.shape[:3], -math.inf, dtype=sum_dtype(query))
            self._so_far = zero_sums(query, self._runner.value_dim), lse
        output, lse = self._so_far
        self._so_far = output.to(lse.dtype), lse
        return self._so_far


class MergedGradients:
    """Sums the tiles' gradients. `output` and `grad` are [batch, tokens, features]."""

    def __init__(self, runner: TileRunner, output: Tensor, lse: Tensor, grad: Tensor) -> None:
        self._runner = runner
        output, grad = (
            each.contiguous().unflatten(2, (-1, runner.value_dim)).transpose(1, 2)
            for each in (output, grad)
        )
        self._given = output, lse, grad
        self.of_query: Tensor | None = None

    def add(
        self,
        tiles: Iterable[Tile],
        key: Tensor,
        value: Tensor,
        sums: Sequence[Tensor | None] = (None, None),
    ) -> list[Tensor | None]:
        """Return `sums`, the gradients of the key and the value, with these tiles' added."""
        likes, totals = (self._runner.query, key, value), [self.of_query, *sums]
        for tile in tiles:
            terms = self._runner.backward(tile, key, value, *self._given)
            for index, tokens in enumerate((tile.queries, tile.keys, tile.keys)):
                totals[index] = _plus(totals[index], likes[index], tile.rows, tokens, terms[index])
        self.of_query = totals[0]
        return totals[1:]


def zero_sums(like: Tensor, width: int) -> Tensor:
    """Return zeros of [batch, heads, tokens, width], laid out with the tokens before the heads."""
    batch, heads, tokens, _ = like.shape
    return like.new_zeros(batch, tokens, heads, width, dtype=sum_dtype(like)).transpose(1, 2)


def _plus(total: Tensor | None, like: Tensor, rows: slice, tokens: slice, term: Tensor) -> Tensor:
    if total is None and tokens == ALL:
        return term
    total = zero_sums(like, like.size(3)) if total is None else total.to(sum_dtype(like))
    total[rows, :, tokens].add_(term)
    return total
