"""Datasets that cut one long run of tokens into sequences: a file's, or seeded ones.

Each gives `(inputs, targets)` for an index, like any torch dataset.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeloom.executor.base.packed import PackedTokens
from pipeloom.executor.data.arrays import MappedArray
from pipeloom.executor.parallel.tensor.vocab import IGNORED
from pipeloom.simulator.base.errors import InputError

_SAMPLED_TOKENS = 1 << 20  # From each end of a file, to check it and to know it again.


@dataclass(frozen=True)
class SeededTokens:
    """Tokens whose frequency falls with their number, as words' does, so there is much to learn."""

    seed: int
    vocab: int
    seq_len: int

    def __len__(self) -> int:
        return 1 << 48

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        uniform = np.random.default_rng([self.seed, index]).random(self.seq_len + 1)
        tokens = torch.from_numpy((self.vocab + 1) ** uniform).long().clamp_(1, self.vocab) - 1
        return tokens[:-1], tokens[1:]


@dataclass(frozen=True)
class TokenWindows:
    """A file's tokens, cut into sequences. The last is padded with targets that do not count."""

    name: str
    array: MappedArray
    vocab: int
    seq_len: int
    with_positions: bool = False  # To share a batch with packed sequences.

    @property
    def tokens(self) -> NDArray[Any]:
        return self.array.values

    @property
    def digest(self) -> str:
        ends = self._checked(self.tokens[:_SAMPLED_TOKENS], self.tokens[-_SAMPLED_TOKENS:])
        return f"{len(self.tokens)}-{hashlib.sha256(ends.astype('<i8').data).hexdigest()[:16]}"

    def __len__(self) -> int:
        return -(-(self.array.length - 1) // self.seq_len)

    def __getitem__(self, index: int) -> tuple[Tensor | PackedTokens, Tensor]:
        start = index * self.seq_len
        window = torch.from_numpy(self._checked(self.tokens[start : start + self.seq_len + 1]))
        padding = (0, self.seq_len + 1 - len(window))
        pad = torch.nn.functional.pad
        inputs, targets = pad(window[:-1], padding), pad(window[1:], padding, value=IGNORED)
        if self.with_positions:
            return PackedTokens(inputs, torch.arange(self.seq_len)), targets
        return inputs, targets

    def _checked(self, *parts: NDArray[Any]) -> NDArray[np.int64]:
        tokens = np.concatenate(parts).astype(np.int64)
        for token in tokens[(tokens < 0) | (tokens >= self.vocab)][:1]:
            raise InputError(
                f"{self.name} holds token {token}, but the model's vocab is {self.vocab}. "
                "Make it with this model's tokenizer.",
                "data",
            )
        return tokens
