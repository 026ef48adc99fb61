"""Reads a scenario from its file, and tells a scenario's file from a plan's."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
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
from pipeloom.simulator.formats.importing import Imported, ImportOptions
from pipeloom.simulator.formats.megatron_config import (
    is_flag_config,
    is_megatron_config,
    parse_flag_config,
)
from pipeloom.simulator.formats.megatron_import import read_megatron, read_megatron_config
from pipeloom.simulator.formats.megatron_script import is_megatron_script, is_shell_script
from pipeloom.simulator.formats.torchtitan_import import (
    is_torchtitan_config,
    read_torchtitan_config,
    refuse_deepspeed,
)
from pipeloom.simulator.formats.torchtitan_script import (
    is_torchtitan_script,
    read_torchtitan_script,
)
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.plan_file import plan_from_dict
from pipeloom.simulator.spec.scenario import Scenario

ONLY_MEGATRON = "--vocab-size applies only to a file of Megatron's. Set model.vocab instead."

_PATH_KEYS = ("model", "device", "framework", "schedule")


class Loaded(NamedTuple):
    content: Scenario | Plan  # A scenario has the overrides applied. A plan is as it was saved.
    notes: list[str]  # On a file of another framework.


def load_scenario(
    path: StrPath, *, approximate: bool = False, vocab_size: int | None = None
) -> Scenario:
    """Read a scenario from YAML, JSON or TOML, a saved plan, or another framework's file.

    With `approximate`, what cannot be priced is left out instead of refused. Each note on
    another framework's file is a warning. `vocab_size` is for Megatron's files.
    """
    found, notes = load_file(path, ImportOptions(approximate, vocab_size=vocab_size))
    for note in notes:
        warn(note, stacklevel=2)
    return found.scenario if isinstance(found, Plan) else found


def load_file(path: StrPath, options: ImportOptions) -> Loaded:
    with input_errors(str(path)):
        options = replace(options, folder=Path(path).expanduser().parent)
        return read_scenario(read_document_text(path), str(path), options)


def read_scenario(text: str, name: str, options: ImportOptions) -> Loaded:
    """Read the text of any file that holds a scenario. The name's ending tells its format."""
    if '"programs"' not in text:  # Only a plan may be large.
        check_size(len(text), MAX_SETTINGS_BYTES, name)
    if imported := _import_text(text, name, options):
        return Loaded(*imported)
    if format_of(name) in ("yaml", None) and is_flag_config(text):
        document = parse_flag_config(text, name)
    else:
        document = parse_document(text, name, MAX_PLAN_JSON)
    if document is None:
        raise InputError("the file is empty. Give it a key, such as 'pp: 4'.")
    if not isinstance(document, Mapping):
        raise InputError("a scenario is keys with values, such as 'pp: 4'.")
    if options.vocab_size and not is_megatron_config(document):
        raise InputError(ONLY_MEGATRON, "vocab_size")
    if "format_version" in document:
        del text  # A large plan needs the room.
        return Loaded(plan_from_dict(document), [])
    check_size(len(text), MAX_SETTINGS_BYTES, name)
    if imported := _import_document(document, options):
        return Loaded(*imported)
    return Loaded(scenario_in(document, options.folder or Path()).replace(**options.overrides), [])


def _import_text(text: str, name: str, options: ImportOptions) -> Imported | None:
    """Read a launch script or a command line, if the text is one."""
    if format_of(name) is None and is_torchtitan_script(text) and not is_megatron_script(text):
        return read_torchtitan_script(text, options)
    is_script = format_of(name) is None and is_shell_script(text, name)
    if is_script or (
        format_of(name) is None and is_megatron_script(text) and not is_flag_config(text)
    ):
        return read_megatron(text, options)
    return None


def _import_document(document: Mapping[str, Any], options: ImportOptions) -> Imported | None:
    """Read another framework's YAML, TOML or JSON config, if the document is one."""
    if is_megatron_config(document):
        return read_megatron_config(document, options)
    if is_torchtitan_config(document):
        return read_torchtitan_config(document, options)
    refuse_deepspeed(document)
    return None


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
