"""Cuts a replica's batch into the plan's micro-batches."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pipeloom.executor.trees import Tree, leaves, with_leaves
from pipeloom.simulator.errors import InputError


class MicroBatch(NamedTuple):
    inputs: Tree
    targets: Tree
    weight: int  # Of its mean in the batch's mean: the elements of its target, or else its rows.


def split_batch(inputs: Tree, targets: Tree, count: int) -> dict[int, MicroBatch]:
    """Return the micro-batches that are not empty, by their index."""
    if not leaves(Tensor, inputs) and inputs != []:
        raise InputError(
            f"inputs holds no tensor, only a {type(inputs).__name__}. Every rank passes its "
            "replica's batch, whichever stages it has."
        )
    ready = _ready(inputs, targets, count) if isinstance(inputs, list) else None
    micro_batches = {}
    for index, (x, y) in enumerate(_cut(inputs, targets, count) if ready is None else ready):
        if rows := _rows(x):
            tensors = leaves(Tensor, y)
            micro_batches[index] = MicroBatch(x, y, tensors[0].numel() if tensors else rows)
    return micro_batches


def _ready(inputs: list[Tree], targets: Tree, count: int) -> list[tuple[Tree, Tree]]:
    if len(inputs) > count:
        raise InputError(
            f"inputs lists {len(inputs)} micro-batches, but the plan's micro_batches is {count}."
        )
    targets = [None] * len(inputs) if targets is None else targets
    if not isinstance(targets, list | tuple) or len(targets) != len(inputs):
        raise InputError(
            f"inputs is a list of {len(inputs)} ready micro-batches, so targets must be one too. "
            "Give a batch of several tensors as a tuple."
        )
    return list(zip(inputs, targets))


def _cut(inputs: Tree, targets: Tree, count: int) -> list[tuple[Tree, Tree]]:
    """The first micro-batches get a row more than the last where `count` does not divide."""
    if isinstance(targets, list):
        raise InputError("targets is a list of ready micro-batches, so inputs must be one too.")
    tensors = leaves(Tensor, (inputs, targets))
    if len({tensor.shape[:1] for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise InputError(
            f"inputs and targets are split along their first dimension, but it differs: {shapes}."
        )
    _rows(inputs)
    return list(zip(_pieces(inputs, count), _pieces(targets, count)))


def _pieces(tree: Tree, count: int) -> Sequence[Tree]:
    if isinstance(tree, Tensor):
        return tree.tensor_split(count)
    split = [tensor.tensor_split(count) for tensor in leaves(Tensor, tree)]
    return [with_leaves(Tensor, tree, own) for own in zip(*split)] if split else [tree] * count


def _rows(inputs: Tree) -> int:
    for tensor in leaves(Tensor, inputs):
        if tensor.dim() > 0:
            return tensor.size(0)
    raise InputError("a batch needs an input tensor with at least one dimension.")
