"""Provides a rank's stages, loss and dataset, for the built-in model or for `--stages`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.checkpoints.shards import Tied
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.mesh import DEFAULT_TIMEOUT_S
from pipeloom.executor.data.batches import Dataset
from pipeloom.executor.data.holdout import Share, Subset
from pipeloom.executor.models import build_stage, build_whole, make_loss, tied_groups
from pipeloom.executor.models.builder import DTYPES, parameter_loader
from pipeloom.executor.models.seeds import seed_at
from pipeloom.executor.parallel.tensor.cross_entropy import counted_targets
from pipeloom.executor.runtime.passes.loss import CountFunction, LossFunction
from pipeloom.executor.training.custom_stages import load_custom_stages
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.simulator.base.errors import InputError


class ModelProvider(Protocol):
    stage_count: int
    loss_fn: LossFunction
    count: CountFunction | None
    tied: Tied
    dataset: Dataset
    val_dataset: Dataset | None
    unrounded: dict[Tensor, Tensor]  # The fp32 values that 16-bit parameters were made from.

    def build_stage(self, index: int) -> nn.Module: ...

    def seed_step(self, stages: Iterable[nn.Module], first_sample: int) -> None:
        """Seed the next step's dropout from the replica's first sample number."""


def model_provider(
    run: RunConfig,
    mesh: DeviceMesh | None,
    device: torch.device,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> ModelProvider:
    """Without a mesh, return the whole model as one process holds it."""
    if run.transformers:
        # It imports `transformers`, which is optional.
        from pipeloom.executor.training.transformers_provider import TransformersProvider

        return TransformersProvider(run, mesh is None, device)
    if run.settings.stages is None:
        return _BuiltIn(run, mesh, device, timeout_s)
    return _Custom(run.settings.stages, run, mesh, device)


class _BuiltIn:
    def __init__(
        self, run: RunConfig, mesh: DeviceMesh | None, device: torch.device, timeout_s: float
    ) -> None:
        assert run.tokens is not None
        self._run, self._device, self._is_whole = run, device, mesh is None
        setup = run.plan.setup
        self._group = mesh if setup.tp > 1 or setup.cp > 1 else None
        self._groups = Groups(setup.mesh, device, timeout_s) if mesh else None
        self.stage_count = 1 if self._is_whole else setup.stage_count
        self.tied: Tied = () if self._is_whole else tied_groups(run.plan)
        whole = replace(setup, tp=1, cp=1, sequence_parallel=False, compile=False)
        self.loss_fn: LossFunction = make_loss(whole if self._is_whole else setup, self._group)
        self.count: CountFunction | None = counted_targets
        self.dataset, self.val_dataset = run.tokens, run.data.val
        self._first_tied: dict[int, nn.Parameter] = {}
        self.unrounded: dict[Tensor, Tensor] = {}

    def build_stage(self, index: int) -> nn.Module:
        run, device = self._run, self._device
        plan, seed, fresh = run.plan, run.settings.seed, run.checkpoint is None
        if self._is_whole:
            return build_whole(plan, seed=seed, device=device, initialize=fresh)
        if plan.setup.zero > 1:
            stage = build_stage(plan, index, group=self._group, seed=seed, device="meta")
            vars(stage)["load_parameter"] = parameter_loader(stage, device, seed, fresh)
            self._share_tied(index, stage)
            return stage
        keeps_fp32_masters = fresh and run.options.kind == "training"
        stage = build_stage(
            plan,
            index,
            group=self._group,
            seed=seed,
            device=device,
            dtype=torch.float32 if keeps_fp32_masters else None,
            initialize=fresh,
            groups=self._groups,
        )
        for parameter in stage.parameters():
            self.unrounded[parameter] = parameter.data
            parameter.data = parameter.data.to(DTYPES[plan.setup.dtype])
        self._share_tied(index, stage)
        return stage

    def _share_tied(self, index: int, stage: nn.Module) -> None:
        """Where one rank has both ends, as in a V, they use one weight and one optimizer state."""
        for number, members in enumerate(self.tied):
            for name in (name for at, name in members if at == index):
                own = stage.get_parameter(name)
                if (first := self._first_tied.setdefault(number, own)) is not own:
                    owner, _, attribute = name.rpartition(".")
                    setattr(stage.get_submodule(owner), attribute, first)
                    self.unrounded.pop(own, None)

    def seed_step(self, stages: Iterable[nn.Module], first_sample: int) -> None:
        for stage in stages:
            vars(stage)["first_sequence"] = first_sample


class _Custom:
    def __init__(
        self, name: str, run: RunConfig, mesh: DeviceMesh | None, device: torch.device
    ) -> None:
        self._seed, self._device = run.settings.seed, device
        self._shards = run.plan.setup.zero > 1
        self._pp_rank = mesh.get_local_rank("pp") if mesh else 0
        self._seed_torch("description")
        self._custom = custom = load_custom_stages(name, run.plan, mesh)
        dataset = run.tokens if custom.dataset is None else custom.dataset
        assert dataset is not None
        self.val_dataset = run.data.val
        if custom.dataset is not None and (held := run.settings.val_share) and not run.options.eval:
            dataset = Subset(custom.dataset, Share(held, False))
            self.val_dataset = Subset(custom.dataset, Share(held, True))
        self.stage_count = len(run.plan.stages)
        self.loss_fn, self.tied, self.dataset = custom.loss_fn, custom.tied, dataset
        self.count = custom.count
        self.unrounded: dict[Tensor, Tensor] = {}

    def build_stage(self, index: int) -> nn.Module:
        self._seed_torch("stage", index)
        stage: object = self._custom.build_stage(index)
        if not isinstance(stage, nn.Module):
            found = type(stage).__name__
            raise InputError(f"build_stage({index}) should return an nn.Module, not a {found}.")
        return stage if self._shards else stage.to(self._device)  # A whole stage may not fit.

    def seed_step(self, stages: Iterable[nn.Module], first_sample: int) -> None:
        # Tensor-parallel peers share a seed, since they must drop the same replicated values.
        self._seed_torch("step", first_sample, self._pp_rank)

    def _seed_torch(self, *address: object) -> None:
        torch.manual_seed(seed_at(self._seed, *address))
