"""`--export`: rank 0 writes the model, and fetches one whole tensor at a time from all ranks."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.checkpoints.shards import ParameterShard, whole_shapes
from pipeloom.executor.launch import World
from pipeloom.executor.models import export_model
from pipeloom.executor.models.builder import DTYPES
from pipeloom.executor.training.run_config import RunConfig


class WholeWeights:
    """Every rank makes this together, from its shards and their values."""

    def __init__(self, world: World, held: Iterable[tuple[ParameterShard, Tensor]]) -> None:
        self._world = world
        self._held: dict[str, list[tuple[ParameterShard, Tensor]]] = {}
        for shard, own in held:
            self._held.setdefault(shard.name, []).append((shard, own))
        self.shapes = whole_shapes([copies[0][0] for copies in self._held.values()])

    def gather(self, name: str) -> Tensor:
        """Return one tensor in fp32. Every rank calls this together."""
        self._world.begin_phase(f"gathering {name}")
        # The ranks that hold an element all have the same value, so the largest is that value.
        whole = torch.full(self.shapes[name], -math.inf, device=self._world.device)
        for shard, own in self._held.get(name, ()):
            for piece in shard.pieces(own):
                piece.part_of(whole).copy_(piece.values)
        dist.all_reduce(whole, dist.ReduceOp.MAX)
        return whole

    def fetch(self, name: str) -> Tensor:
        """On rank 0, while the others `serve`."""
        if name not in self.shapes:
            raise KeyError(name)
        whole = self.gather(_announce(name) or name)
        self._world.begin_phase(f"exporting {name}", open_ended=True)
        return whole

    def serve(self) -> None:
        while (name := _announce(None)) is not None:
            self.gather(name)


def export_run(world: World, run: RunConfig, held: Iterable[tuple[ParameterShard, Tensor]]) -> None:
    """Every rank calls this together."""
    assert run.options.export
    weights = WholeWeights(world, held)
    if world.rank != 0:
        weights.serve()
        return
    dtype = DTYPES[run.options.export_dtype or "fp32"]
    try:
        if run.transformers:
            run.transformers.export(weights.fetch, run.options.export, dtype)
        else:
            export_model(run.plan.setup, weights.fetch, run.options.export, dtype)
    finally:
        _announce(None)


def _announce(name: str | None) -> str | None:
    """Return the name that rank 0 gives."""
    message = [name]
    dist.broadcast_object_list(message, 0)
    return message[0]
