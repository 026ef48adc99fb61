"""What several views read in the same way: a window in time, the framework, and the scenario."""

from dataclasses import replace
from typing import Any, Self

from pydantic import model_validator

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_AMOUNT
from pipeloom.simulator.base.schema import Amount, Schema
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.searching.offered import lacked_keys
from pipeloom.simulator.spec.framework_limits import Limits, find_framework
from pipeloom.simulator.spec.scenario import Name, Scenario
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


class RunnerOptions(Schema):
    """Keeps a view to what one framework runs, priced as it would run there, as `--for` does."""

    runs_on: Name | None = None

    @property
    def limits(self) -> Limits | None:
        return None if self.runs_on is None else find_framework(self.runs_on)

    @property
    def facts(self) -> list[str]:
        return [f"among what {self.limits.title} runs"] if self.limits else []

    def priced(self, scenario: Scenario) -> Scenario:
        is_priced = scenario.costs is None and scenario.model is not None
        if self.limits and is_priced and "framework" not in scenario.model_fields_set:
            return scenario.replace(framework=self.limits.framework.name)
        return scenario

    def as_run(self, setup: Setup) -> Setup:
        """Return `setup` with the switches that the framework decides, or say why it cannot run."""
        if self.limits is None:
            return setup
        if reason := self.limits.refusal(setup):
            raise InputError(reason, "for")
        return replace(setup, **{key: value for key, value, _ in self.limits.imposed(setup)})

    def refusal(self, setup: Setup, key: str) -> str | None:
        """Return why the framework would not run `setup` with the value that it has for `key`."""
        if (limits := self.limits) is None:
            return None
        keys = [each.key for each in limits.imposed(setup)]
        if key in keys or any(key in lacked for lacked in lacked_keys(limits, setup)):
            return f"{limits.title} does not run {setting(key, getattr(setup, key))} here."
        return limits.refusal(setup)


def from_panel(scenario: Scenario) -> Scenario:
    """Return the scenario to simulate. The panel may ask for stages without naming a schedule."""
    if scenario.mode != "training":
        raise InputError(
            "this view is of a training step. For mode: inference, open the Inference view.",
            "mode",
        )
    if "schedule" not in scenario.model_fields_set and (scenario.virtual_stages or 1) > 1:
        return scenario.replace(schedule=_WITH_VIRTUAL_STAGES)
    return scenario


def to_panel(setup: Setup) -> dict[str, Any]:
    """Return a setup as a person would type it, without the keys that are at their defaults."""
    keys = setup.to_scenario().to_dict()
    optional = [
        key for key in keys if key not in ("device", "schedule", "seq_len", "micro_batches")
    ]
    at_default = set(optional) - set(setup.changed(optional))
    if setup.memory_gib == setup.device.memory_gib:
        at_default.add("memory_gib")
    if setup.virtual_stages == 1:
        at_default.add("virtual_stages")
    return {key: value for key, value in keys.items() if key not in at_default and value != {}}
