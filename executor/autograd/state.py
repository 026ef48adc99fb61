"""Asks autograd, from inside a layer's backward, what it would do with a parameter's gradient."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Edge = tuple[Any, int]  # A node, and which of its inputs.


class Accumulator:
    """A parameter's AccumulateGrad node, with its hooks, such as those of Megatron or Horovod."""

    def __init__(self, node: Any) -> None:
        self.edge: Edge = node, 0
        self._before, self._after = _hooks(node.register_prehook), _hooks(node.register_hook)

    def only_adds(self) -> bool:
        """False with hooks, under `autograd.grad`, or if `backward(inputs=)` leaves it out."""
        if self._before or self._after:
            return False
        try:
            return torch._C._will_engine_execute_node(self.edge[0])
        except RuntimeError:  # How torch says that `autograd.grad` returns this gradient.
            return False


def running_edges() -> tuple[Edge, ...]:
    """Return where the running node's gradients go."""
    running = torch._C._current_autograd_node()
    return () if running is None else running.next_functions


def node_of(parameter: Tensor, edges: tuple[Edge, ...]) -> Any:
    return next((node for node, _ in edges if getattr(node, "variable", None) is parameter), None)


def is_needed(parameter: Tensor) -> bool:
    """Return whether the running backward has any use for the gradient."""
    if not parameter.requires_grad:
        return False
    try:
        node = node_of(parameter, running_edges())
        return node is None or torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True


def _hooks(register: Any) -> Mapping[int, object]:
    """A node shows its live table of hooks only through the handle of a new one."""
    with register(lambda *_: None) as handle:
        table: Mapping[int, object] = handle.hooks_dict_ref()
    return table
