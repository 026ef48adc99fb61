"""Reads the files that a request names or sends. These too may name only the data folder's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.workers.tasks import ScenarioOrPlan, encode
from pipeloom.simulator.base.documents import parse_document, parse_json, read_document_text
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_PLAN_JSON
from pipeloom.simulator.base.schema import input_errors, normal_key
from pipeloom.simulator.base.text import decode
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.scenario_file import read_scenario
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.spec.scenario import Scenario

_LABELS = ("device", "framework", "schedule")  # A plan holds what these files said.


class Input(NamedTuple):
    source: ScenarioOrPlan
    scenario: Scenario  # A plan's own.
    notes: Sequence[str] = ()  # On a file of another framework.


def is_plan(document: object) -> bool:
    return isinstance(document, Mapping) and "format_version" in document


def named_file(folder: DataFolder, name: str, options: ImportOptions) -> Input:
    """Read a scenario, a saved plan or another framework's config. It may source other files."""
    folder.locate_file(name, "file")
    with input_errors(name):
        text, document = read_document_text(name), None
        with suppress(InputError):  # A script is no document.
            document = parse_document(text, name, MAX_PLAN_JSON)
        if is_plan(document):
            return with_overrides(saved_plan(folder, document), options.overrides)
        try:
            scenario, notes = read_scenario(text, name, options)
        except InputError as error:
            message = str(error).replace("--approximate", '"approximate": true')
            message = message.replace("as in --vocab-size", 'as in "vocab_size":')
            raise type(error)(message, error.key) from None
        assert not isinstance(scenario, Plan)
        folder.check_scenario(scenario)
    return Input(scenario, scenario, notes)


def with_overrides(plan: Input, keys: Mapping[str, Any]) -> Input:
    """A finished plan cannot change, so other keys make a scenario of it again."""
    scenario = plan.scenario.replace(**keys)
    return Input(scenario, scenario) if keys else plan


def large_body(folder: DataFolder, body: bytes) -> Input | None:
    """Return None unless the body is a saved plan."""
    document = parse_json(decode(body, "the body"), "the body", limit=MAX_PLAN_JSON)
    return saved_plan(folder, document) if is_plan(document) else None


def saved_plan(folder: DataFolder, document: Any) -> Input:
    if isinstance(keys := document.get("scenario"), Mapping):
        keys = {key: _label(folder, key, value) for key, value in keys.items()}
        with input_errors("scenario"):
            folder.check_scenario(Scenario.parse(keys))
        document = {**document, "scenario": keys}
    else:  # In another spelling, it would pass unchecked.
        raise InputError("a saved plan needs its 'scenario'.", "scenario")
    plan = plan_from_dict(document)
    return Input(encode(plan_to_dict(plan)), plan.scenario)


def _label(folder: DataFolder, key: str, value: object) -> object:
    """Of a path on the machine that made the plan, keep only the file's name."""
    if normal_key(key) in _LABELS and isinstance(value, str):
        try:
            folder.locate(value, key)
        except InputError:
            return Path(value).name
    return value
