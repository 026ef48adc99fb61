"""Writes and reads pieces of named tensors through torch.distributed.checkpoint.

The files describe whole tensors, so the pieces that are read need not be those that were written.
"""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_saver import save

from pipeloom.executor.training.slots import Piece, Sharded
from pipeloom.simulator.errors import InputError, RunError


def write_sharded(folder: Path, tensors: Mapping[str, Sharded]) -> None:
    """Every rank calls this together. A piece that several ranks hold is written once."""
    try:
        save({}, storage_writer=FileSystemWriter(folder), planner=_Saver(tensors))
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise RunError(f"rank {rank} could not write {folder}: {cause}") from None


def file_names(folder: Path) -> set[str]:
    """Return the files that all ranks have written, whether or not this node sees them."""
    places = FileSystemReader(folder).read_metadata().storage_data.values()
    return {".metadata", *(place.relative_path for place in places)}


def read_sharded(folder: Path, tensors: Mapping[str, Sharded]) -> None:
    """Fill the pieces in. A rank reads by itself, and only the parts that it needs."""
    reader = FileSystemReader(folder)
    try:
        metadata = reader.read_metadata()
        reader.set_up_storage_reader(metadata, is_coordinator=True)
        items = []
        for key, (whole_shape, pieces) in tensors.items():
            stored = metadata.state_dict_metadata.get(key)
            if not isinstance(stored, TensorStorageMetadata) or stored.size != whole_shape:
                found = tuple(stored.size) if isinstance(stored, TensorStorageMetadata) else "none"
                raise InputError(
                    f"{folder} does not match this model: it needs {key} of shape {whole_shape}, "
                    f"and the checkpoint has {found}.",
                    "resume",
                )
            items += create_read_items_for_chunk_list(key, stored, list(map(_chunk, pieces)))
        reader.read_data(LoadPlan(items), _Loader(tensors)).wait()
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{folder} is damaged: {cause}", "resume") from None


class _Saver(DefaultSavePlanner):
    def __init__(self, tensors: Mapping[str, Sharded]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shapes = {key: torch.Size(tensor.whole_shape) for key, tensor in tensors.items()}
        self._pieces = {
            MetadataIndex(key, piece.offsets): piece
            for key, tensor in tensors.items()
            for piece in tensor.pieces
        }

    def create_local_plan(self) -> SavePlan:
        def item(index: MetadataIndex, piece: Piece) -> WriteItem:
            properties = TensorProperties(piece.values.dtype)
            data = TensorWriteData(_chunk(piece), properties, self._shapes[index.fqn])
            return WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        return SavePlan([item(index, piece) for index, piece in self._pieces.items()])

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index].values


class _Loader(DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, Sharded]) -> None:
        super().__init__()
        self._tensors = tensors

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self._tensors[index.fqn].pieces[index.index].values


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)
