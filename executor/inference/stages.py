"""The stages that inference runs: new ones, or views of those that are being trained."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from pipeloom.executor.models import TransformerStage
from pipeloom.executor.models.building import build_part
from pipeloom.executor.parallel.peers import Group
from pipeloom.simulator.errors import InputError
from pipeloom.simulator.files.text import StrPath
from pipeloom.simulator.plan import Plan
from pipeloom.simulator.setup import Setup

if TYPE_CHECKING:
    from pipeloom.executor.training.checkpoint import Checkpoint


def find_run_checkpoint(run_folder: StrPath) -> "Checkpoint":
    # torch's checkpoint library takes long to import.
    from pipeloom.executor.training.checkpoint import find_checkpoint

    checkpoint = find_checkpoint(run_folder)
    if checkpoint.settings.stages:
        raise InputError(
            f"{run_folder} trained your own --stages. Inference needs the built-in model.",
            "checkpoint",
        )
    return checkpoint


def new_stages(
    plan: Plan,
    rank: int,
    group: Group | None,
    device: torch.device,
    seed: int,
    checkpoint: "Checkpoint | None",
) -> dict[int, TransformerStage]:
    setup, fresh = _for_inference(plan.setup), checkpoint is None
    stages = {
        index: build_part(setup, part, group, seed, device, initialize=fresh).eval()
        for index, part in enumerate(plan.stages)
        if part.rank == rank
    }
    if checkpoint is not None:
        from pipeloom.executor.training.checkpoint import load_slots
        from pipeloom.executor.training.slots import whole_slot

        named = (pair for stage in stages.values() for pair in stage.named_parameters())
        load_slots(checkpoint, [whole_slot(*pair) for pair in named])
    return stages


def views_of(plan: Plan, rank: int, stages: Mapping[int, nn.Module]) -> dict[int, TransformerStage]:
    """Return stages in evaluation mode that share these stages' parameters."""
    views = {}
    for index, part in enumerate(plan.stages):
        if part.rank != rank:
            continue
        stage = stages.get(index)
        if not isinstance(stage, TransformerStage) or stage.stage != part:
            raise InputError(f"stages[{index}] should be the built-in model's stage {index}.")
        setup = _for_inference(plan.setup)
        view = build_part(setup, part, stage.peers.group, device="meta", initialize=False)
        for name, parameter in stage.named_parameters():
            owner, _, attribute = name.rpartition(".")
            setattr(view.get_submodule(owner), attribute, parameter)
        views[index] = view.eval()
    return views


def _for_inference(setup: Setup) -> Setup:
    """One token cannot be sharded along the sequence."""
    return replace(setup, sequence_parallel=False)
