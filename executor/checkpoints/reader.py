"""Reads pieces of named tensors from files that torch.distributed.checkpoint wrote.

The files describe whole tensors, so the pieces that are read need not be those that were written.
torch's own reader is not used, since it unpickles `.metadata` and so runs any code that is in it.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeloom.executor.checkpoints.shards import Piece, ShardedTensor
from pipeloom.simulator.base.errors import InputError

METADATA = ".metadata"

_METADATA_MODULES = (
    "pathlib",
    "pathlib._local",
    "torch",
    "torch.distributed.checkpoint.filesystem",
    "torch.distributed.checkpoint.metadata",
    "torch.serialization",
)


class DamagedFileError(Exception):
    """Names a checkpoint's file, and what is wrong with it."""


class _Chunk(NamedTuple):
    """A box of a whole tensor, and the bytes of a file that hold it."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str
    start: int
    length: int


class _StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    chunks: list[_Chunk]


def read_sharded(
    folder: Path, file_bytes: Mapping[str, int], tensors: Mapping[str, ShardedTensor]
) -> None:
    """Fill the pieces in. A rank reads by itself, and only the chunks that it needs."""
    with _reading(METADATA):
        index = _read_index(folder, file_bytes)
    for key, (whole_shape, pieces) in tensors.items():
        stored = index.get(key)
        if stored is None or stored.shape != whole_shape:
            raise InputError(
                f"{folder} does not match this model: it needs {key} of shape {whole_shape}, "
                f"and the checkpoint has {stored.shape if stored else 'none'}.",
                "resume",
            )
        filled = 0
        for chunk in stored.chunks:
            if parts := [part for piece in pieces if (part := _part_in(chunk, piece))]:
                with _reading(chunk.file):
                    values = _read_chunk(folder, chunk)
                for part in parts:
                    part.values.copy_(part.part_of(values))
                    filled += part.values.numel()
        if filled != sum(piece.values.numel() for piece in pieces):
            raise DamagedFileError(f"{METADATA} does not list every part of {key} once")


class _Fields:
    """Stands in for each class and function that the metadata names, and only keeps its fields."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _DataUnpickler(pickle.Unpickler):
    """Imports nothing, and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module not in _METADATA_MODULES:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return tuple if name == "Size" else _Fields


def _read_index(folder: Path, file_bytes: Mapping[str, int]) -> dict[str, _StoredTensor]:
    metadata = _DataUnpickler(io.BytesIO((folder / METADATA).read_bytes())).load()
    places = {(key.fqn, key.offset): place for key, place in metadata.storage_data.items()}

    def chunk(key: str, box: Any) -> _Chunk:
        place = places[key, box.offsets]
        if not 0 <= place.offset <= file_bytes.get(place.relative_path, 0) - place.length:
            raise ValueError(f"it places {key} outside the checkpoint's files")
        offsets, sizes = tuple(map(int, box.offsets)), tuple(map(int, box.sizes))
        return _Chunk(offsets, sizes, place.relative_path, place.offset, place.length)

    return {
        key: _StoredTensor(tuple(tensor.size), [chunk(key, box) for box in tensor.chunks])
        for key, tensor in metadata.state_dict_metadata.items()
    }


def _read_chunk(folder: Path, chunk: _Chunk) -> Tensor:
    with (folder / chunk.file).open("rb") as stream:
        stream.seek(chunk.start)
        data = io.BytesIO(stream.read(chunk.length))
    # A chunk is a zip archive. torch writes its CRC-32s, unless told not to, but never checks them.
    with zipfile.ZipFile(data) as archive:
        if all(entry.CRC for entry in archive.infolist() if entry.file_size) and archive.testzip():
            raise ValueError(f"the tensor at byte {chunk.start:,} does not match its checksum")
    data.seek(0)
    try:
        values = torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # Its message advises turning `weights_only` off.
        values = None
    if not isinstance(values, Tensor) or values.shape != chunk.sizes:
        raise ValueError(f"byte {chunk.start:,} starts no plain tensor of shape {chunk.sizes}")
    return values


def _part_in(chunk: _Chunk, piece: Piece) -> Piece | None:
    """Return the part of a piece that a chunk holds, with offsets counted in the chunk."""
    values, offsets = piece.values.detach(), []
    for dim, (start, size, own_start) in enumerate(zip(chunk.offsets, chunk.sizes, piece.offsets)):
        first, stop = max(start, own_start), min(start + size, own_start + values.size(dim))
        if first >= stop:
            return None
        values = values.narrow(dim, first - own_start, stop - first)
        offsets.append(first - start)
    return Piece(tuple(offsets), values)


@contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damaged bytes make pickle and zipfile raise almost anything.
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise DamagedFileError(f"{file} cannot be read: {cause.rstrip('.')}") from None
