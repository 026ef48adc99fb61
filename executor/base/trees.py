"""A tree is what passes between stages: a tensor, or containers that hold tensors.

The containers are those of torch's pytree, with whatever libraries have registered there, and also
dataclasses, namespaces, and subclasses of tuple, list and Mapping. Each keeps its type.

A tree's layout has a `TensorSpec` in each tensor's place and a `Node` in each container's, which is
all that a receiver must know in advance. Any other leaf, such as a number, belongs to the layout.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import SUPPORTED_NODES, is_namedtuple_class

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


_LEAVES = {TensorSpec, torch.Size, type(None), bool, int, float, str}


@dataclass(frozen=True)
class Node:
    """A container, taken apart. `context` is what else rebuilding it takes, such as its keys."""

    kind: type[Any]
    context: Any
    children: Sequence[Tree]

    @classmethod
    def of(cls, tree: Tree) -> "Node | None":
        """Return None for a leaf."""
        kind = type(tree)
        if kind is Node:
            node: Node = tree
            return node
        if not is_container(kind):
            return None
        if kind in SUPPORTED_NODES:
            children, context = SUPPORTED_NODES[kind].flatten_fn(tree)
            return cls(kind, context, list(children))
        if isinstance(tree, (tuple, list)):
            return cls(kind, None, list(tree))
        parts = tree if isinstance(tree, Mapping) else _attributes(tree)
        return cls(kind, list(parts), list(parts.values()))

    def rebuild(self, children: Sequence[Tree]) -> Tree:
        kind = self.kind
        if kind in SUPPORTED_NODES:
            return SUPPORTED_NODES[kind].unflatten_fn(children, self.context)
        if is_namedtuple_class(kind):
            return kind._make(children)
        if issubclass(kind, (tuple, list)):
            return _as_kind(kind, tuple(children) if issubclass(kind, tuple) else list(children))
        if issubclass(kind, Mapping):
            return _as_kind(kind, dict(zip(self.context, children)))
        # Without `__init__`, so that a `__post_init__` does not change the values a second time.
        record = SimpleNamespace.__new__(kind) if _is_namespace(kind) else object.__new__(kind)
        for name, child in zip(self.context, children):
            object.__setattr__(record, name, child)
        return record

    def __repr__(self) -> str:
        parts = [*map(repr, self.children)]
        if isinstance(self.context, list) and len(self.context) == len(parts):
            parts = [f"{key}={part}" for key, part in zip(self.context, parts)]
        return f"{self.kind.__name__}({', '.join(parts)})"


def is_container(kind: type) -> bool:
    if kind in _LEAVES:
        return False
    if kind in SUPPORTED_NODES or issubclass(kind, (tuple, list, Mapping, SimpleNamespace)):
        return True
    return is_dataclass(kind) and not issubclass(kind, nn.Module)


def map_leaves(kind: type[Leaf], function: Callable[[Leaf], object], tree: Tree) -> Tree:
    """Return the tree with `function` applied to its leaves of one kind."""
    if isinstance(tree, kind):
        return function(tree)
    if (node := Node.of(tree)) is None:
        return tree
    return node.rebuild([map_leaves(kind, function, child) for child in node.children])


def leaves(kind: type[Leaf], tree: Tree) -> list[Leaf]:
    if isinstance(tree, kind):
        return [tree]
    node = None if tree is None else Node.of(tree)
    return [leaf for child in node.children for leaf in leaves(kind, child)] if node else []


def with_leaves(kind: type[Leaf], tree: Tree, replacements: Sequence[object]) -> Tree:
    if isinstance(tree, kind):
        return replacements[0]
    remaining = iter(replacements)
    return map_leaves(kind, lambda _: next(remaining), tree)


def layout_of(tree: Tree) -> Layout:
    if isinstance(tree, Tensor):
        return TensorSpec.of(tree)
    node = Node.of(tree)
    return Node(node.kind, node.context, [*map(layout_of, node.children)]) if node else tree


def to_device(tree: Tree, device: torch.device) -> Tree:
    """The host does not wait for a copy to a GPU."""
    return map_leaves(Tensor, lambda own: own.to(device, non_blocking=device.type == "cuda"), tree)


def _is_namespace(kind: type) -> bool:
    return issubclass(kind, SimpleNamespace)


def _attributes(record: Any) -> dict[str, Tree]:
    names = [field.name for field in fields(record)] if is_dataclass(record) else []
    names += getattr(record, "__dict__", ())
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _as_kind(kind: type[Any], plain: Tree) -> Tree:
    try:
        return kind(plain)
    except TypeError:  # Its constructor takes something else.
        return plain
