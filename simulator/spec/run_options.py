"""The options of a run. The flags of `pipeloom run` and the REST body are both made from these.

An option that was not given is None or False.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic.fields import FieldInfo

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import AS_NUMBER, AS_WORD, Amount, Schema

# Where this is set, ranks take every SIGTERM and SIGUSR1 as the same request to save and stop.
ONE_SIGNAL_VARIABLE = "PIPELOOM_IGNORE_SECOND_SIGNAL"

DEFAULT_STEPS, DEFAULT_REHEARSAL_STEPS = 10, 5

LauncherName = Literal["local", "slurm"]
RunKind = Literal["training", "evaluation", "rehearsal"]
LrSchedule = Annotated[Literal["constant", "linear", "cosine"], AS_WORD]
ExportDType = Annotated[Literal["fp32", "bf16", "fp16"], AS_WORD]
Steps = Annotated[int, Field(ge=1, le=10**12), AS_NUMBER]
StepsOrZero = Annotated[int, Field(ge=0, le=10**12), AS_NUMBER]
Seed = Annotated[int, Field(ge=0, lt=2**63), AS_NUMBER]
Timeout = Annotated[float, Field(ge=1, le=1e6), AS_NUMBER]
Share = Annotated[float, Field(gt=0, lt=1), AS_NUMBER]


def _two_numbers(value: object) -> object:
    listed = re.split(r"[\s,]+", value.strip("[]() ")) if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or len(listed) != 2:
        raise ValueError("should be two numbers, such as 0.9,0.95")
    return listed


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


_Beta = Annotated[float, Field(ge=0, lt=1), AS_NUMBER]
Betas = Annotated[tuple[_Beta, _Beta], BeforeValidator(_two_numbers)]
Paths = Annotated[tuple[Path, ...], BeforeValidator(_listed)]  # Its flag may be repeated.


class Group(NamedTuple):
    """Where `--help` lists an option, and the kinds of run that use it. The others refuse it."""

    panel: str
    kinds: tuple[RunKind, ...]
    metavar: str | None = None

    def option(self, help_text: str, default: bool | None = None) -> Any:
        field: Any = Field(default, description=help_text)
        field.metadata.append(self)
        return field

    def switch(self, help_text: str) -> Any:
        return self.option(help_text, False)


ANY_RUN = Group("Run", ("training", "evaluation", "rehearsal"))
MODEL = Group("Run", ("training", "evaluation"))
_TRAINING = Group("Run", ("training",))
_OPTIMIZER = Group("Optimizer", ("training",))
_DATA, VALIDATION = MODEL._replace(panel="Data"), Group("Data", ("training",))
_SAVING = Group("Saving", ("training",))
_OUT, _RESUME = ANY_RUN._replace(panel="Saving"), MODEL._replace(panel="Saving")
_CODE = MODEL._replace(metavar="MODULE:FUNCTION")

_NEED_OUT = ("checkpoint_every", "keep_checkpoints", "no_save", "auto_resume", "tensorboard")


class CommonOptions(Schema):
    """The options that REST clients may set too. None of them may name a path or code."""

    steps: Steps | None = ANY_RUN.option("The step to reach. Default: 10.")
    seed: Seed | None = MODEL.option("For weights, data and dropout. Default: 0.")
    verify: bool = _TRAINING.switch("Check the first gradients against one process.")
    rehearse: bool = ANY_RUN.switch("Train nothing: each job sleeps for its predicted time.")
    eval: bool = MODEL.switch("Report loss and perplexity, forward only.")
    no_profile: bool = MODEL.switch("Predict from the device preset, without timing.")
    timeout: Timeout | None = ANY_RUN.option(
        "Seconds without progress that end the run. Default: 300."
    )
    lr: Amount | None = _OPTIMIZER.option("The peak learning rate. Default: by the model's width.")
    lr_schedule: LrSchedule | None = _OPTIMIZER.option("constant (the default), linear or cosine.")
    warmup_steps: StepsOrZero | None = _OPTIMIZER.option("Steps of linear warmup. Default: 0.")
    decay_steps: Steps | None = _OPTIMIZER.option(
        "The step by which the rate has fallen to a tenth. Default: the last."
    )
    clip_norm: Amount | None = _OPTIMIZER.option(
        "The largest gradient norm; 0 for no limit. Default: 1."
    )
    weight_decay: Amount | None = _OPTIMIZER.option("For matrices. Default: 0.01.")
    betas: Betas | None = _OPTIMIZER._replace(metavar="A,B").option("Adam's. Default: 0.9,0.999.")
    pack: bool = _DATA.switch("Fill each sequence with several samples of JSON Lines.")
    raw_data: bool = _DATA.switch(
        "Read the data as text or raw tokens, even if it has a structure."
    )
    val_share: Share | None = VALIDATION.option("Validate on this share of the data, such as 0.05.")
    val_every: Steps | None = VALIDATION.option("Validate this often, besides after the last step.")
    val_batches: Steps | None = VALIDATION.option("The most batches to validate on. Default: all.")
    tensorboard: bool = _SAVING.switch("Write TensorBoard's events into the run's folder.")
    balance_weight: Amount | None = _OPTIMIZER.option(
        "Of the experts' balancing loss. Default: 0.01, or 0 for pretrained weights."
    )
    checkpoint_every: Steps | None = _SAVING.option("Save this often, besides after the last step.")
    keep_checkpoints: Steps | None = _SAVING.option("How many of the latest to keep. Default: 2.")
    no_save: bool = _SAVING.switch("Write no checkpoint.")
    export_dtype: ExportDType | None = _SAVING.option("fp32 (the default), bf16 or fp16.")

    @property
    def kind(self) -> RunKind:
        return "rehearsal" if self.rehearse else "evaluation" if self.eval else "training"

    @property
    def needs_out(self) -> bool:
        return bool(self._given(key for key in _NEED_OUT if key in type(self).model_fields))

    def unused(self) -> list[str]:
        """Return the options that were given, but that this kind of run does not use."""
        fields = type(self).model_fields
        return [key for key in self._given(fields) if self.kind not in group_of(fields[key]).kinds]

    def _given(self, keys: Iterable[str]) -> list[str]:
        values = {key: getattr(self, key) for key in keys}
        return [key for key, value in values.items() if value is not None and value is not False]


class RunOptions(CommonOptions):
    """All flags of `pipeloom run`. Those added here name paths or code, so REST lacks them."""

    data: Paths | None = _DATA.option(
        "JSON Lines, text, or tokens in a .npy or .bin file. May be repeated. "
        "Default: seeded tokens."
    )
    val_data: Paths | None = VALIDATION.option("Like --data, to validate on.")
    stages: str | None = _CODE.option("Train your own model.")
    out: Path | None = _OUT.option("A folder for the plan, metrics, timelines and checkpoints.")
    resume: Path | None = _RESUME.option("Resume from the checkpoint in an earlier --out.")
    auto_resume: bool = _OUT.switch("Start, or go on from the last checkpoint in --out.")
    export: Path | None = _SAVING.option("Write the trained model as a Hugging Face folder.")
    overwrite: bool = _OUT.switch("Replace what --out or --export holds.")

    @classmethod
    def from_flags(cls, flags: Mapping[str, object]) -> Self:
        """Like `parse`, with each key in an error spelt as its flag."""
        try:
            return cls.parse(flags)
        except InputError as error:
            key = error.key or ""
            flag = flag_of(key.partition(".")[0])
            raise InputError(str(error).replace(f"{key}: ", f"{flag}: ", 1), key) from None

    @property
    def folder(self) -> Path | None:
        """Where the run is saved. Without `out`, periodic checkpoints go to the resumed folder."""
        folder = self.out or (self.resume if self.checkpoint_every else None)
        return folder and folder.expanduser()

    @model_validator(mode="after")
    def _check_flags_go_together(self) -> Self:
        if self.rehearse:
            self._refuse(self.unused(), "--rehearse, which runs no model")
        if self.eval:
            self._refuse(self.unused(), "--eval, which changes no weights")
        if self.stages:
            self._refuse(["export"], "--stages: only the built-in model has a Hugging Face form")
        if self.export_dtype and not self.export:
            raise InputError("--export-dtype needs --export DIR.", "export_dtype")
        if self.val_data:
            self._refuse(["val_share"], "--val-data")
        if self.no_save:
            self._refuse(["checkpoint_every", "keep_checkpoints"], "--no-save")
        if self.auto_resume:
            self._refuse(["overwrite"], "--auto-resume")
        if self.folder is None:
            for key in self._given(_NEED_OUT if self.export else [*_NEED_OUT, "overwrite"]):
                raise InputError(f"{flag_of(key)} needs --out DIR, the run's folder.", key)
        return self

    def _refuse(self, keys: Iterable[str], other: str) -> None:
        for key in self._given(keys):
            problem = f"{flag_of(key)} does not go with {other}. Remove one of the two."
            raise InputError(problem, key)


def group_of(field: FieldInfo) -> Group:
    return next(each for each in field.metadata if isinstance(each, Group))


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Return the arguments of `pipeloom run` for options that are given as JSON."""
    return [
        flag_of(key) + ("" if value is True else f"={word}")
        for key, value in values.items()
        if value is not None and value is not False
        for word in _words(value)
    ]


def _words(value: object) -> list[object]:
    """Numbers share one flag, and files have one each."""
    if not isinstance(value, list | tuple):
        return [value]
    are_numbers = all(isinstance(each, int | float) for each in value)
    return [",".join(map(str, value))] if are_numbers else [*value]


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")
