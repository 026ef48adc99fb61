"""Describes the public interface as facts that a later release may add to, and never drop.

Each function returns `{owner: {"offers": [...], "requires": [...]}}`. They use only what is public,
so that they run on every release.
"""

import dataclasses
import dis
import inspect
import json
from functools import cached_property
from importlib import import_module

import typer

from pipeloom.cli.main import _build_app
from tests.executor.launch.commands import command
from tests.paths import TESTS

SAMPLE_RUN = TESTS / "samples" / "v1" / "run"
# The attributes that docs/architecture.md excepts from the promise.
_INTERNAL = {"Plan.setup", "Result.draft"}
# Only `make_plan`, `simulate` and their like make these, so their constructors are no promise.
_NOT_CONSTRUCTED = {"Analysis", "Comparison", "InferenceResult", "Plan", "Result", "Search"}
_NOT_CONSTRUCTED |= {"KeyValueCache"}

_MODEL = {"model": "llama3-8b", "tp": 2, "pp": 2, "micro_batches": 4}
_TOO_LARGE = _MODEL | {"memory_gib": 40}
_AUTO = {"pp": 2, "micro_batches": 3, "schedule": "Auto"}
_INFERENCE = {"model": "llama3-8b", "pp": 2, "mode": "inference", "prompt_len": 9, "new_tokens": 3}
_SEARCH = {"model": "llama3-1b", "global_batch_size": 4}
_TINY = {"model": "tiny", "device": "cpu", "seq_len": 16}


def _facts(offers, requires=()):
    return {"offers": sorted(set(offers)), "requires": sorted(set(requires))}


def python_interface():
    found = {}
    for part in ("simulator", "executor"):
        package = import_module(f"pipeloom.{part}")
        found[part] = _facts(package.__all__)
        for name in package.__all__:
            value = getattr(package, name)
            found |= _of_class(value) if inspect.isclass(value) else {name: of_signature(value)}
    return found


def _of_class(cls):
    name = cls.__name__
    own = [base for base in cls.__mro__ if base.__module__.startswith("pipeloom")]
    members = {key: value for base in reversed(own) for key, value in vars(base).items()}
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    fields += [*getattr(cls, "model_fields", ()), *getattr(cls, "_fields", ())]
    attributes = [key for key, value in members.items() if _is_property(value)]
    attributes += [key for base in own for key in _assigned_in_init(base)]
    methods = [
        key for key in members if key[0] != "_" and inspect.isroutine(getattr(cls, key, None))
    ]
    methods = [key for key in methods if key not in attributes and not key.startswith("model_")]
    offers = [f".{key}" for key in (*fields, *attributes) if f"{name}.{key}" not in _INTERNAL]
    offers = [fact for fact in offers if fact[1] != "_"]
    offers += [f"is a {base.__name__}" for base in cls.__mro__[1:] if base not in own]
    offers += [
        f"{key}={field.default!r}"
        for key, field in getattr(cls, "model_fields", {}).items()
        if not field.default_factory
    ]
    found = {name: _facts(offers)}
    found |= {f"{name}.{key}": of_signature(getattr(cls, key)) for key in methods}
    if "__init__" in members and name not in _NOT_CONSTRUCTED:
        found[f"{name}()"] = of_signature(cls.__init__)
    return found


def _assigned_in_init(cls):
    code = dis.get_instructions(cls.__init__) if inspect.isfunction(cls.__init__) else ()
    return [each.argval for each in code if each.opname == "STORE_ATTR"]


def _is_property(value):
    return isinstance(value, property | cached_property)


def of_signature(function):
    offers, requires = [], []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        name, kind, default = parameter.name, parameter.kind, parameter.default
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            offers.append(kind.description)
            continue
        if kind != parameter.KEYWORD_ONLY:
            offers.append(f"{name} at {place}")
        if kind != parameter.POSITIONAL_ONLY:
            offers.append(f"{name} by name")
        if default is parameter.empty:
            requires.append(name)
        elif isinstance(default, str | int | float | None):
            offers.append(f"{name}={default!r}")
    return _facts(offers, requires)


def command_line():
    root = typer.main.get_command(_build_app([]))
    return {
        name: _facts(
            (fact for parameter in each.params for fact in _of_flag(parameter)),
            (parameter.opts[0] for parameter in each.params if parameter.required),
        )
        for name, each in ({"pipeloom": root} | root.commands).items()
    }


