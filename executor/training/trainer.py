"""One rank's model, data and optimizer. Every rank calls each method together."""

import math

from torch import Tensor

from pipeloom.executor.checkpoints.checkpoint import load_weights
from pipeloom.executor.checkpoints.shards import shards_of_rank, whole_shapes
from pipeloom.executor.comm.mesh import build_mesh
from pipeloom.executor.data.batches import Dataset, read_batch, replica_numbers
from pipeloom.executor.launch import World
from pipeloom.executor.models.experts.balance import ExpertLoad
from pipeloom.executor.runtime.passes.stages import in_eval_mode
from pipeloom.executor.runtime.pipeline import Pipeline
from pipeloom.executor.training.balancing import attach_balance, load_metrics
from pipeloom.executor.training.custom_stages import (
    check_custom_stages_follow_plan,
    warn_of_untrained_weights,
)
from pipeloom.executor.training.model_provider import model_provider
from pipeloom.executor.training.optimizer import Optimizer
from pipeloom.executor.training.optimizer_state import load_training_state
from pipeloom.executor.training.outcome import Metrics, Verification
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.verification import verify_gradients


class RankModel:
    """The rank's stages, in their pipeline."""

    def __init__(self, world: World, run: RunConfig) -> None:
        world.begin_phase("loading the model", open_ended=True)
        setup = run.plan.setup
        self.world, self.run = world, run
        mesh = build_mesh(setup, world.device.type, world.group_timeout_s)
        self.dp_rank = mesh.get_local_rank("dp")
        self.provider = provider = model_provider(run, mesh, world.device, world.group_timeout_s)
        shards_optimizer = setup.zero == 1 and run.options.kind == "training"
        self.pipeline = pipeline = Pipeline(
            run.plan,
            provider.build_stage,
            provider.loss_fn,
            count=provider.count,
            mesh=mesh,
            tied=provider.tied,
            device=world.device,
            timeout_s=world.group_timeout_s,
            shard_gradients=shards_optimizer,
        )
        world.activity = lambda: pipeline.activity
        if run.settings.stages:
            check_custom_stages_follow_plan(pipeline)
        self.shards = shards_of_rank(pipeline, provider.tied)

    def evaluate(self, dataset: Dataset, seed: int, first: int) -> tuple[Tensor, float]:
        """Return a batch's loss and count. No sample is read twice, so the last may be short."""
        numbers = replica_numbers(self.run.plan.setup, first, self.dp_rank)
        unseen = range(numbers.start, min(numbers.stop, len(dataset)))
        loss = self.pipeline.evaluate(*read_batch(dataset, seed, unseen))
        return loss, float(self.pipeline.count)


class Evaluator(RankModel):
    def __init__(self, world: World, run: RunConfig) -> None:
        super().__init__(world, run)
        self.pipeline.unrounded.clear()
        if run.checkpoint:
            load_weights(run.checkpoint, run.saved(self.shards))

    def step(self, step: int) -> Metrics:
        first = (step - 1) * self.run.plan.setup.global_batch_size
        loss, count = self.evaluate(self.provider.dataset, self.run.settings.seed, first)
        return {"loss": _finite(loss), "count": count}


class Trainer(RankModel):
    def __init__(self, world: World, run: RunConfig) -> None:
        super().__init__(world, run)
        self.progress = run.start
        unrounded = self.provider.unrounded | self.pipeline.unrounded
        self.optimizer = Optimizer(
            self.pipeline, self.shards, run.settings, unrounded, run.saves_frozen
        )
        self.pipeline.unrounded.clear()
        self.provider.unrounded.clear()
        self._balance = attach_balance(run, self.pipeline.stages.values())
        self.expert_load: ExpertLoad | None = None  # Of the last step.
        self._scales_loss = run.plan.setup.dtype == "fp16"
        if run.checkpoint:
            world.begin_phase("reading the checkpoint", open_ended=True)
            load_training_state(run.checkpoint, self.optimizer)
            self.pipeline.gather_parameters()

    def step(self, step: int) -> Metrics:
        lr, loss_scale = self.run.settings.lr_at(step), self._loss_scale
        loss = self._add_gradients(loss_scale)
        if self.run.settings.stages and step == self.run.start.step + 1 and self.dp_rank == 0:
            warn_of_untrained_weights(self.pipeline)
        norm = _finite(self.optimizer.step(lr))  # The step's first wait for the device.
        if step == self.run.last_step:  # No forward follows.
            self.pipeline.wait_for_parameters()
        batch_size = self.run.plan.setup.global_batch_size
        self.progress = self.progress.after_step(batch_size, norm is not None, self._scales_loss)
        metrics: Metrics = {"loss": _finite(loss), "grad_norm": norm, "lr": lr}
        if self._balance:
            self.expert_load = self._balance.end_step(self.world.device)
            metrics |= load_metrics(self.expert_load)
        return metrics | ({"loss_scale": loss_scale} if self._scales_loss else {})

    def count_trainable(self) -> int:
        """Count the whole model's parameters that train. A tied weight counts once."""
        shards = [state.shard for state in self.optimizer.states]
        return sum(map(math.prod, whole_shapes(shards).values()))

    def verify(self) -> Verification:
        """Check the next step's gradients, and leave no trace in the run."""
        loss_scale = self._loss_scale
        # A user's dropout draws from a stream that depends on the layout.
        with in_eval_mode(self.pipeline.stages.values() if self.run.settings.stages else ()):
            while True:
                self.world.begin_phase("computing the gradients to verify")
                self._add_gradients(loss_scale)
                if loss_scale <= 1 or self.pipeline.grad_norm().isfinite():
                    break
                self.optimizer.drop_gradients()
                loss_scale /= 4
        verification = verify_gradients(self.world, self.run, self.shards, loss_scale)
        self.optimizer.drop_gradients()
        return verification

    @property
    def _loss_scale(self) -> float:
        return self.progress.loss_scale if self._scales_loss else 1.0

    def _add_gradients(self, loss_scale: float) -> Tensor:
        numbers = replica_numbers(self.run.plan.setup, self.progress.sequences, self.dp_rank)
        self.provider.seed_step(self.pipeline.stages.values(), numbers.start)
        inputs, targets = read_batch(self.provider.dataset, self.run.settings.seed, numbers)
        if self._balance:
            self._balance.begin_step(loss_scale, targets)
        return self.pipeline.step(inputs, targets, loss_scale=loss_scale)


def _finite(value: Tensor) -> float | None:
    number = float(value)
    return number if math.isfinite(number) else None
