"""A header goes ahead of a message in strict mode, with its identity and its layout, as JSON."""

import json
from typing import Any

import torch
from torch import Tensor

from pipeloom.executor.transport.links import Link
from pipeloom.executor.trees import Layout, TensorSpec
from pipeloom.simulator.errors import InputError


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
    return identity, _from_json(*layout)


def _to_json(layout: Layout) -> tuple[str, Any]:
    match layout:
        case TensorSpec(shape, dtype, requires_grad):
            return "tensor", (shape, str(dtype).removeprefix("torch."), requires_grad)
        case tuple() | list():
            return type(layout).__name__, [_to_json(branch) for branch in layout]
        case dict():
            return "dict", [(key, _to_json(branch)) for key, branch in layout.items()]
        case None | int() | float() | str():
            return "constant", layout
    raise InputError(
        f"a {type(layout).__name__} cannot pass between ranks. A stage may return tensors, None, "
        "numbers and strings, and tuples, lists and dicts of them."
    )


def _from_json(kind: str, content: Any) -> Layout:
    if kind == "tensor":
        shape, dtype, requires_grad = content
        return TensorSpec(tuple(shape), getattr(torch, dtype), requires_grad)
    if kind == "dict":
        return {key: _from_json(*branch) for key, branch in content}
    if kind == "constant":
        return content
    branches = [_from_json(*branch) for branch in content]
    return branches if kind == "list" else tuple(branches)