def _of_flag(parameter):
    if parameter.param_type_name == "argument":
        return ["an argument", *(["several arguments"] if parameter.nargs != 1 else [])]
    value = "" if parameter.is_flag else " VALUE"
    names = [name + value for name in (*parameter.opts, *parameter.secondary_opts)]
    return names + ([f"{names[0]}, repeated"] if parameter.multiple else [])


def json_keys(value, path=""):
    """Yield the path of every key, and the type of each value that is not null."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from json_keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from json_keys(inner, f"{path}[]")
    elif value is not None:
        yield f"{path}: {'float' if type(value) is int else type(value).__name__}"


def flags_of(keys):
    return [word for key, value in keys.items() for word in (f"--{key.replace('_', '-')}", value)]


def printed(folder, *words):
    """Return what a command prints under `--json`."""
    with command(folder, *words, "--json") as running:
        assert running.wait() in (0, 2), running.err
    return json.loads(running.out)


def command_output(folder):
    """Training's own keys are held by the recorded runs, which train anyway."""
    plan = folder / "plan.json"
    commands = {
        "simulate": ["simulate", *flags_of(_TOO_LARGE)],
        "simulate Auto": ["simulate", *flags_of(_AUTO)],
        "simulate inference": ["simulate", *flags_of(_INFERENCE)],
        "compare": ["compare", *flags_of(_MODEL | {"micro_batches": 3})],
        "search": ["search", *flags_of(_SEARCH), "--gpus", 2],
        "plan": ["plan", *flags_of(_MODEL), "-o", plan],
        "check": ["check", plan],
        "export": ["export", plan, "--to", "megatron"],
        "overlap": ["overlap", *flags_of(_MODEL)],
        "analyze": ["analyze", SAMPLE_RUN],
        "generate": ["generate", "--model", "tiny", "--prompt", "a", "--max-new-tokens", 2],
        "run --eval": ["run", *flags_of(_TINY), "--eval", "--steps", 1, "--no-profile"],
        "a refusal": ["simulate", "--pp", 0],
    }
    return {name: _facts(json_keys(printed(folder, *words))) for name, words in commands.items()}


def routes(client):
    """Return each route's parameters, body and replies, as its OpenAPI document has them."""
    document = client.get("/openapi.json").json()
    schemas, found = document["components"]["schemas"], {}
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            parameters = route.get("parameters", [])
            offers = [f"{each['in']} {each['name']}" for each in parameters]
            requires = [each["name"] for each in parameters if each.get("required")]
            for media, body in route.get("requestBody", {}).get("content", {}).items():
                offers += [f"body {media}", *_properties(body.get("schema"), schemas, "body")]
                requires += _resolved(body.get("schema", {}), schemas).get("required", [])
            for status, reply in route["responses"].items():
                for media, body in reply.get("content", {}).items() if status < "3" else ():
                    offers.append(f"{status} {media}")
                    offers += _properties(body.get("schema"), schemas, status)
            found[f"{method.upper()} {path}"] = _facts(offers, requires)
    return found


def _resolved(schema, schemas):
    return schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _properties(schema, schemas, path):
    schema = _resolved(schema or {}, schemas)
    for member in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _properties(member, schemas, path)
    if "items" in schema:
        yield from _properties(schema["items"], schemas, f"{path}[]")
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        if key != "scenario":  # Its keys are held once, with the Python interface.
            yield from _properties(inner, schemas, f"{path}.{key}")


def replies(client):
    stored = client.post("/v1/plans", json=_MODEL)
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2}
    config |= {"vocab_size": 11, "n_positions": 8}
    answers = {
        "simulate": client.post("/v1/simulate", json=_TOO_LARGE),
        "timeline": client.post("/v1/timeline", json=_MODEL),
        "from-config": client.post("/v1/models/from-config", json=config),
        "presets": client.get("/v1/presets"),
        "new plan": stored,
        "plan": client.get(f"/v1/plans/{stored.json()['id']}"),
        "plans": client.get("/v1/plans"),
        "a refusal": client.post("/v1/simulate", json={"pp": 0}),
    }
    return {
        name: _facts([f"status {reply.status_code}", *json_keys(reply.json())])
        for name, reply in answers.items()
    }
