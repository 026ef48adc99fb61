"""Cuts a replica's batch into the plan's micro-batches."""

from math import prod
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from pipeloom.executor.base.packed import PackedTokens
from pipeloom.executor.base.trees import Tree
from pipeloom.executor.comm.collectives import largest_of_all
from pipeloom.executor.runtime.passes.rows import arrays_in, count_rows, split_rows
from pipeloom.simulator.base.errors import InputError


class MicroBatch(NamedTuple):
    inputs: Tree
    targets: Tree
    weight: int  # Of its mean in the batch's mean: the elements of its target, or else its rows.
    positions: Tensor | None = None  # Of packed sequences.


def split_batch(inputs: Tree, targets: Tree, count: int) -> dict[int, MicroBatch]:
    """Return the micro-batches that are not empty, by their index."""
    if not arrays_in(inputs) and not (isinstance(inputs, list) and not inputs):
        raise InputError(
            f"inputs holds no tensor, only a {type(inputs).__name__}. Every rank passes its "
            "replica's batch, whichever stages it has."
        )
    ready = _ready(inputs, targets, count) if isinstance(inputs, list) else None
    micro_batches = {}
    for index, (x, y) in enumerate(_cut(inputs, targets, count) if ready is None else ready):
        if rows := count_rows(x):
            arrays = arrays_in(y)
            x, positions = x if isinstance(x, PackedTokens) else (x, None)
            weight = prod(arrays[0].shape) if arrays else rows
            micro_batches[index] = MicroBatch(x, y, weight, positions)
    return micro_batches


def filled_up(
    micro_batches: dict[int, MicroBatch], filler: MicroBatch, group: ProcessGroup, count: int
) -> dict[int, MicroBatch]:
    """Add `filler` for each micro-batch that only other replicas in the gloo `group` have."""
    present = largest_of_all([index in micro_batches for index in range(count)], group)
    return {index: micro_batches.get(index, filler) for index in range(count) if present[index]}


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
    size, larger = divmod(count_rows(inputs), count)
    sizes = [size + (index < larger) for index in range(count)]
    sizes = [own for own in sizes if own] or [0]
    return list(zip(split_rows(inputs, sizes, "inputs"), split_rows(targets, sizes, "targets")))
