"""Strict mode sends a JSON header before each message, with its identity, shapes and structure.

Classes are sent by name. The receiver looks among those already loaded, and imports nothing.
"""

import json
import sys
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeloom.executor.base.trees import Layout, Node, TensorSpec, is_container
from pipeloom.executor.comm.transport.links import Link
from pipeloom.simulator.base.errors import InputError

_DEFAULT_FACTORIES = (int, float, str, set)  # Of a defaultdict, besides containers.


def header_tensors(identity: str, layout: Layout) -> list[Tensor]:
    """Return the header's length and its text, to be sent in that order."""
    text = bytearray(json.dumps([identity, _to_json(layout)]), "ascii")
    return [torch.tensor([len(text)]), torch.frombuffer(text, dtype=torch.uint8)]


def receive_header(link: Link) -> tuple[str, Layout]:
    length = torch.tensor([0])
    link.receive(length).wait()
    text = bytearray(*length.tolist())
    link.receive(torch.frombuffer(text, dtype=torch.uint8)).wait()
    identity, layout = json.loads(text)
    return identity, _from_json(layout)


def _to_json(value: Layout) -> Any:
    """Return a constant as it is, and anything else as a list that starts with a tag."""
    match value:
        case Node(kind, context, children):
            return ["node", *map(_to_json, (kind, context, *children))]
        case TensorSpec(shape, dtype, requires_grad):
            return ["tensor", shape, _to_json(dtype), requires_grad]
        case type() if _may_be_named(value):
            return ["class", value.__module__, value.__qualname__]
        case Enum():
            return ["enum", _to_json(type(value)), _to_json(value.value)]
        case np.number() | np.bool_() if not np.iscomplexobj(value):
            return ["numpy", value.dtype.name, value.item()]
        case torch.dtype() | torch.device():
            return [type(value).__name__, str(value).removeprefix("torch.")]
        case tuple() | list() | dict() if type(value) in (tuple, list, dict, torch.Size):
            parts = value.items() if isinstance(value, dict) else value
            return [type(value).__name__, *map(_to_json, parts)]
        case None | int() | float() | str():
            return value
    raise InputError(
        f"a {type(value).__name__} cannot pass between ranks. A stage may return tensors, None, "
        "numbers and strings, and tuples, lists, dicts, dataclasses and pytree nodes of them."
    )


def _from_json(value: Any) -> Layout:
    match value:
        case ["node", kind, context, *children]:
            return Node(_from_json(kind), _from_json(context), [*map(_from_json, children)])
        case ["tensor", shape, dtype, requires_grad]:
            return TensorSpec(tuple(shape), _from_json(dtype), requires_grad)
        case ["class", module, name]:
            return _loaded_class(module, name)
        case ["enum", kind, member]:
            return _from_json(kind)(_from_json(member))
        case ["numpy", dtype, number]:
            return np.dtype(dtype).type(number)
        case ["dtype", name]:
            return vars(torch)[name]
        case ["device", name]:
            return torch.device(name)
        case [tag, *parts]:
            kinds = {"tuple": tuple, "list": list, "dict": dict, "Size": torch.Size}
            return kinds[tag]([*map(_from_json, parts)])
    return value


def _may_be_named(kind: type) -> bool:
    return is_container(kind) or issubclass(kind, Enum) or kind in _DEFAULT_FACTORIES


def _loaded_class(module: str, name: str) -> type:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not isinstance(found, type):
        found = _nested_class(module, name)
    if found is None or not _may_be_named(found):
        raise InputError(
            f"a stage returned a {module}.{name}, which is no container class that the next "
            "stage's rank knows. Define or import it on every rank."
        )
    return found


def _nested_class(module: str, name: str) -> type | None:
    """Find a class that was defined inside a function or a class. Of several, take the newest."""
    found, unvisited = None, [object]
    for kind in unvisited:
        if kind.__qualname__ == name and kind.__module__ == module:
            found = kind
        # Through its first base alone, so that each class comes up once.
        unvisited += (own for own in type.__subclasses__(kind) if own.__bases__[0] is kind)
    return found
