"""Parameter shards: the part of each parameter or buffer that a rank updates and saves.

A shard has the tensor's name and shape in the unsharded model, and its own offsets in that tensor.
Checkpoints, the optimizer, verification and export work on shards, so none depends on the layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.local import local
from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.parallel.fsdp.marks import is_sharded
from pipeloom.executor.parallel.tensor.sharding import Block, sharding_of
from pipeloom.executor.runtime.pipeline import Pipeline

Tied = Sequence[Sequence[tuple[int, str]]]


class Piece(NamedTuple):
    """A rectangular slice of a whole tensor. `values` is a view of the rank's tensor."""

    offsets: tuple[int, ...]
    values: Tensor

    def part_of(self, whole: Tensor) -> Tensor:
        boxes = zip(self.offsets, self.values.shape)
        return whole[tuple(slice(offset, offset + size) for offset, size in boxes)]


class ShardedTensor(NamedTuple):
    whole_shape: tuple[int, ...]
    pieces: list[Piece]


@dataclass(frozen=True, eq=False)
class ParameterShard:
    name: str  # Tied copies share one.
    tensor: Tensor  # A parameter or a buffer. A scalar counts as one row.
    rows: range  # Of `tensor`: all of them, or this replica's under ZeRO and FSDP.

    @property
    def whole_shape(self) -> tuple[int, ...]:
        sharding = sharding_of(self.tensor)
        return sharding.whole_shape if sharding else tuple(self.tensor.shape) or (1,)

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.tensor, nn.Parameter) and not self.tensor.requires_grad

    def rows_of(self, like_tensor: Tensor) -> Tensor:
        """Return a view of this shard's rows in the tensor, or in another of its shape."""
        if hasattr(like_tensor, "placements"):  # FSDP has left it only those.
            return local(like_tensor)
        rows: Tensor = torch.atleast_1d(like_tensor.detach())
        return rows[self.rows.start : self.rows.stop]

    def pieces(self, own: Tensor) -> list[Piece]:
        """Place the shard's rows in the whole tensor. A vocabulary's padding is in no piece."""
        sharding = sharding_of(self.tensor)
        dim = sharding.dim if sharding else 0
        held = self.rows if dim == 0 else range(own.size(dim))
        pieces = []
        for block in sharding.blocks if sharding else [Block(0, 0, self.whole_shape[0])]:
            first = max(block.local_start, held.start)
            length = min(block.local_start + block.length, held.stop) - first
            if length > 0 and own.numel():
                offsets = [self.rows.start] + [0] * (own.ndim - 1)
                offsets[dim] = block.start + first - block.local_start
                pieces.append(Piece(tuple(offsets), own.narrow(dim, first - held.start, length)))
        return pieces


def shards_of_rank(pipeline: Pipeline, tied: Tied) -> list[ParameterShard]:
    """Return this rank's shards. Every rank must call it."""
    tensors = _tensors(pipeline.stages)
    keys = {key for listed in gather_objects(list(tensors)) for key in listed}
    names = _names(sorted(keys), tied)
    shards: dict[Tensor, ParameterShard] = {}
    for key, tensor in tensors.items():
        rows = _all_rows(tensor)
        if is_sharded(tensor):
            rows = _local_rows(tensor)
        elif isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            rows = rows[pipeline.owned_rows(tensor)]
        shards.setdefault(tensor, ParameterShard(names[key], tensor, rows))
    return list(shards.values())


def shards_of_stages(stages: Mapping[int, nn.Module], tied: Tied) -> list[ParameterShard]:
    """Return a shard with all the rows of each tensor. `stages` is the whole model."""
    tensors = _tensors(stages)
    names = _names(list(tensors), tied)
    return [whole_shard(names[key], tensor) for key, tensor in tensors.items()]


def whole_shard(name: str, tensor: Tensor) -> ParameterShard:
    return ParameterShard(name, tensor, _all_rows(tensor))


def whole_shapes(shards: Sequence[ParameterShard]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of every rank's shards, in one order on all of them."""
    gathered = gather_objects({shard.name: shard.whole_shape for shard in shards})
    return {name: shape for shapes in gathered for name, shape in shapes.items()}


def _all_rows(tensor: Tensor) -> range:
    return range(tensor.size(0) if tensor.ndim else 1)


def _local_rows(sharded: Any) -> range:
    """`fully_shard` cuts rows as `torch.chunk` does."""
    mesh, rows = sharded.device_mesh, _all_rows(sharded)
    each = -(-len(rows) // mesh.size())
    # Not by its group: DTensor's cache may give an equal mesh of a group that has been destroyed.
    [place] = mesh.get_coordinate()
    return rows[place * each :][:each]


def _tensors(stages: Mapping[int, nn.Module]) -> dict[tuple[int, str], Tensor]:
    tensors: dict[tuple[int, str], Tensor] = {}
    for index, stage in stages.items():
        persistent = stage.state_dict().keys()
        buffers = [(name, buffer) for name, buffer in stage.named_buffers() if name in persistent]
        tensors |= {(index, name): tensor for name, tensor in [*stage.named_parameters(), *buffers]}
    return tensors


def _names(keys: Sequence[tuple[int, str]], tied: Tied) -> dict[tuple[int, str], str]:
    """Names that several stages use get their stage's number, which ties them to the split."""
    first_copies = {(stage, name): tuple(group[0]) for group in tied for stage, name in group}
    originals = {key: first_copies.get(key, key) for key in keys}
    distinct = set(originals.values())
    clash = len({name for _, name in distinct}) < len(distinct)
    return {
        key: f"stage{stage}.{name}" if clash else str(name)
        for key, (stage, name) in originals.items()
    }
