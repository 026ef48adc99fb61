"""Finds what in a batch has an entry for each row, and cuts rows out of it."""

import sys
from collections.abc import Iterator, Sized
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeloom.executor.base.trees import Node, Tree, leaves
from pipeloom.simulator.base.errors import InputError

Array = Tensor | np.ndarray[Any, Any]
_READY = "pass lists of ready micro-batches as inputs and targets"


def arrays_in(tree: Tree) -> list[Array]:
    """Return the tensors, or if there are none the NumPy arrays."""
    if type(tree) is Tensor:
        return [tree]
    return [*leaves(Tensor, tree)] or [*leaves(np.ndarray, tree)]


def count_rows(inputs: Tree) -> int:
    """What is in a list counts last, since the list may have a tensor for each row."""
    if type(inputs) is Tensor and inputs.ndim > 0:
        return inputs.shape[0]
    for array in (*arrays_in([*_outside_lists(inputs)]), *arrays_in(inputs)):
        if array.ndim > 0:
            return array.shape[0]
    raise InputError("a batch needs an input tensor with at least one dimension.")


def split_rows(tree: Tree, sizes: list[int], path: str, is_root: bool = True) -> list[Tree]:
    """Return a piece with each number of rows. What has no rows goes to all of them."""
    rows = sum(sizes)
    if isinstance(tree, Tensor):
        if tree.shape[:1] != (rows,):
            raise InputError(
                f"inputs and targets are split along their first dimension, but it differs: "
                f"{path} is {list(tree.shape)}, in a batch of {rows} rows."
            )
        return [*tree.tensor_split([*accumulate(sizes[:-1])])]
    if isinstance(tree, np.ndarray) and tree.shape[:1] == (rows,):
        return [tree[part] for part in _slices(sizes)]
    if _is_block_mask(tree) and tree.shape[:-3] == (rows,):
        return [_block_mask_rows(tree, part) for part in _slices(sizes)]
    is_cut = max(sizes) < rows
    if not is_root and _lists_rows(tree, rows, is_cut, path):
        return [tree[part] for part in _slices(sizes)]
    if node := Node.of(tree):
        named = isinstance(node.context, list) and len(node.context) == len(node.children)
        keys = node.context if named else range(len(node.children))
        pieces = [
            split_rows(child, sizes, f"{path}[{key!r}]", False)
            for key, child in zip(keys, node.children)
        ]
        return [node.rebuild([own[index] for own in pieces]) for index in range(len(sizes))]
    if is_cut and _holds_rows(tree, rows, set()):
        raise InputError(
            f"{path} is a {type(tree).__name__} that seems to have an entry for each of the {rows} "
            f"rows, and cannot be split. Give those as tensors, arrays or lists, or {_READY}."
        )
    return [tree] * len(sizes)


def _slices(sizes: list[int]) -> Iterator[slice]:
    start = 0
    for size in sizes:
        yield slice(start, start := start + size)


def _outside_lists(tree: Tree) -> Iterator[object]:
    if (node := Node.of(tree)) is None:
        yield tree
    elif not isinstance(tree, list):
        for child in node.children:
            yield from _outside_lists(child)


def _lists_rows(value: Tree, rows: int, is_cut: bool, path: str) -> bool:
    """Say whether a sequence has an entry for each row, or refuse one that may or may not."""
    if type(value) not in (list, tuple, range) or len(value) != rows:
        return False
    arrays = arrays_in(value)
    are_batches = bool(arrays) and all(array.shape[:1] == (rows,) for array in arrays)
    if is_cut and isinstance(value, list) and are_batches:
        raise InputError(
            f"{path} lists {rows} arrays of {rows} rows, so either could be the batch's rows. "
            f"Stack them if there is one for each row, make them a tuple if not, or {_READY}."
        )
    if is_cut and isinstance(value, tuple) and not are_batches:
        raise InputError(
            f"{path} is a tuple of {rows} values, in a batch of {rows} rows. Make it a list if it "
            f"has one for each row. If not, {_READY}."
        )
    return not are_batches


def _holds_rows(value: Any, rows: int, seen: set[int]) -> bool:
    if isinstance(value, (str, bytes, type, nn.Module, torch.Size)) or id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return shape[:1] == (rows,)
    if isinstance(value, dict):
        return any(_holds_rows(part, rows, seen) for part in value.values())
    if isinstance(value, Sized) and len(value) == rows:
        return True
    is_module = isinstance(value, type(sys))
    parts = value if isinstance(value, (list, tuple)) else getattr(value, "__dict__", {}).values()
    return not is_module and any(_holds_rows(part, rows, seen) for part in parts)


def _is_block_mask(value: object) -> bool:
    """FlexAttention takes seconds to import, and whoever has a mask has done that."""
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(value, flex.BlockMask)


def _block_mask_rows(mask: Any, rows: slice) -> Any:
    """Indexing a mask drops its `mask_mod`, which goes on counting rows in the whole batch."""
    start = mask.kv_indices.new_full((), rows.start)  # A number would be compiled into the kernel.
    tables = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    return mask.from_kv_blocks(
        *(None if table is None else table[rows] for table in tables),
        BLOCK_SIZE=mask.BLOCK_SIZE,
        mask_mod=lambda row, head, query, key: mask.mask_mod(row + start, head, query, key),
        seq_lengths=mask.seq_lengths,
    )
