"""What several views read in the same way: a window in time, and the side panel's scenario."""

from typing import Any, Self

from pydantic import model_validator

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_AMOUNT
from pipeloom.simulator.base.schema import Amount, Schema
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.timeline import Window

_WITH_VIRTUAL_STAGES = "Interleaved1F1B"


class WindowOptions(Schema):
    start_ms: Amount = 0.0
    end_ms: Amount = MAX_AMOUNT

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.end_ms <= self.start_ms:
            raise InputError("end_ms should be after start_ms.", "end_ms")
        return self

    @property
    def window(self) -> Window:
        return Window(self.start_ms, self.end_ms)


def from_panel(scenario: Scenario) -> Scenario:
    """Return the scenario to simulate. The panel may ask for stages without naming a schedule."""
    if scenario.mode != "training":
        raise InputError(
            "The dashboard shows training steps. For mode: inference, use `pipeloom simulate` or "
            "POST /v1/simulate.",
            "mode",
        )
    if "schedule" not in scenario.model_fields_set and (scenario.virtual_stages or 1) > 1:
        return scenario.replace(schedule=_WITH_VIRTUAL_STAGES)
    return scenario


def to_panel(setup: Setup) -> dict[str, Any]:
    """Return a setup as a person would type it, without the keys that are at their defaults."""
    keys = setup.to_scenario().to_dict()
    optional = [key for key in keys if key not in ("device", "schedule", "seq_len")]
    at_default = set(optional) - set(setup.changed(optional))
    if setup.memory_gib == setup.device.memory_gib:
        at_default.add("memory_gib")
    if setup.virtual_stages == 1:
        at_default.add("virtual_stages")
    return {key: value for key, value in keys.items() if key not in at_default and value != {}}
