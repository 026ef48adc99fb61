"""Where one stage's autograd graph ends and the next one's begins.

Neither end holds on to the activation itself, so its data goes as soon as the transport and the
stage's own layers are done with it.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pipeloom.executor.base.trees import Layout, TensorSpec, Tree, leaves, map_leaves
from pipeloom.simulator.base.errors import InputError


class StageGraph:
    """The ends of one forward's autograd graph, kept for its backward."""

    def __init__(self) -> None:
        self.input_leaves: list[Tensor] = []
        self._copies: list[Any] = []  # Tensors. Their type leaves out `_use_count`.
        self._edges: list[GradientEdge] = []
        self._grad_specs: list[TensorSpec] = []
        self._seed: Tensor | None = None

    def enter(self, received: Tree, copies: bool) -> Tree:
        """Return the stage's input. See `needed_copies`."""
        return map_leaves(Tensor, self._copy if copies else self._track, received)

    def needed_copies(self) -> bool:
        """After the forward, say whether the stage changed a copy, or did not keep it.

        Given a leaf in place of its copy, no layer could work in place, and the data would stay
        until the backward. Most stages only read their input and save it, so they need no copy.
        """
        copies, self._copies = self._copies, []
        return any(copy._version or copy._use_count() == 1 for copy in copies)

    def end_in(self, output: Tree) -> None:
        for tensor in leaves(Tensor, output):
            if hasattr(tensor, "placements"):
                raise InputError("a DTensor cannot pass between stages. Return its to_local().")
            if tensor.requires_grad:
                self._edges.append(get_gradient_edge(tensor))
                self._grad_specs.append(TensorSpec(tensor.shape, tensor.dtype))

    def end_in_loss(self, loss: Tensor, seed: Tensor) -> None:
        self._seed = seed
        if loss.requires_grad:
            self._edges.append(get_gradient_edge(loss))

    @property
    def has_backward(self) -> bool:
        return bool(self._edges)

    @property
    def grad_layout(self) -> Layout:
        """Of the gradients that the backward receives: one for each output that needs one."""
        return as_tree(self._grad_specs)

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Take and return a gradient for each tensor that needs one, or None if it got none."""
        edges, seeds = self._edges, grads if self._seed is None else [self._seed]
        for seed in seeds:
            if seed is None:
                edges = [edge for edge, own in zip(edges, seeds) if own is not None]
                seeds = [own for own in seeds if own is not None]
                break
        if edges:
            # `torch.autograd.backward` would first repeat, in Python, the engine's own checks.
            Variable._execution_engine.run_backward(
                tuple(edges),
                tuple(seeds),
                keep_graph=False,
                create_graph=False,
                inputs=(),
                allow_unreachable=True,
                accumulate_grad=True,
            )
        return [*map(_take_grad, self.input_leaves)]

    def _track(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self.input_leaves.append(tensor.detach().requires_grad_())
        return self.input_leaves[-1]

    def _copy(self, tensor: Tensor) -> Tensor:
        """The leaf gives up its data, and only takes the gradient."""
        if not tensor.requires_grad:
            return tensor
        leaf = self._track(tensor)
        copy = leaf.clone()
        self._copies.append(copy)
        leaf.data = _zeros(tensor.shape, tensor.dtype, tensor.device)
        return copy


@lru_cache(maxsize=64)
def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Takes one element of memory, whatever the shape."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _take_grad(leaf: Tensor) -> Tensor | None:
    grad, leaf.grad = leaf.grad, None
    return grad


def as_tree(parts: list[Any]) -> Tree:
    return parts[0] if len(parts) == 1 else parts
