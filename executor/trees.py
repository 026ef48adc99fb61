"""A tree is what passes between stages: a tensor, or tuples, lists and dicts that hold tensors.

Its layout is the same tree with a `TensorSpec` in each tensor's place, which is all that a receiver
must know in advance. Any other leaf, such as None or a number, belongs to the layout.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Tree = Any
Layout = Any
Leaf = TypeVar("Leaf")


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tensor.shape, tensor.dtype, tensor.requires_grad)

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)}{' with a gradient' if self.requires_grad else ''}"


def map_leaves(kind: type[Leaf], function: Callable[[Leaf], object], tree: Tree) -> Tree:
    """Return the tree with `function` applied to its leaves of one kind."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, (tuple, list)):
        branches = [map_leaves(kind, function, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    if isinstance(tree, Mapping):
        return {key: map_leaves(kind, function, value) for key, value in tree.items()}
    return tree


def leaves(kind: type[Leaf], tree: Tree) -> list[Leaf]:
    if isinstance(tree, kind):
        return [tree]
    found: list[Leaf] = []
    map_leaves(kind, found.append, tree)
    return found


def with_leaves(kind: type[Leaf], tree: Tree, replacements: Sequence[object]) -> Tree:
    if isinstance(tree, kind):
        return replacements[0]
    remaining = iter(replacements)
    return map_leaves(kind, lambda _: next(remaining), tree)


def layout_of(tree: Tree) -> Layout:
    return map_leaves(Tensor, TensorSpec.of, tree)


def to_device(tree: Tree, device: torch.device) -> Tree:
    """The host does not wait for a copy to a GPU."""
    return map_leaves(Tensor, lambda own: own.to(device, non_blocking=device.type == "cuda"), tree)
