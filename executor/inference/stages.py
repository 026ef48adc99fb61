"""Builds a rank's stages, with the model's own weights or a checkpoint's."""

from dataclasses import replace

import torch

from pipeloom.executor.checkpoints.checkpoint import (
    Checkpoint,
    find_checkpoint,
    load_weights,
    verify_checkpoint,
)
from pipeloom.executor.checkpoints.shards import whole_shard
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.models import TransformerStage
from pipeloom.executor.models.builder import build_part
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.plan.plan import Plan


def find_run_checkpoint(run_folder: StrPath) -> Checkpoint:
    checkpoint = find_checkpoint(run_folder)
    if checkpoint.settings.stages:
        raise InputError(
            f"{run_folder} trained your own --stages. Inference needs the built-in model.",
            "checkpoint",
        )
    return checkpoint


def build_stages(
    plan: Plan,
    rank: int,
    groups: Groups | None,
    device: torch.device,
    seed: int,
    checkpoint: Checkpoint | None,
) -> dict[int, TransformerStage]:
    setup = replace(plan.setup, sequence_parallel=False)  # One token cannot be sharded.
    group = groups.tp.group if groups and setup.tp > 1 else None
    fresh = checkpoint is None
    stages = {
        index: build_part(setup, part, group, seed, device, initialize=fresh, groups=groups).eval()
        for index, part in enumerate(plan.stages)
        if part.rank == rank
    }
    if checkpoint is not None:
        verify_checkpoint(checkpoint)
        named = (
            pair
            for stage in stages.values()
            for pair in (*stage.named_parameters(), *stage.named_buffers())
        )
        load_weights(checkpoint, [whole_shard(*pair) for pair in named])
    return stages
