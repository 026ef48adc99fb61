"""A user's stage under `torch.compile`, whether the plan or the user asked for it."""

from collections.abc import Callable

import torch
from torch import nn

from pipeloom.executor.base import compilation
from pipeloom.executor.base.trees import Tree
from pipeloom.executor.parallel.fsdp.marks import gathered_form

# All stages share torch's limit on graphs, which a few stages, modes and shapes would reach.
_MOST_GRAPHS = 64


def compile_stage(stage: nn.Module, device: torch.device) -> Callable[..., Tree]:
    """The module itself stays as it is, and so do its state dict's names."""
    compilation.check_compiler(device)

    def call(*args: object, **kwargs: object) -> Tree:
        return stage(*args, **kwargs)

    limit = torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS)
    compiled: Callable[..., Tree] = limit(torch.compile(call, backend=compilation.BACKEND))
    return compiled


def has_compiled_parts(stage: nn.Module) -> bool:
    return any(
        module._compiled_call_impl is not None or "_orig_mod" in module._modules
        for module in stage.modules()
    )


def hiding_wider_grads(
    stage: nn.Module, call: Callable[..., Tree], /, *args: object, **kwargs: object
) -> Tree:
    """Dynamo gives up on a 16-bit parameter whose `.grad` is fp32, so it must not see that."""
    hidden = [
        (parameter, grad)
        for parameter in map(gathered_form, stage.parameters())
        if (grad := parameter.grad) is not None and grad.dtype != parameter.dtype
    ]
    for parameter, _ in hidden:
        parameter.grad = None
    try:
        return call(*args, **kwargs)
    finally:
        for parameter, grad in hidden:
            parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)
