"""Has a stage say when its forward or its backward reaches a block."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.function import Function
from pipeloom.executor.base.trees import Tree, leaves, with_leaves


class Listener(Protocol):
    """Each method takes a stage's index, and that of one of its blocks."""

    def before_forward(self, stage: int, block: int) -> None: ...

    def after_forward(self, stage: int, block: int) -> None: ...

    def before_backward(self, stage: int, block: int) -> None: ...


def watch_blocks(
    index: int, stage: nn.Module, blocks: Sequence[Sequence[nn.Module]], listener: Listener
) -> None:
    """The hooks are closures, since a deep copy of the stage would copy a bound method's object."""

    def starts_block(block: int, state: Sequence[Tensor]) -> None:
        listener.before_forward(index, block)
        if block and state[0].requires_grad:  # It is what the block before has made last.
            state[0].register_hook(lambda _: listener.before_backward(index, block - 1))

    if hasattr(stage, "starts_block"):  # The built-in model calls none of its modules.
        vars(stage)["starts_block"] = starts_block
        return
    for block, modules in enumerate(blocks):
        for module in modules:
            _watch(module, index, block, listener)


def _watch(module: nn.Module, index: int, block: int, listener: Listener) -> None:
    def before(*_: object) -> None:
        listener.before_forward(index, block)

    def after(_: nn.Module, __: object, output: Tree) -> Tree:
        output = _announced(output, partial(listener.before_backward, index, block))
        listener.after_forward(index, block)
        return output

    module.register_forward_pre_hook(torch.compiler.disable(before), prepend=True)
    module.register_forward_hook(torch.compiler.disable(after), always_call=True)


def _announced(output: Tree, announce: Callable[[], None]) -> Tree:
    """Return a block's output, whose backward calls `announce` before any of the block's own."""
    given = leaves(Tensor, output)
    # A view of a weight would not outlive its gather.
    tensors = [own.clone() if _is_view_of_weight(own) else own for own in given]
    places = [place for place, own in enumerate(tensors) if own.requires_grad]
    if places and torch.is_grad_enabled():
        for place, own in zip(places, _Announce.apply(announce, *(tensors[at] for at in places))):
            tensors[place] = own
    is_same = all(own is before for own, before in zip(tensors, given))
    return output if is_same else with_leaves(Tensor, output, tensors)


def _is_view_of_weight(tensor: Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


class _Announce(Function):
    """Autograd runs the youngest ready node first. A tensor's hook would miss a later side loss."""

    @staticmethod
    def forward(ctx: Any, announce: Callable[[], None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.announce = announce
        ctx.set_materialize_grads(False)
        return tuple(own.detach() for own in tensors)  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.announce()
        return None, *grads
