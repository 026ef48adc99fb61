"""Finds, verifies and loads checkpoints."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.checkpoints.manifest import (
    Manifest,
    file_sha256,
    read_manifest,
)
from pipeloom.executor.checkpoints.reader import DamagedFileError, read_sharded
from pipeloom.executor.checkpoints.shards import ParameterShard, ShardedTensor
from pipeloom.executor.checkpoints.train_state import Progress, TrainingSettings
from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.results.run_folder import RunFolder


class Checkpoint(NamedTuple):
    path: Path
    manifest: Manifest
    has_earlier: bool

    @property
    def progress(self) -> Progress:
        return self.manifest.progress

    @property
    def settings(self) -> TrainingSettings:
        return self.manifest.settings

    def damaged(self, cause: object) -> InputError:
        fix = " Remove it to use the one before." if self.has_earlier else ""
        return InputError(f"{self.path} is damaged: {cause}.{fix}", "resume")


def find_checkpoint(run_folder: StrPath) -> Checkpoint:
    """Return a run's latest checkpoint, after the checks that read none of its tensors."""
    folder = RunFolder(Path(run_folder).expanduser())
    kind, paths = folder.record().kind, folder.checkpoints()
    if not paths:
        why = "it ended before its first save" if kind == "training" else "it trained nothing"
        raise InputError(f"{run_folder} holds no checkpoint: {why}.", "resume")
    checkpoint = Checkpoint(paths[-1], read_manifest(paths[-1]), len(paths) > 1)
    for name, size in checkpoint.manifest.file_bytes.items():
        file = checkpoint.path / name
        if not file.is_file() or file.stat().st_size != size:
            raise checkpoint.damaged(f"{name} is missing or cut short")
    return checkpoint


def verify_checkpoint(checkpoint: Checkpoint) -> None:
    """Check each file against its checksum. All ranks call this, and each checks some files."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    problems = []
    for name, expected in sorted(checkpoint.manifest.file_sha256.items())[rank::ranks]:
        try:
            if file_sha256(checkpoint.path / name) != expected:
                problems.append(f"{name} does not match its checksum")
        except OSError as error:
            problems.append(f"{name} cannot be read: {error.strerror}")
    if ranks > 1:
        problems = [problem for found in gather_objects(problems) for problem in found]
    if problems:
        raise checkpoint.damaged(problems[0])


def load_weights(checkpoint: Checkpoint, shards: Iterable[ParameterShard]) -> None:
    """Read the weights alone, into a model of any layout and dtype."""
    values = ((shard, shard.rows_of(shard.tensor)) for shard in shards)
    load_tensors(checkpoint, keyed_tensors("weights", values))


def load_tensors(checkpoint: Checkpoint, tensors: dict[str, ShardedTensor]) -> None:
    try:
        read_sharded(checkpoint.path, checkpoint.manifest.file_bytes, tensors)
    except DamagedFileError as error:
        raise checkpoint.damaged(error) from None


def keyed_tensors(
    prefix: str, values: Iterable[tuple[ParameterShard, Tensor]]
) -> dict[str, ShardedTensor]:
    tensors: dict[str, ShardedTensor] = {}
    for shard, own in values:
        if shard.tensor.numel():
            sharded = tensors.setdefault(
                f"{prefix}/{shard.name}", ShardedTensor(shard.whole_shape, [])
            )
            sharded.pieces.extend(shard.pieces(own))  # Tied copies may share a rank.
    return tensors
