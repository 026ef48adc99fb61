"""Decides whether a stage takes a boundary's parts one by one, or the boundary as one argument."""

import inspect
import re
from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import nn

from pipeloom.executor.base.trees import Tree

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


class CallingConvention:
    def __init__(self, module: nn.Module) -> None:
        self._signature = _inner_signature(module)
        self._spreads: dict[object, bool] = {}

    def takes(self, keyword: str) -> bool:
        """`**kwargs` does not count, since it may well ignore what it is given."""
        later = list(self._signature.parameters.values())[1:]
        named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        return any(each.name == keyword and each.kind in named for each in later)

    def arguments(self, inputs: Tree, keywords: tuple[str, ...] = ()) -> Arguments:
        """The caller adds the arguments that `keywords` name."""
        if type(inputs) is torch.Tensor:  # Asking whether it is a Mapping is slow.
            return (inputs,), {}
        if isinstance(inputs, (tuple, list)):
            form: object = len(inputs)
            parts: Arguments = tuple(inputs), {}
        elif isinstance(inputs, Mapping):
            form, parts = tuple(inputs), ((), inputs)
        else:
            return (inputs,), {}
        if (key := (type(inputs), form, keywords)) not in self._spreads:
            binds = self._binds(parts, keywords)
            self._spreads[key] = binds and not self._asks_for_whole(inputs, keywords)
        return parts if self._spreads[key] else ((inputs,), {})

    def _binds(self, parts: Arguments, keywords: tuple[str, ...]) -> bool:
        try:
            self._signature.bind(*parts[0], **parts[1], **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True

    def _asks_for_whole(self, inputs: Tree, keywords: tuple[str, ...]) -> bool:
        """Where both would fit, the first parameter's annotation or name may settle it."""
        first = next(iter(self._signature.parameters.values()), None)
        if first is None or type(inputs) in (tuple, list, dict):
            return False
        if first.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            return False
        annotation = re.findall(r"\w+", str(first.annotation))
        if type(inputs).__name__ in annotation:
            return self._binds(((inputs,), {}), keywords)
        names = getattr(inputs, "_fields", ())
        return len(names) == 1 and first.name not in names and "Tensor" not in annotation


def _inner_signature(module: nn.Module) -> Signature:
    """Look through wrappers, which take `*args, **kwargs` and hand them to their only child."""
    if isinstance(module, torch.jit.ScriptModule):
        return _scripted_signature(module)
    signature = inspect.signature(module.forward)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    children = list(module.children())
    if kinds != [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD] or len(children) != 1:
        return signature
    (child,) = children
    # One of torch's single layers takes no tuple, so its parent takes the parts for itself.
    is_layer = type(child).__module__.startswith("torch.nn.modules.") and not [*child.children()]
    is_list = isinstance(child, (nn.ModuleList, nn.ModuleDict))
    return signature if is_layer or is_list else _inner_signature(child)


def _scripted_signature(module: Any) -> Signature:
    return Signature(
        [
            Parameter(
                argument.name,
                Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else Parameter.empty,
                annotation=argument.type.annotation_str,
            )
            for argument in module.forward.schema.arguments[1:]
        ]
    )
