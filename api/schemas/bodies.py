"""The request bodies that are neither a scenario nor a run."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pipeloom.api.runs.request import Id
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_MEASURED_RUNS
from pipeloom.simulator.base.schema import Count, Schema
from pipeloom.simulator.spec.scenario import Name, PresetSource


class Reference(Schema):
    """Names a scenario. Scenario keys beside these override its own."""

    file: Name | None = None
    """In the data folder: a scenario, a saved plan, or another framework's config."""
    approximate: bool = False
    """Price what can be priced of that config, and list the rest in the notes."""
    vocab_size: Count | None = None
    """In place of what a Megatron script says, or leaves open."""
    plan_id: Id | None = None

    @model_validator(mode="after")
    def _check_keys_go_together(self) -> Self:
        if self.file and self.plan_id:
            raise InputError("give file or plan_id, not both.", "plan_id")
        for key in ("approximate", "vocab_size"):
            if getattr(self, key) and not self.file:
                raise InputError(f"{key} needs file, another framework's config.", key)
        return self


class DiffRequest(Schema):
    a: dict[str, Any]
    """What /v1/simulate takes: a scenario, a saved plan, `file` or `plan_id`."""
    b: dict[str, Any]
    """The one to explain against `a`."""


class CalibrationRequest(Schema):
    runs: Annotated[list[PresetSource], Field(min_length=1, max_length=MAX_MEASURED_RUNS)]
    """Each is a row with `scenario` and what was measured, a file's name, or a run's id."""
    device: PresetSource | None = None
    """The preset or file to start from. Default: the runs' own."""
    framework: PresetSource | None = None
    """The framework to price them under. Default: their own."""
