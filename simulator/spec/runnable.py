"""The settings that are priced, but that the executor does not run. It needs no torch to ask."""

from collections.abc import Callable
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup

# {key: whether the executor runs this value of it}
_RUNS: dict[str, Callable[[Any, Setup | Scenario], bool]] = {
    "fp8": lambda value, _: not value,
    "tp_overlap": lambda value, _: value != "pipelined",
}


def simulated_only(keys: Setup | Scenario) -> dict[str, Any]:
    """Return the settings that the executor does not run."""
    values = {key: getattr(keys, key) for key in _RUNS}
    return {key: value for key, value in values.items() if not _RUNS[key](value, keys)}


def check_runnable(keys: Setup | Scenario) -> None:
    """Refuse those settings by name. A rehearsal only sleeps, so it needs no such check."""
    if found := simulated_only(keys):
        raise InputError(
            f"the executor does not run {', '.join(setting(*each) for each in found.items())}. "
            "Such a plan can be simulated, or timed with `run --rehearse`.",
            next(iter(found)),
        )
