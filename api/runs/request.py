"""The body of `POST /v1/runs`: the common run options, with names and ids in place of paths."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeloom.api.limits import MAX_STEPS
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import AS_NUMBER
from pipeloom.simulator.spec.run_options import ANY_RUN, MODEL, CommonOptions, flag_of
from pipeloom.simulator.spec.scenario import Name

Id = Annotated[str, Field(min_length=1, max_length=64)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS), AS_NUMBER]


class RunRequest(CommonOptions):
    """A run of a stored plan. Unset keys take the defaults of `pipeloom run`."""

    plan_id: Annotated[Id, ANY_RUN]
    steps: Steps | None = ANY_RUN.option("The step to reach.")
    data: Name | None = MODEL.option(
        "A file of text or tokens in the data folder. Default: seeded tokens."
    )
    resume: Id | None = MODEL.option("The id of an earlier run, to resume from its checkpoint.")

    @model_validator(mode="after")
    def _check_rehearsal(self) -> Self:
        for key in sorted(self.unused()) if self.rehearse else ():
            raise InputError(f"a rehearsal trains nothing, so {key} has no effect.", key)
        return self

    def changed(self) -> dict[str, object]:
        """Return the keys that are not at their defaults, as JSON."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def flags(self, **paths: object) -> list[str]:
        """Return the flags for `pipeloom run`, with `paths` in place of the names given here."""
        return [
            flag_of(key) + ("" if value is True else f"={value}")
            for key, value in (self.changed() | paths).items()
            if key != "plan_id"
        ]
