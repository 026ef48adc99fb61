"""The body of `POST /v1/runs`: the common run options, with names and ids in place of paths."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.limits import MAX_STEPS
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import AS_NUMBER
from pipeloom.simulator.spec.run_options import ANY_RUN, MODEL, VALIDATION, CommonOptions, as_flags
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
    val_data: Name | None = VALIDATION.option("Like `data`, to validate on.")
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
        return as_flags(self.changed() | paths | {"plan_id": None})


def run_flags(folder: DataFolder, out: Path, request: RunRequest) -> list[str]:
    """Return the flags with which every launcher starts the run."""
    return ["--json", *request.flags(out=out, **input_paths(folder, request))]


def input_paths(folder: DataFolder, request: RunRequest) -> dict[str, Path]:
    """Return what the request's files and `resume` stand for, or raise `InputError`."""
    paths = {}
    for key, name in {"data": request.data, "val_data": request.val_data}.items():
        if name is not None:
            paths[key] = folder.locate(name, key)
            if not os.path.isfile(paths[key]):  # noqa: PTH113 - `Path.is_file` raises on a long name.
                raise InputError(f"{key}: the data folder has no file '{name[:200]}'.", key)
    if request.resume is not None:
        paths["resume"] = folder.run_dir(request.resume)
    return paths
