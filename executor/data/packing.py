"""Lays a corpus's samples out in sequences: one in each, or with `pack` as many as fit."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeloom.executor.base.packed import PackedTokens
from pipeloom.executor.data.cache import Append, Entry, Facts, cached
from pipeloom.executor.data.holdout import Share
from pipeloom.executor.parallel.tensor.vocab import IGNORED

# The inputs of a sample, or of a part of one. Its targets are the tokens one further on.
_PIECE = np.dtype([("start", "<i8"), ("length", "<i4")])
_BLOCK = 8192  # Samples that are packed together. More would hardly fill the sequences better.


@dataclass(frozen=True)
class SampleRows:
    corpus: Entry
    layout: Entry  # Its `pieces` in the order of the rows, and the `ends` of the rows among those.
    seq_len: int
    pack: bool

    def __len__(self) -> int:
        return self.layout.arrays["ends"].length

    def __getitem__(self, index: int) -> tuple[Tensor | PackedTokens, Tensor]:
        tokens, counted = (self.corpus.arrays[name].values for name in ("tokens", "counted"))
        inputs, positions = np.zeros((2, self.seq_len), np.int64)
        targets, at = np.full(self.seq_len, IGNORED), 0
        for start, length in self.pieces(index):
            own, following = slice(at, at + length), slice(start + 1, start + length + 1)
            inputs[own], positions[own] = tokens[start : start + length], np.arange(length)
            np.copyto(targets[own], tokens[following], where=counted[following])
            at += length
        positions[at:] = np.arange(self.seq_len - at)  # The padding is one more sample.
        ids = torch.from_numpy(inputs)
        given = PackedTokens(ids, torch.from_numpy(positions)) if self.pack else ids
        return given, torch.from_numpy(targets)

    def pieces(self, index: int) -> list[tuple[int, int]]:
        ends, pieces = (self.layout.arrays[name].values for name in ("ends", "pieces"))
        return list(pieces[ends[index - 1] if index else 0 : ends[index]].tolist())


def sample_rows(corpus: Entry, seq_len: int, pack: bool, share: Share | None) -> SampleRows:
    def write(append: Append) -> Facts:
        counts = Counter(dict.fromkeys(("samples", "cut", "split", "dropped", "inputs"), 0))
        table, written = corpus.arrays["samples"].values, 0
        for first in range(0, len(table), _BLOCK):
            samples = table[first : first + _BLOCK]
            if share:
                samples = samples[share.has(samples["record"], corpus.facts["records"])]
            pieces = [*_pieces(samples, seq_len, counts)]
            rows = _best_fit(pieces, seq_len) if pack else [[piece] for piece in pieces]
            append("pieces", np.array([piece for row in rows for piece in row], _PIECE))
            append("ends", written + np.cumsum([len(row) for row in rows], dtype=np.int64))
            written += len(pieces)
            counts["inputs"] += sum(length for _, length in pieces)
        return dict(counts)

    dtypes = {"pieces": _PIECE, "ends": np.dtype("<i8")}
    inputs = [corpus.key, corpus.facts["digest"], seq_len, pack, share]
    return SampleRows(corpus, cached(inputs, dtypes, write), seq_len, pack)


def _pieces(samples: NDArray[Any], seq_len: int, counts: Counter[str]) -> Iterator[tuple[int, int]]:
    for start, tokens, first_counted, _, is_document in samples.tolist():
        if not 0 < first_counted <= seq_len:
            counts["dropped"] += 1
            continue
        counts["samples"] += 1
        inputs = tokens - 1
        if inputs > seq_len:
            counts["split" if is_document else "cut"] += 1
        for at in range(0, inputs if is_document else 1, seq_len):
            yield start + at, min(seq_len, inputs - at)


def _best_fit(pieces: Sequence[tuple[int, int]], seq_len: int) -> list[list[tuple[int, int]]]:
    """Put each piece, the longest first, in the fullest row that has room for it."""
    rows: list[list[tuple[int, int]]] = []
    open_rows: list[tuple[int, int]] = []  # The room in a row, and its index. Sorted.
    for start, length in sorted(pieces, key=lambda piece: -piece[1]):
        if (place := bisect_left(open_rows, (length, 0))) < len(open_rows):
            room, index = open_rows.pop(place)
        else:
            room, index = seq_len, len(rows)
            rows.append([])
        rows[index].append((start, length))
        if room > length:
            insort(open_rows, (room - length, index))
    return rows
