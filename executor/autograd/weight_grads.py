"""Weight gradients that can wait for the W job.

A layer that has a `weight_grads` attribute hands its weight gradient to that object from inside its
own backward. The pipeline gives all of its layers one such object, and says for each job whether
the work runs at once or is kept. The choice is plain state, not thread-local, and is read at
backward time: autograd has its own thread on CUDA, and recomputation runs forwards in a backward.

Such a gradient bypasses autograd. Wherever that could show, `takes` says no, and the layer returns
the gradient to autograd as a plain layer does.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.accumulation import add_product
from pipeloom.executor.autograd.state import Accumulator, Edge, is_needed, node_of, running_edges
from pipeloom.executor.base.copies import lazy_copy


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
        self._accumulators: dict[int, Accumulator] = {}  # By the parameter's id.

    def __reduce__(self) -> tuple[type["WeightGrads"], tuple[()]]:
        """A copied or unpickled layer belongs to no pipeline."""
        return WeightGrads, ()

    def end_step(self) -> None:
        """A node that outlived its step would tie the next one to this one's CUDA stream."""
        self._accumulators.clear()

    def takes(self, *parameters: Tensor | None) -> bool:
        """Inside a layer's backward, say whether its gradients may go straight to `.grad`."""
        if not self.in_step or torch.is_grad_enabled():  # Enabled means `create_graph`.
            return False
        edges = running_edges()
        for own in parameters:
            if own is not None and own.requires_grad and not self._takes(own, edges):
                return False
        return True

    def defers(self, *parameters: Tensor | None) -> bool:
        """Inside a layer's backward, say whether its gradients will wait for W."""
        return self.kept is not None and self.takes(*parameters)

    def keep(self, tensor: Tensor) -> Tensor:
        """Return what submitted work holds of a tensor: no graph, and no later change in place."""
        return tensor.detach() if self.kept is None else lazy_copy(tensor)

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

        That is nothing if the gradients go straight to `.grad`.
        """
        if self.takes(weight, bias):
            work = partial(
                add_linear_grads, weight, bias, self.keep(inputs), self.keep(grad_output)
            )
            self.submit(work, *((weight,) if bias is None else (weight, bias)))
            return None, None
        inputs, grad_output = _as_rows(inputs), _as_rows(grad_output)
        return (
            _weight_grad(inputs, grad_output) if is_needed(weight) else None,
            grad_output.sum(0) if bias is not None and is_needed(bias) else None,
        )

    def run(self, deferred: Deferred) -> None:
        deferred.work()
        if self.on_added is not None:
            for parameter in deferred.parameters:
                self.on_added(parameter)

    def _takes(self, parameter: Tensor, edges: tuple[Edge, ...]) -> bool:
        if type(parameter) is not nn.Parameter or parameter._backward_hooks:
            return False
        if (hooks := parameter._post_accumulate_grad_hooks) and not all(
            isinstance(hook, OwnHook) or hook == self.on_added for hook in hooks.values()
        ):
            return False
        accumulator = self._accumulators.get(id(parameter))
        if accumulator is None or accumulator.edge not in edges:
            if (node := node_of(parameter, edges)) is None:
                return False
            accumulator = self._accumulators[id(parameter)] = Accumulator(node)
        return accumulator.only_adds()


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
        if total is None and grad_dtype(weight) == grad_output.dtype:
            weight.grad = _weight_grad(inputs, grad_output)
        else:
            if total is None:
                total = weight.grad = torch.zeros_like(weight, dtype=grad_dtype(weight))
            elif total.is_sparse:  # From an embedding that shares the weight.
                total = weight.grad = total.to_dense()
            if inputs.dtype is not grad_output.dtype:
                inputs = inputs.to(grad_output.dtype)
            add_product(total, grad_output.t(), inputs)
    if bias is not None and bias.requires_grad:
        add_grad(bias, grad_output.sum(0, dtype=grad_dtype(bias)))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.size(-1))


def _weight_grad(inputs: Tensor, grad_output: Tensor) -> Tensor:
    return grad_output.t().mm(inputs.to(grad_output.dtype))
