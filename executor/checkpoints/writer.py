"""Writes pieces of named tensors through torch.distributed.checkpoint."""

import io
import os
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.state_dict_saver import save

from pipeloom.executor.checkpoints.shards import Piece, ShardedTensor
from pipeloom.simulator.base.errors import InputError, RunError
from pipeloom.simulator.base.storage import writing


def write_sharded(
    folder: Path, tensors: Mapping[str, ShardedTensor], group: ProcessGroup
) -> list[Path]:
    """Return this rank's files. A piece that several ranks hold is written once.

    Every rank calls this together, and a failure on one is raised on all.
    """
    # Copying ahead would use the current GPU, which in another thread is not this rank's.
    writer, files = FileSystemWriter(folder, per_thread_copy_ahead=0), _Files()
    writer.fs = files
    try:
        save({}, storage_writer=writer, planner=_Planner(tensors), process_group=group)
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if isinstance(cause, InputError):
            raise cause from None
        raise RunError(f"rank {rank} could not write {folder}: {cause}") from None
    return files.written


class _Files(FileSystem):
    """Lists the files that it writes, and names the one that fails, which `torch.save` does not."""

    def __init__(self) -> None:
        self.written: list[Path] = []

    @contextmanager
    def create_stream(
        self, path: str | os.PathLike[str], mode: str
    ) -> Generator[io.IOBase, None, None]:
        with writing(path), super().create_stream(path, mode) as stream:
            yield stream
        self.written.append(Path(path))

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        with writing(new_path):
            super().rename(path, new_path)
        self.written[self.written.index(Path(path))] = Path(new_path)

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        with writing(path):
            super().mkdir(path)


class _Planner(DefaultSavePlanner):
    def __init__(self, tensors: Mapping[str, ShardedTensor]) -> None:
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


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)
