"""Finds the leaf tensors that a backward can give a gradient."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
# A loss may also hold a log or a data set, and is searched in every step.
_DEEPEST, _MOST_ITEMS = 4, 256


def leaves_behind(tensors: Iterable[Tensor], stops: Iterable[Tensor] = ()) -> list[Tensor]:
    """Walk the tensors' autograd graph, but not behind `stops`. Equal graphs give one order."""
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    found = [tensor for tensor in tensors if tensor.is_leaf]
    seen = {None, *(stop.grad_fn for stop in stops)}
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if type(node) is _ACCUMULATE_GRAD:
            found.append(node.variable)
        else:
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def leaves_held_by(holder: object, name: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yield the trainable leaves that a callable refers to, each with the path that leads to it.

    No graph shows a weight that only a nested backward reaches, or that a replica did not use.
    """
    if isinstance(holder, Tensor):
        if holder.requires_grad and holder.is_leaf:
            yield name, holder
    elif depth < _DEEPEST:
        for key, part in _parts(holder, is_root=depth == 0):
            yield from leaves_held_by(part, f"{name}.{key}", depth + 1)


def _parts(holder: object, is_root: bool) -> Iterable[tuple[object, object]]:
    if isinstance(holder, nn.Module):
        own = ((key, value) for key, value in vars(holder).items() if isinstance(value, Tensor))
        return [*holder.named_parameters(), *own]
    if isinstance(holder, partial):
        return [("func", holder.func), *enumerate(holder.args), *holder.keywords.items()]
    if inspect.ismethod(holder):
        return [*_parts(holder.__self__, is_root=True), *_variables(holder.__func__)]
    if inspect.isfunction(holder):
        return _variables(holder)
    if isinstance(holder, Mapping):
        return islice(holder.items(), _MOST_ITEMS)
    if isinstance(holder, list | tuple):
        return enumerate(holder[:_MOST_ITEMS])
    return getattr(holder, "__dict__", {}).items() if is_root else ()


def _variables(function: Any) -> Iterator[tuple[object, object]]:
    """Yield a function's closure, its defaults and the globals that it names, except torch's."""
    if not inspect.isfunction(function) or str(function.__module__).startswith("torch."):
        return
    code, scope = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    yield from ((name, scope[name]) for name in code.co_names if name in scope)
