"""Applies a plan's settings to a stage's module, or refuses them by name.

The built-in model applies its own, and says so with the attribute `recomputes`.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pipeloom.executor.passes.deferring_linear import defer_linear_layers
from pipeloom.executor.passes.loss import LossFunction
from pipeloom.executor.trees import Tree
from pipeloom.executor.weight_grads import WeightGrads
from pipeloom.simulator.errors import InputError
from pipeloom.simulator.plan import Plan
from pipeloom.simulator.setup import Setup
from pipeloom.simulator.wording import setting

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StageRunner:
    """Calls one stage's module."""

    def __init__(
        self,
        plan: Plan,
        index: int,
        module: nn.Module,
        device: torch.device,
        weight_grads: WeightGrads,
    ) -> None:
        self.module = module
        self.micro_batch: int | None = None  # Set while the module computes.
        # Learnt in strict steps, which always copy: see `Tape.needed_copies`.
        self.needs_copies = False
        self._autocast: Callable[[], torch.autocast] | None = None
        self._built_in = hasattr(module, "recomputes")
        self._recomputes = plan.setup.recompute == "full"
        self._signature = inspect.signature(module.forward)
        self._spreads: dict[object, bool] = {}
        if not self._built_in:
            _refuse_unusable(plan.setup)
            if dtype := _autocast_type(plan.setup, index, module):
                self._autocast = partial(torch.autocast, device.type, dtype)
            jobs = plan.jobs[plan.stages[index].rank]
            if any(job.stage == index and job.kind == "I" for job in jobs):
                defer_linear_layers(module)
        for layer in module.modules():
            if isinstance(getattr(layer, "weight_grads", None), WeightGrads):
                vars(layer)["weight_grads"] = weight_grads
        for parameter in module.parameters():
            if parameter.dtype in _HALVES.values():
                _keep_fp32_grad(parameter)

    def forward(
        self, inputs: Tree, micro_batch: int, loss_fn: LossFunction | None, targets: Tree
    ) -> Tree:
        """Return the module's output, or with `loss_fn` what that makes of it."""
        if self._autocast is None:
            return self._forward(inputs, micro_batch, loss_fn, targets)
        with self._autocast():
            return self._forward(inputs, micro_batch, loss_fn, targets)

    def _forward(
        self, inputs: Tree, micro_batch: int, loss_fn: LossFunction | None, targets: Tree
    ) -> Tree:
        if self._built_in:
            output = self.module(inputs, micro_batch=micro_batch)
        elif self._recomputes and torch.is_grad_enabled():
            output = checkpoint(self._call, inputs, micro_batch, use_reentrant=False)
        else:
            output = self._call(inputs, micro_batch)
        return output if loss_fn is None else loss_fn(output, targets)

    def _call(self, inputs: Tree, micro_batch: int) -> Tree:
        self.micro_batch = micro_batch
        try:
            if isinstance(inputs, (tuple, list)) and self._takes(len(inputs), *inputs):
                return self.module(*inputs)
            if isinstance(inputs, dict) and self._takes(tuple(inputs), **inputs):
                return self.module(**inputs)
            return self.module(inputs)
        finally:
            self.micro_batch = None

    def _takes(self, form: object, /, *args: object, **kwargs: object) -> bool:
        """Return whether `forward` takes a boundary's parts one by one, and not as one argument."""
        if form not in self._spreads:
            try:
                self._signature.bind(*args, **kwargs)
                self._spreads[form] = True
            except TypeError:
                self._spreads[form] = False
        return self._spreads[form]


@contextmanager
def deferring(runners: Iterable[StageRunner]) -> Iterator[None]:
    """Let the stages' linear layers defer their weight gradients, for one step."""
    yield


@contextmanager
def in_eval_mode(stages: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards each module has its own mode again, which may differ from its stage's."""
    stages = list(stages)
    modes = {module: module.training for stage in stages for module in stage.modules()}
    try:
        for stage in stages:
            stage.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _refuse_unusable(setup: Setup) -> None:
    for key, refused, instead in (
        ("recompute", ("selective",), "full or none"),
        ("tp_overlap", ("paddle", "best"), "weight_grad or none"),
    ):
        if (value := getattr(setup, key)) in refused:
            raise InputError(
                f"{setting(key, value)} needs the built-in model. With your own stages, use "
                f"{instead}.",
                key,
            )


def _autocast_type(setup: Setup, index: int, module: nn.Module) -> torch.dtype | None:
    """A device's default type is for pricing. Only a type that the user chose is applied."""
    if not setup.dtype_given:
        return None
    wanted = _HALVES.get(setup.dtype)
    for name, parameter in module.named_parameters():
        if parameter.dtype in _HALVES.values() and parameter.dtype != wanted:
            raise InputError(
                f"the plan has dtype: {setup.dtype}, but stage {index}'s {name} is "
                f"{parameter.dtype}. Build the stage in fp32, or change dtype.",
                "dtype",
            )
    return wanted


def _keep_fp32_grad(parameter: nn.Parameter) -> None:
    earlier, parameter.grad = parameter.grad, None
    parameter.grad_dtype = torch.float32
    parameter.grad = None if earlier is None else earlier.float()
