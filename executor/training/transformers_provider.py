"""Provides a rank's stages for a model that runs through `transformers`."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pipeloom.executor.checkpoints.shards import Tied
from pipeloom.executor.models.hf.stage import Sampling
from pipeloom.executor.runtime.passes.loss import CountFunction, LossFunction
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.simulator.schedules.stages import Stage


class TransformersProvider:
    def __init__(self, run: RunConfig, is_whole: bool, device: torch.device) -> None:
        assert run.transformers is not None and run.tokens is not None
        self._run, self._model = run, run.transformers
        self._is_whole, self._device = is_whole, device
        self.stage_count = 1 if is_whole else len(run.plan.stages)
        self.tied: Tied = () if is_whole else self._model.tied
        self.loss_fn: LossFunction = self._model.loss_fn
        self.count: CountFunction | None = self._model.count
        self.dataset, self.val_dataset = run.tokens, run.data.val
        self.unrounded: dict[Tensor, Tensor] = {}
        self._shared: dict[str, nn.Parameter] = {}

    def build_stage(self, index: int) -> nn.Module:
        run = self._run
        initialize = run.checkpoint is None or not run.saves_frozen
        if self._is_whole:
            whole = Stage(0, range(run.plan.stages[-1].layers.stop), True, True)
            return self._model.build_part(whole, self._device, initialize=initialize, plain=True)
        keeps_fp32_masters = run.checkpoint is None and run.options.kind == "training"
        return self._model.build_part(
            run.plan.stages[index],
            self._device,
            initialize=initialize,
            shared=self._shared,
            unrounded=self.unrounded if keeps_fp32_masters else None,
        )

    def seed_step(self, stages: Iterable[nn.Module], first_sample: int) -> None:
        run = self._run
        sampling = Sampling(run.settings.seed, first_sample, run.plan.setup.micro_batch_size)
        for stage in stages if self._model.is_random else ():
            vars(stage)["sampling"] = sampling
