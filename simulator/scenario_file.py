"""Reads a scenario from its file, and tells a scenario's file from a plan's."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeloom.simulator.errors import InputError
from pipeloom.simulator.files.documents import format_yaml, read_document
from pipeloom.simulator.files.schema import input_errors
from pipeloom.simulator.files.storing import write_atomically, write_json
from pipeloom.simulator.files.text import StrPath
from pipeloom.simulator.plan import Plan
from pipeloom.simulator.plan_file import plan_from_dict
from pipeloom.simulator.scenario import Scenario

_PATH_KEYS = ("model", "device", "schedule")


def load_scenario(path: StrPath) -> Scenario:
    """Read a YAML, JSON or TOML scenario. A saved plan gives the scenario that it holds."""
    found = load_scenario_or_plan(path)
    return found.scenario if isinstance(found, Plan) else found


def save_scenario(scenario: Scenario, path: StrPath) -> None:
    """Write the keys that are set, as JSON if the name ends so, and otherwise as YAML."""
    suffix = Path(path).suffix.lower()
    if suffix == ".toml":
        raise InputError(f"{path}: scenarios are written as YAML or JSON. Change the ending.")
    if suffix == ".json":
        write_json(path, scenario.to_dict())
    else:
        write_atomically(path, format_yaml(scenario.to_dict()))


def load_scenario_or_plan(path: StrPath) -> Scenario | Plan:
    with input_errors(str(path)):
        document = read_document(path)
        if document is None:
            raise InputError("the file is empty. Give it a key, such as 'pp: 4'.")
        if not isinstance(document, Mapping):
            raise InputError("a scenario is keys with values, such as 'pp: 4'.")
        if "format_version" in document:
            return plan_from_dict(document)
        keys = Scenario.normal_keys({k: v for k, v in document.items() if k != "$schema"})
        return Scenario(**keys | _files_beside(keys, Path(path).parent))


def _files_beside(keys: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """A relative path counts from the scenario's folder first, then from the working one."""
    return {
        key: str(folder / name)
        for key in _PATH_KEYS
        if isinstance(name := keys.get(key), str)
        and folder != Path()
        and os.path.exists(folder / name)  # noqa: PTH110 - `Path.exists` raises on a long name.
    }
