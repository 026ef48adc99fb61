"""Asks autograd, from inside a layer's backward, what it would do with a parameter's gradient."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_HOOKS = "pipeloom_hooks"


def accumulator_of(parameter: Tensor) -> Any:
    """Return the AccumulateGrad node that the running node feeds, or None if it feeds none."""
    running = torch._C._current_autograd_node()
    for node, _ in () if running is None else running.next_functions:
        if getattr(node, "variable", None) is parameter:
            return node
    return None


def will_accumulate(node: Any) -> bool:
    """False under `autograd.grad`, and under a `backward(inputs=)` that leaves the node out."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # How torch says that `autograd.grad` returns this gradient.
        return False


def is_needed(parameter: Tensor) -> bool:
    """Return whether the running backward has any use for the gradient."""
    if not parameter.requires_grad:
        return False
    try:
        node = accumulator_of(parameter)
        return node is None or torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True


def has_hooks(node: Any) -> bool:
    """Return whether a node has hooks, such as those that Megatron and Horovod register."""
    notes = node.metadata
    if _HOOKS not in notes:
        notes[_HOOKS] = _hooks(node.register_prehook), _hooks(node.register_hook)
    return any(notes[_HOOKS])


def _hooks(register: Any) -> Mapping[int, object]:
    """A node shows its live table of hooks only through the handle of a new one."""
    with register(lambda *_: None) as handle:
        table: Mapping[int, object] = handle.hooks_dict_ref()
    return table
