"""Weight gradients that can wait for the W job.

A layer that has a `weight_grads` attribute hands its weight gradient to that object from inside its
own backward. The pipeline gives all of its layers one such object, and says for each job whether
the work runs at once or is kept. The choice is plain state, not thread-local, and is read at
backward time: autograd has its own thread on CUDA, and recomputation runs forwards in a backward.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class Deferred(NamedTuple):
    work: Callable[[], None]  # Adds to the `.grad` of `parameters`.
    parameters: tuple[Tensor, ...]


class OwnHook(partial[None]):
    """Wraps a post-accumulate hook of the pipeline's own, which a direct gradient may bypass."""


class WeightGrads:
    def __init__(self) -> None:
        self.in_step = False  # True while a pipeline runs a B, I or W job.
        self.kept: list[Deferred] | None = None  # A list while an I job runs.
        self.on_added: Callable[[Tensor], None] | None = None

    def submit(self, work: Callable[[], None], *parameters: Tensor) -> None:
        """Have `work` add to the parameters' `.grad`: now, or in the W job if this is an I job."""
        if self.kept is None:
            self.run(Deferred(work, parameters))
        else:
            self.kept.append(Deferred(work, parameters))

    def linear(
        self, weight: Tensor, bias: Tensor | None, inputs: Tensor, grad_output: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return what the backward of `inputs @ weight.T + bias` returns for weight and bias.

        In a pipeline's step that is nothing, since the gradients go straight to `.grad`.
        """
        if self.in_step:
            # Detached, so that what waits for W keeps no graph alive.
            work = partial(add_linear_grads, weight, bias, inputs.detach(), grad_output)
            self.submit(work, *((weight,) if bias is None else (weight, bias)))
            return None, None
        inputs, grad_output = _as_rows(inputs), _as_rows(grad_output)
        return (
            _weight_grad(inputs, grad_output) if weight.requires_grad else None,
            grad_output.sum(0) if bias is not None and bias.requires_grad else None,
        )

    def run(self, deferred: Deferred) -> None:
        deferred.work()
        if self.on_added is not None:
            for parameter in deferred.parameters:
                self.on_added(parameter)


def grad_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def add_grad(parameter: Tensor, grad: Tensor) -> None:
    """Add to `.grad`, which may take `grad` over."""
    if (total := parameter.grad) is None:
        parameter.grad = grad.to(grad_dtype(parameter))
    else:
        total.add_(grad)


def add_linear_grads(
    weight: Tensor, bias: Tensor | None, inputs: Tensor, grad_output: Tensor
) -> None:
    """Add a linear layer's gradients to those of its parameters that are not frozen."""
    inputs, grad_output = _as_rows(inputs), _as_rows(grad_output)
    if weight.requires_grad:
        total = weight.grad
        if total is not None and total.dtype == grad_output.dtype == inputs.dtype:
            total.addmm_(grad_output.t(), inputs)  # Saves a temporary and a pass over it.
        else:
            add_grad(weight, _weight_grad(inputs, grad_output))
    if bias is not None and bias.requires_grad:
        add_grad(bias, grad_output.sum(0, dtype=grad_dtype(bias)))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.size(-1))


def _weight_grad(inputs: Tensor, grad_output: Tensor) -> Tensor:
    return grad_output.t().mm(inputs.to(grad_output.dtype))
