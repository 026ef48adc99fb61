"""A options is `pipeloom run`'s own flags, as they were given. An unset flag is None or False."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import AS_NUMBER, AS_WORD, Amount, Schema

RunKind = Literal["training", "evaluation", "rehearsal"]
LrSchedule = Annotated[Literal["constant", "linear", "cosine"], AS_WORD]
Steps = Annotated[int, Field(ge=1, le=10**12), AS_NUMBER]
StepsOrZero = Annotated[int, Field(ge=0, le=10**12), AS_NUMBER]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

_OPTIMIZER_FLAGS = ("lr", "clip_norm", "weight_decay", "lr_schedule", "warmup_steps", "decay_steps")
_SAVING_FLAGS = ("checkpoint_every", "keep_checkpoints", "no_save")
_TRAINING_FLAGS = (*_OPTIMIZER_FLAGS, *_SAVING_FLAGS, "verify", "export")
_MODEL_FLAGS = ("data", "seed", "stages", "resume", "eval", "no_profile")


class RunOptions(Schema):
    steps: Steps | None = None
    data: Path | None = None
    stages: str | None = None
    seed: Seed | None = None
    lr: Amount | None = None
    clip_norm: Amount | None = None
    weight_decay: Amount | None = None
    lr_schedule: LrSchedule | None = None
    warmup_steps: StepsOrZero | None = None
    decay_steps: Steps | None = None
    verify: bool = False
    rehearse: bool = False
    eval: bool = False
    no_profile: bool = False
    out: Path | None = None
    overwrite: bool = False
    checkpoint_every: Steps | None = None
    keep_checkpoints: Steps | None = None
    no_save: bool = False
    resume: Path | None = None
    export: Path | None = None
    timeout: Annotated[float, Field(ge=1, le=1e6), AS_NUMBER] | None = None

    @classmethod
    def from_flags(cls, flags: Mapping[str, object]) -> Self:
        """Like `parse`, with each key in an error spelt as its flag."""
        try:
            return cls.parse(flags)
        except InputError as error:
            key = error.key or ""
            raise InputError(str(error).replace(f"{key}: ", f"{_flag(key)}: ", 1), key) from None

    @property
    def kind(self) -> RunKind:
        return "rehearsal" if self.rehearse else "evaluation" if self.eval else "training"

    @property
    def folder(self) -> Path | None:
        """Where the run is kept. Checkpoints that are asked for go on in the resumed folder."""
        folder = self.out or (self.resume if self.checkpoint_every else None)
        return folder and folder.expanduser()

    @model_validator(mode="after")
    def _check_flags_go_together(self) -> Self:
        if self.rehearse:
            self._refuse(_MODEL_FLAGS + _TRAINING_FLAGS, "--rehearse, which runs no model")
        if self.eval:
            self._refuse(_TRAINING_FLAGS, "--eval, which changes no weights")
        if self.stages:
            self._refuse(("export",), "--stages: only the built-in model has a Hugging Face form")
        if self.no_save:
            self._refuse(("checkpoint_every", "keep_checkpoints"), "--no-save")
        if self.folder is None:
            for key in self._given(_SAVING_FLAGS if self.export else (*_SAVING_FLAGS, "overwrite")):
                raise InputError(f"{_flag(key)} needs --out DIR, the run's folder.", key)
        return self

    def _refuse(self, keys: tuple[str, ...], other: str) -> None:
        for key in self._given(keys):
            raise InputError(f"{_flag(key)} does not go with {other}. Remove one of the two.", key)

    def _given(self, keys: tuple[str, ...]) -> list[str]:
        values = {key: getattr(self, key) for key in keys}
        return [key for key, value in values.items() if value is not None and value is not False]


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
