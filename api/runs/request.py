"""What a client may ask of a run: `pipeloom run`'s flags, less those that name code or a folder."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipeloom.api.limits import MAX_STEPS
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import AS_NUMBER, AS_WORD, Amount, Schema
from pipeloom.simulator.spec.scenario import Name

Id = Annotated[str, Field(min_length=1, max_length=64)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS), AS_NUMBER]

_REHEARSAL_KEYS = {"plan_id", "steps", "rehearse", "timeout"}


class RunRequest(Schema):
    """A run of a stored plan. Unset keys take the defaults of `pipeloom run`."""

    plan_id: Id
    steps: Steps | None = None
    """The step to reach."""
    rehearse: bool = False
    """Sleep for each job's predicted time in place of training. Needs no model."""
    data: Name | None = None
    """A file of text or tokens in the data folder. Default: seeded tokens."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1), AS_NUMBER] | None = None
    lr: Amount | None = None
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], AS_WORD] | None = None
    warmup_steps: Annotated[int, Field(ge=0, le=MAX_STEPS), AS_NUMBER] | None = None
    decay_steps: Steps | None = None
    weight_decay: Amount | None = None
    clip_norm: Amount | None = None
    verify: bool = False
    """Check the gradients against one process."""
    eval: bool = False
    """Only measure the loss."""
    no_profile: bool = False
    """Predict from the device preset, without first timing this machine."""
    checkpoint_every: Steps | None = None
    keep_checkpoints: Steps | None = None
    no_save: bool = False
    """Keep no checkpoint of the last step."""
    resume: Id | None = None
    """The id of an earlier run, whose latest checkpoint this one starts from."""
    timeout: Annotated[float, Field(ge=1, le=1e6), AS_NUMBER] | None = None
    """Seconds without progress that end the run."""

    @model_validator(mode="after")
    def _check_rehearsal(self) -> Self:
        if self.rehearse:
            for key in sorted(self.changed().keys() - _REHEARSAL_KEYS):
                raise InputError(f"a rehearsal trains nothing, so {key} has no effect.", key)
        return self

    def changed(self) -> dict[str, object]:
        """Return the keys that are not at their defaults, as JSON."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def flags(self, **paths: object) -> list[str]:
        """Return the flags for `pipeloom run`, with `paths` in place of the names given here."""
        return [
            f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
            for key, value in (self.changed() | paths).items()
            if key != "plan_id"
        ]
