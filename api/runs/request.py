"""The body of `POST /v1/runs`: the common run options, with names and ids in place of paths."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.limits import MAX_DATA_FILES, MAX_STEPS
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import AS_NUMBER, Count, PositiveAmount
from pipeloom.simulator.spec.lora import LORA_KEYS
from pipeloom.simulator.spec.run_options import (
    ANY_RUN,
    MODEL,
    VALIDATION,
    CommonOptions,
    RunOptions,
    as_flags,
)
from pipeloom.simulator.spec.scenario import LoraTargets, Name

DATA_KEYS = ("data", "val_data")
MODEL_FOLDER = "model"  # In the run's.
_NO_FLAGS = dict.fromkeys(("plan_id", "name", *LORA_KEYS))


def _one_line(text: str) -> str:
    if not text.isprintable() or text.isspace():
        raise ValueError("should be one line of printable text")
    return text


Id = Annotated[str, Field(min_length=1, max_length=64)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS), AS_NUMBER]
_Label = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_one_line)]
_Dropout = Annotated[float, Field(ge=0, lt=1), AS_NUMBER]
_Names = Annotated[
    Annotated[Name, Tag("<value>")]
    | Annotated[tuple[Name, ...], Field(min_length=1, max_length=MAX_DATA_FILES), Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list | tuple) else "<value>"),
]


class RunRequest(CommonOptions):
    """A run of a stored plan. Unset keys take the defaults of `pipeloom run`."""

    plan_id: Id | None = ANY_RUN.option("With `resume`, the default is that run's.")
    name: _Label | None = ANY_RUN.option("To tell the run from others. It need not be unique.")
    steps: Steps | None = ANY_RUN.option("The step to reach.")
    data: _Names | None = MODEL.option(
        "A file of JSON Lines, text or tokens, or a list of them. Default: seeded tokens."
    )
    val_data: _Names | None = VALIDATION.option("Like `data`, to validate on.")
    resume: Id | None = MODEL.option("The id of an earlier run, to resume from its checkpoint.")
    export: bool = VALIDATION.switch("Write the trained model, for GET /v1/runs/{id}/model.")
    lora_rank: Count | None = MODEL.option("Replaces the plan's, as do the next three.")
    lora_alpha: PositiveAmount | None = MODEL.option("As in a scenario.")
    lora_dropout: _Dropout | None = MODEL.option("As in a scenario.")
    lora_targets: LoraTargets = MODEL.option("As in a scenario.")

    @model_validator(mode="after")
    def _check_keys_go_together(self) -> Self:
        if self.plan_id is None and self.resume is None:
            raise InputError("'plan_id' is required.", "plan_id")
        for key in sorted(self.unused()) if self.rehearse else ():
            raise InputError(f"a rehearsal trains nothing, so {key} has no effect.", key)
        return self

    @property
    def own_plan_id(self) -> str:
        return own_plan_id(self.changed())

    def changed(self) -> dict[str, Any]:
        """Return the keys that are not at their defaults, as JSON."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def continuing(self, earlier: Mapping[str, Any]) -> Self:
        """Take the plan and the LoRA keys that are not given from the resumed run's request."""
        if self.plan_id not in (None, earlier["plan_id"]):
            return self
        return self.parse({"plan_id": earlier["plan_id"]} | lora_keys(earlier) | self.changed())

    def flags(self, **paths: object) -> list[str]:
        """Return the flags for `pipeloom run`, with `paths` in place of the names given here."""
        return as_flags(self._options(paths))

    def check_options(self) -> None:
        """Refuse now what `pipeloom run` would refuse of the flags alone."""
        if self.export_dtype and not self.export:
            raise InputError("export_dtype needs export: true.", "export_dtype")
        RunOptions.parse(self._options({"out": "out"}))

    def _options(self, paths: Mapping[str, object]) -> dict[str, object]:
        export = {"export": MODEL_FOLDER} if self.export else {}
        options = self.changed() | export | dict(paths)
        return {key: value for key, value in options.items() if key not in _NO_FLAGS}


def lora_keys(request: Mapping[str, Any]) -> dict[str, Any]:
    return {key: request[key] for key in LORA_KEYS if key in request}


def own_plan_id(request: Mapping[str, Any]) -> str:
    """Return the id of the plan that runs: the request's, or that with its LoRA keys."""
    plan_id: str = request["plan_id"]
    if keys := lora_keys(request):
        return f"{plan_id}-{hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:16]}"
    return plan_id


def names_in(value: str | Sequence[str] | None) -> Sequence[str]:
    return [value] if isinstance(value, str) else value or []


def run_flags(folder: DataFolder, out: Path, request: RunRequest) -> list[str]:
    """Return the flags with which every launcher starts the run."""
    export = out / MODEL_FOLDER if request.export else None
    return ["--json", *request.flags(out=out, export=export, **input_paths(folder, request))]


def input_paths(folder: DataFolder, request: RunRequest) -> dict[str, object]:
    """Return what the request's files and `resume` stand for, or raise `InputError`."""
    paths: dict[str, object] = {
        key: [_data_file(folder, name, key) for name in names]
        for key in DATA_KEYS
        if (names := names_in(getattr(request, key)))
    }
    return paths | {"resume": request.resume and folder.run_dir(request.resume)}


def _data_file(folder: DataFolder, name: str, key: str) -> Path:
    """As in Megatron, a .bin with its .idx also goes by what their names have in common."""
    is_prefix = not folder.has_file(name, key) and folder.has_file(f"{name}.bin", key)
    path = folder.locate_file(f"{name}.bin" if is_prefix else name, key)
    for ending in (".bin", ".idx") if path.suffix in (".bin", ".idx") else ():
        folder.locate(str(path.with_suffix(ending)), key)
    return path
