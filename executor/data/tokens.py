"""Datasets of tokens: a text file's, a token file's, or seeded ones.

Each gives `(inputs, targets)` for an index, like any torch dataset.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeloom.executor.parallel.tensor.vocab import IGNORED
from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.text import read_text

Tokens = NDArray[np.integer[Any]]

_TOKEN_FILES = (".npy", ".bin")
_CHUNK_CHARACTERS = 1 << 20  # A tokenizer needs about a hundred bytes for each.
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

    path: Path
    vocab: int
    seq_len: int
    encoded: Tokens | None  # A text's tokens. Each process maps a token file for itself.

    @cached_property
    def tokens(self) -> Tokens:
        return _map_token_file(self.path, self.vocab) if self.encoded is None else self.encoded

    @property
    def digest(self) -> str:
        ends = self._checked(self.tokens[:_SAMPLED_TOKENS], self.tokens[-_SAMPLED_TOKENS:])
        return f"{len(self.tokens)}-{hashlib.sha256(ends.astype('<i8').data).hexdigest()[:16]}"

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.seq_len)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = index * self.seq_len
        window = torch.from_numpy(self._checked(self.tokens[start : start + self.seq_len + 1]))
        padding = (0, self.seq_len + 1 - len(window))
        pad = torch.nn.functional.pad
        return pad(window[:-1], padding), pad(window[1:], padding, value=IGNORED)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return TokenWindows, (self.path, self.vocab, self.seq_len, self.encoded)

    def _checked(self, *parts: Tokens) -> NDArray[np.int64]:
        tokens = np.concatenate(parts).astype(np.int64)
        for token in tokens[(tokens < 0) | (tokens >= self.vocab)][:1]:
            raise InputError(
                f"{self.path} holds token {token}, but the model's vocab is {self.vocab}. "
                "Make it with this model's tokenizer.",
                "data",
            )
        return tokens


def open_tokens(
    path: Path, vocab: int, seq_len: int, find_encoder: Callable[[], Callable[[str], list[int]]]
) -> TokenWindows:
    """Map a token file, or read and tokenize any other file as text."""
    encoded = None
    if path.suffix.lower() not in _TOKEN_FILES:
        chunks, encode = _chunks(_read_training_text(path)), find_encoder()
        dtype = np.min_scalar_type(vocab - 1)
        encoded = np.concatenate([np.array(encode(chunk), dtype) for chunk in chunks])
    windows = TokenWindows(path, vocab, seq_len, encoded)
    if len(windows.tokens) < 2:
        raise InputError(f"{path} holds no token to predict: it is empty, or nearly.", "data")
    return windows


def _read_training_text(path: Path) -> str:
    try:
        text = read_text(path)
    except LimitError as error:
        raise LimitError(f"{error} Tokenize it once, into a .npy or .bin file.", "data") from None
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file with text in it.", "data")
    return text


def _chunks(text: str) -> Iterator[str]:
    """Cut before a line break or a space, where a tokenizer would cut too."""
    start = 0
    while (end := start + _CHUNK_CHARACTERS) < len(text):
        breaks = (text.rfind(blank, start + 1, end) for blank in "\n ")
        end = next((index for index in breaks if index > 0), end)
        yield text[start:end]
        start = end
    yield text[start:]


def _map_token_file(path: Path, vocab: int) -> Tokens:
    raw_dtype = "<u2" if vocab <= 1 << 16 else "<u4"
    is_raw = path.suffix.lower() == ".bin"
    try:
        tokens = np.memmap(path, raw_dtype, "r") if is_raw else np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.", "data") from None
    except (ValueError, EOFError) as error:
        expected = f"raw {np.dtype(raw_dtype)} tokens" if is_raw else "a NumPy array"
        raise InputError(f"{path} should hold {expected}: {error}.", "data") from None
    if tokens.dtype.kind not in "iu":
        raise InputError(f"{path} should hold whole numbers, not {tokens.dtype}.", "data")
    return tokens.reshape(-1)
