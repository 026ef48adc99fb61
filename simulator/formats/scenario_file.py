"""Reads a scenario from its file, and tells a scenario's file from a plan's."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from warnings import warn

from pipeloom.simulator.base.documents import (
    format_of,
    parse_document,
    read_document_text,
)
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_PLAN_JSON, MAX_SETTINGS_BYTES
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.base.text import StrPath, check_size
from pipeloom.simulator.formats.megatron_import import read_megatron
from pipeloom.simulator.formats.megatron_script import is_megatron_script
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.plan_file import plan_from_dict
from pipeloom.simulator.spec.scenario import Scenario

_PATH_KEYS = ("model", "device", "framework", "schedule")


def load_scenario(path: StrPath) -> Scenario:
    """Read a scenario from YAML, JSON or TOML, from a saved plan, or from Megatron's flags."""
    found = load_scenario_or_plan(path)
    return found.scenario if isinstance(found, Plan) else found


def load_scenario_or_plan(path: StrPath, tell: Callable[[str], object] = warn) -> Scenario | Plan:
    """`tell` is called with each note on a Megatron script, such as its ignored flags."""
    with input_errors(str(path)):
        text = read_document_text(path)
        if '"programs"' not in text:  # Only a plan may be large.
            check_size(len(text), MAX_SETTINGS_BYTES, str(path))
        if format_of(path) is None and is_megatron_script(text):
            imported = read_megatron(text)
            for note in imported.notes:
                tell(note)
            return imported.scenario
        document = parse_document(text, str(path), MAX_PLAN_JSON)
        if document is None:
            raise InputError("the file is empty. Give it a key, such as 'pp: 4'.")
        if not isinstance(document, Mapping):
            raise InputError("a scenario is keys with values, such as 'pp: 4'.")
        if "format_version" in document:
            del text  # A large plan needs the room.
            return plan_from_dict(document)
        check_size(len(text), MAX_SETTINGS_BYTES, str(path))
        return scenario_in(document, Path(path).parent)


def scenario_in(document: Mapping[str, Any], folder: Path) -> Scenario:
    """Return the scenario that a file in `folder` holds."""
    keys = Scenario.normal_keys({k: v for k, v in document.items() if k != "$schema"})
    return Scenario(**keys | _files_beside(keys, folder))


def _files_beside(keys: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """A relative path counts from the scenario's folder first, then from the working one."""
    return {
        key: str(folder / name)
        for key in _PATH_KEYS
        if isinstance(name := keys.get(key), str)
        and folder != Path()
        and os.path.exists(folder / name)  # noqa: PTH110 - `Path.exists` raises on a long name.
    }
