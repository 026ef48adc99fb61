"""Where one stage's autograd graph ends and the next one's begins.

Neither end holds on to the activation itself, so its data goes as soon as the transport and the
stage's own layers are done with it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pipeloom.executor.trees import TensorSpec, Tree, map_leaves
from pipeloom.simulator.errors import InputError


class Tape:
    """What one forward leaves for its backward."""

    def __init__(self) -> None:
        self.grad_layout: list[TensorSpec] = []  # Of the gradients that the backward receives.
        self._edges: list[GradientEdge] = []
        self._seeds: list[Tensor] | None = None
        self._inlets: list[_Inlet] = []

    def enter(self, received: Tree, anchor: Tensor) -> Tree:
        """Return the stage's input. `anchor` is any leaf that requires a gradient."""

        def track(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            self._inlets.append(_Inlet(tensor))
            tracked: Tensor = _Enter.apply(anchor, [tensor], self._inlets[-1])
            return tracked

        return map_leaves(Tensor, track, received)

    def leave(self, output: Tree) -> Tree:
        """Return the stage's output, cut from its graph but still saying what needs a gradient."""

        def cut(tensor: Tensor) -> Tensor:
            if hasattr(tensor, "placements"):
                raise InputError("a DTensor cannot pass between stages. Return its to_local().")
            if not tensor.requires_grad:
                return tensor
            self._edges.append(get_gradient_edge(tensor))
            self.grad_layout.append(TensorSpec(tuple(tensor.shape), tensor.dtype))
            return tensor.detach().requires_grad_()

        return map_leaves(Tensor, cut, output)

    def end_in_loss(self, loss: Tensor, seed: Tensor) -> None:
        self._seeds = [seed]
        if loss.requires_grad:
            self._edges.append(get_gradient_edge(loss))

    @property
    def has_backward(self) -> bool:
        return bool(self._edges)

    def backward(self, grads: Sequence[Tensor] | None) -> list[Tensor]:
        """Return the gradients of the inputs that need one."""
        if self._edges:
            torch.autograd.backward(self._edges, self._seeds or grads)
        return [inlet.take() for inlet in self._inlets]


class _Inlet:
    """Collects the gradient of one input."""

    def __init__(self, tensor: Tensor) -> None:
        self.grad: Tensor | None = None
        self._like = tensor.shape, tensor.dtype, tensor.device

    def take(self) -> Tensor:
        grad, self.grad = self.grad, None
        if grad is not None:
            return grad
        shape, dtype, device = self._like  # The stage did not use it, but its sender waits.
        return torch.zeros(shape, dtype=dtype, device=device)


class _Enter(torch.autograd.Function):
    """A leaf would pin the input's data, and forbid a first layer that works in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, untracked: list[Tensor], inlet: _Inlet) -> Tensor:
        ctx.inlet = inlet
        return untracked[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        inlet = ctx.inlet
        inlet.grad = grad if inlet.grad is None else inlet.grad + grad
        return None, None, None
