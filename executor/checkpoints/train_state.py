"""The training settings and the progress counters that a checkpoint stores beside its tensors."""

import math

from pipeloom.simulator.base.schema import Amount, Schema
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.run_options import Betas, LrSchedule, Seed, Share, Steps, StepsOrZero

_FINE_TUNING_LR = 1e-4
_MAX_DEFAULT_LR = 1e-3
_LR_TIMES_HIDDEN = 0.25  # Near the rates of the GPT-3 paper's table, which fall with the width.
_MIN_LR_RATIO = 0.1

# Low enough that a short fp16 run does not spend its first steps on overflows.
_INITIAL_LOSS_SCALE = 2.0**12
_LOSS_SCALE_WINDOW = 200


class TrainingSettings(Schema):
    seed: Seed = 0
    data: str | tuple[str, ...] | None = None
    data_digest: str | None = None
    """Tells whether `data` still holds the same tokens."""
    raw_data: bool = True
    """A run that does not store this read every file as text or as raw tokens."""
    pack: bool = False
    val_data: tuple[str, ...] | None = None
    val_share: Share | None = None
    val_every: Steps | None = None
    val_batches: Steps | None = None
    stages: str | None = None
    model_digest: str | None = None
    """Of a model that runs through `transformers`: its config, and under LoRA its weights."""
    lr: Amount = _MAX_DEFAULT_LR
    clip_norm: Amount = 1.0
    """0 clips nothing."""
    weight_decay: Amount = 0.01
    betas: Betas = (0.9, 0.999)
    balance_weight: Amount = 0.0
    lr_schedule: LrSchedule = "constant"
    warmup_steps: StepsOrZero = 0
    decay_steps: Steps | None = None
    """The step at which a decaying rate has reached its floor."""

    @property
    def data_files(self) -> tuple[str, ...]:
        return (self.data,) if isinstance(self.data, str) else self.data or ()

    @property
    def validates(self) -> bool:
        return bool(self.val_data or self.val_share)

    def lr_at(self, step: int) -> float:
        """Return the learning rate of a step. The first is step 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.lr_schedule == "constant" or self.decay_steps is None:
            return self.lr
        peak_step = max(self.warmup_steps, 1)
        done = min(1.0, (step - peak_step) / max(1, self.decay_steps - peak_step))
        left = 1 - done if self.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.lr * (_MIN_LR_RATIO + (1 - _MIN_LR_RATIO) * left)


class Progress(Schema):
    """With the seed, these counters determine every random number, so no RNG state is saved."""

    step: int = 0
    sequences: int = 0
    """The position in the data."""
    loss_scale: float = _INITIAL_LOSS_SCALE
    """Read under fp16 only."""
    finite_steps: int = 0
    """How many steps in a row have had a finite gradient."""

    def after_step(self, sequences: int, finite: bool, scales_loss: bool) -> "Progress":
        finite_steps = self.finite_steps + 1 if finite else 0
        loss_scale = self.loss_scale
        if scales_loss and finite_steps % _LOSS_SCALE_WINDOW == 0:
            loss_scale *= 2 if finite else 0.5
        return Progress(
            step=self.step + 1,
            sequences=self.sequences + sequences,
            loss_scale=loss_scale,
            finite_steps=finite_steps,
        )


def default_lr(model: Model | None, pretrained: bool) -> float:
    from_scratch = _MAX_DEFAULT_LR if model is None else _LR_TIMES_HIDDEN / model.hidden
    return min(from_scratch, _FINE_TUNING_LR if pretrained else _MAX_DEFAULT_LR)
