"""Opens the files of `--data` or `--val-data` as one dataset."""

import hashlib
import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from pipeloom.executor.data.arrays import MappedArray
from pipeloom.executor.data.batches import Dataset
from pipeloom.executor.data.cache import Entry, scratch_folder
from pipeloom.executor.data.corpus import ProgressBar, tokenized_samples, tokenized_text
from pipeloom.executor.data.encoder import Encoder
from pipeloom.executor.data.files import DataFile
from pipeloom.executor.data.formats import format_of, with_megatron_suffix
from pipeloom.executor.data.holdout import Share, Subset
from pipeloom.executor.data.packing import SampleRows, sample_rows
from pipeloom.executor.data.token_files import map_token_file
from pipeloom.executor.data.tokens import TokenWindows
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import writing


@dataclass(frozen=True)
class Chain:
    """Datasets one after another."""

    parts: tuple[Dataset, ...]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.parts))]

    @property
    def rows(self) -> SampleRows | None:
        return next((part for part in self.parts if isinstance(part, SampleRows)), None)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        part = bisect_right(self._starts, index) - 1
        return self.parts[part][index - self._starts[part]]


@dataclass(frozen=True)
class Source:
    """The files' tokens, before they are cut into sequences."""

    name: str
    vocab: int
    streams: tuple[tuple[str, MappedArray], ...]  # Of text and of token files, with their names.
    samples: Entry | None  # Of JSON Lines.

    @property
    def digest(self) -> str:
        """It tells whether the files still give the same tokens."""
        digests = [TokenWindows(*stream, self.vocab, 1).digest for stream in self.streams]
        digests += [self.samples.facts["digest"]] if self.samples else []
        if len(digests) == 1:
            return digests[0]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:24]

    def dataset(self, seq_len: int, pack: bool, share: Share | None = None) -> Chain:
        windows = [TokenWindows(*stream, self.vocab, seq_len, pack) for stream in self.streams]
        parts: list[Dataset] = [Subset(own, share) if share else own for own in windows]
        if self.samples:
            parts.append(sample_rows(self.samples, seq_len, pack, share))
        return Chain(tuple(parts))


def open_source(paths: Sequence[str], encoder: Encoder, raw: bool, bar: ProgressBar) -> Source:
    files = [_data_file(with_megatron_suffix(Path(path))) for path in paths]
    kinds = [(file, format_of(file, raw)) for file in files]
    streams = [
        (str(file.name), map_token_file(file, kind, encoder.vocab))
        for file, kind in kinds
        if kind not in ("text", "jsonl")
    ]
    if texts := [file for file, kind in kinds if kind == "text"]:
        tokens = tokenized_text(texts, encoder, bar).arrays["tokens"]
        streams.append((listed([str(file.name) for file in texts]), tokens))
    for name, array in streams:
        if array.length < 2:
            raise InputError(f"{name} holds no token to predict: it is empty, or nearly.", "data")
    lines = [file for file, kind in kinds if kind == "jsonl"]
    samples = tokenized_samples(lines, encoder, bar) if lines else None
    return Source(listed(paths), encoder.vocab, tuple(streams), samples)


def has_structure(paths: Sequence[str]) -> bool:
    """Whether reading these files raw would make a difference. A pipe cannot be looked into."""
    files = [DataFile(Path(path), Path(path)) for path in paths]
    try:
        return any(f.path.is_fifo() or format_of(f, False) != format_of(f, True) for f in files)
    except (InputError, OSError):
        return True


def listed(paths: Sequence[str]) -> str:
    if len(paths) > 2:
        return f"{paths[0]} and {len(paths) - 1} more files"
    return " and ".join(paths)


def _data_file(path: Path) -> DataFile:
    """A pipe can be read only once, so it is copied."""
    file = DataFile(path, path)
    with file.reading():
        if not path.is_fifo():
            return file
        with (
            path.open("rb") as pipe,
            writing(scratch_folder()),
            tempfile.NamedTemporaryFile(dir=scratch_folder(), delete=False) as copy,
        ):
            shutil.copyfileobj(pipe, copy)
    return DataFile(path, Path(copy.name))
