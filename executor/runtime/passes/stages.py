"""Applies a plan's settings to a stage's module, or refuses them by name.

The built-in model applies its own, and says so with the attribute `recomputes`. A stage of
`transformers` has `follows_plan`: it casts, compiles and recomputes each of its layers itself.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.weight_grads import WeightGrads
from pipeloom.executor.base.trees import Tree, to_device
from pipeloom.executor.parallel.fsdp.wrapped import fsdp_modules
from pipeloom.executor.runtime.passes.arguments import CallingConvention
from pipeloom.executor.runtime.passes.compiled_stages import (
    compile_stage,
    has_compiled_parts,
    hiding_wider_grads,
)
from pipeloom.executor.runtime.passes.deferred_linear import deferring_linear_layers
from pipeloom.executor.runtime.passes.loss import LossFunction
from pipeloom.executor.runtime.passes.own_settings import recomputed_part, refuse_built_in_settings
from pipeloom.executor.runtime.passes.recomputation import Recomputer
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.setup import Setup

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
        self._index, self._device = index, device
        self.micro_batch: int | None = None  # Set while the module computes.
        # Learnt in strict steps, which always copy: see `StageGraph.needed_copies`.
        self.needs_copies = False
        self._autocast: Callable[[], torch.autocast] | None = None
        self._grad_dtype = _HALVES.get(plan.setup.grad_dtype, torch.float32)
        self._built_in = hasattr(module, "recomputes")
        self._follows_plan = getattr(module, "follows_plan", False) is True
        recomputed = recomputed_part(plan, index)
        if recomputed is None and self._follows_plan:
            recomputed = len(plan.stages[index].layers)
        self._recomputer = Recomputer(module, device) if recomputed is None else None
        self._convention = CallingConvention(module)
        self._callable: Callable[..., Tree] = module
        self.weight_grads = weight_grads
        self.defers_linear_layers = False
        if not self._built_in:
            refuse_built_in_settings(plan.setup)
            if recomputed:
                cast(Any, module).recompute_first(recomputed)
            jobs = plan.jobs[plan.stages[index].rank]
            splits = any(job[:2] == (index, "I") for job in jobs)
            self.defers_linear_layers = splits and not plan.setup.compile
        if not (self._built_in or self._follows_plan):
            if dtype := _autocast_type(plan.setup, index, module):
                self._autocast = partial(torch.autocast, device.type, dtype)
            if plan.setup.compile:
                self._callable = compile_stage(module, device)
            if plan.setup.compile or has_compiled_parts(module):
                self._callable = partial(hiding_wider_grads, module, self._callable)
        self.adopt_parts()

    def adopt_parts(self) -> None:
        """Prepare the module's layers and parameters, at the start and whenever it has new ones."""
        if self._recomputer:
            self._recomputer.forget_parameters()
        # A user's own `fully_shard` reduces as soon as the backward ends, in the weight's type.
        wrapped = {part for wrapper in fsdp_modules(self.module) for part in wrapper.modules()}
        for layer in self.module.modules():
            if layer in wrapped:
                continue
            if isinstance(getattr(layer, "weight_grads", None), WeightGrads):
                vars(layer)["weight_grads"] = self.weight_grads
            for parameter in layer.parameters(recurse=False):
                if parameter.dtype in _HALVES.values():
                    _keep_grad_in(parameter, self._grad_dtype)

    def forward(
        self,
        inputs: Tree,
        micro_batch: int,
        loss_fn: LossFunction | None,
        targets: Tree,
        positions: Tensor | None = None,
    ) -> Tree:
        """Return the module's output, or with `loss_fn` what that makes of it."""
        if self._autocast is None:
            output = self._forward(inputs, micro_batch, positions)
            return output if loss_fn is None else loss_fn(output, targets)
        with self._autocast():
            output = self._forward(inputs, micro_batch, positions)
            return output if loss_fn is None else loss_fn(output, targets)

    def _forward(self, inputs: Tree, micro_batch: int, positions: Tensor | None) -> Tree:
        if self._built_in:
            if positions is None:
                return self.module(inputs, micro_batch=micro_batch)
            return self.module(inputs, micro_batch=micro_batch, positions=positions, packed=True)
        if positions is not None:
            if not self._convention.takes("positions"):
                raise InputError(
                    f"the sequences are packed, but stage {self._index}'s forward takes no "
                    "`positions`, and so cannot keep their samples apart."
                )
            positions = to_device(positions, self._device)
        if self._recomputer and torch.is_grad_enabled():
            return self._recomputer.run(partial(self._call, micro_batch, positions), inputs)
        return self._call(micro_batch, positions, inputs)

    def _call(self, micro_batch: int, positions: Tensor | None, inputs: Tree) -> Tree:
        if positions is None:
            args, kwargs = self._convention.arguments(inputs)
        else:
            args, kwargs = self._convention.arguments(inputs, ("positions",))
            kwargs = {**kwargs, "positions": positions}
        if self._follows_plan:
            kwargs = {**kwargs, "micro_batch": micro_batch}
        outer, self.micro_batch = self.micro_batch, micro_batch  # A forward may cause a replay.
        try:
            return self._callable(*args, **kwargs)
        finally:
            self.micro_batch = outer


@contextmanager
def deferring(runners: Iterable[StageRunner]) -> Iterator[None]:
    """Let the stages' linear layers defer their weight gradients, for one step."""
    with ExitStack() as stack:
        for runner in runners:
            stack.callback(runner.weight_grads.end_step)
            if runner.defers_linear_layers:
                stack.enter_context(deferring_linear_layers(runner.module, runner.weight_grads))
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


def _keep_grad_in(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    earlier, parameter.grad = parameter.grad, None
    parameter.grad_dtype = dtype
    parameter.grad = None if earlier is None else earlier.to(dtype)
