"""A step's gradients, from its first backward to the sums that it adds to `.grad`.

Earlier gradients are set aside meanwhile, so that no sum or factor of this step touches them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.local import as_grad, take_grad, unshare_grad
from pipeloom.executor.runtime.gradients.outside import OutsideLeaves
from pipeloom.executor.runtime.gradients.stage_parameters import StageParameters
from pipeloom.simulator.spec.scenario import GradDType


class StepGradients:
    def __init__(
        self, parameters: StageParameters, outside: OutsideLeaves, dtype: GradDType
    ) -> None:
        self._narrows = dtype == "bf16"
        self.sums: dict[Tensor, Tensor] = {}
        self._parameters, self._outside = parameters, outside
        self._without_grad: dict[int, list[nn.Parameter]] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """If the step fails, `.grad` is left as it was."""
        earlier = [(parameter, parameter.grad) for parameter in self._parameters.replicas]
        for parameter, _ in earlier:
            parameter.grad = None
        # Optimizers take no 16-bit gradient for an fp32 weight, so it is widened after the step.
        narrowed = self._parameters.with_fp32_grads() if self._narrows else []
        for parameter in narrowed:
            parameter.grad_dtype = torch.bfloat16
        self._outside.begin_step()
        self._without_grad = dict(self._parameters.by_stage)
        sums: dict[Tensor, Tensor] = {}
        try:
            yield
            sums = self.sums
        finally:
            self.sums = {}
            for parameter in narrowed:
                parameter.grad = None
                parameter.grad_dtype = torch.float32
                if parameter in sums:
                    sums[parameter] = sums[parameter].float()
            for leaf, grad in chain(earlier, self._outside.end_step()):
                if (added := sums.pop(leaf, None)) is not None:
                    added = as_grad(leaf, added)
                    grad = added if grad is None else _added_up(grad, added)
                leaf.grad = grad

    def unshare_new_grads(self, stage: int) -> None:
        if unchecked := self._without_grad[stage]:
            self._without_grad[stage] = [p for p in unchecked if not unshare_grad(p)]
        if self._outside.without_grad:
            self._outside.unshare_new_grads()

    def take_unreplicated(self) -> None:
        """After the last backward, take the gradients that no bucket will."""
        for stage in self._without_grad:  # The graph behind the batch may have reached some.
            self.unshare_new_grads(stage)
        for parameter, replicas in self._parameters.replicas.items():
            if replicas.size == 1 and (grad := take_grad(parameter)) is not None:
                self.sums[parameter] = grad

    def scale(self, factor: Tensor) -> None:
        if factor.is_cpu and factor == 1:  # On a GPU, asking would be a wait.
            return
        for device, dtype in {(grad.device, grad.dtype) for grad in self.sums.values()}:
            alike = [g for g in self.sums.values() if (g.device, g.dtype) == (device, dtype)]
            if dtype.itemsize > 2:
                torch._foreach_mul_(alike, factor.to(device, dtype))
            else:  # The factor itself may be out of a 16-bit type's range.
                for grad in alike:
                    grad.copy_(grad.float() * factor.to(device))


def _added_up(earlier: Tensor, added: Tensor) -> Tensor:
    """A dense tensor cannot be added to a sparse one."""
    return added.add_(earlier) if earlier.is_sparse else earlier.add_(added)
