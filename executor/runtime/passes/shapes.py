"""Remembers what passes between ranks for each shape of input, so that receives can go early.

A step with an input that some rank has not seen runs in strict mode, whose headers carry layouts.
"""

from collections.abc import Mapping
from enum import Enum
from numbers import Number
from zlib import crc32

import numpy as np
import torch

from pipeloom.executor.base.trees import Layout, Node, TensorSpec, Tree
from pipeloom.executor.comm.collectives import largest_of_all
from pipeloom.executor.comm.groups import AxisGroup
from pipeloom.executor.runtime.passes.batches import MicroBatch
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.actions import Message

_MOST_REMEMBERED = 4096
_Layouts = dict[int, Layout]  # By boundary.


class ShapeMemory:
    def __init__(self, pipeline: AxisGroup, purpose: str, always_strict: bool) -> None:
        self.strict = True  # Whether the current step is.
        self._pipeline = pipeline
        self._purpose = purpose
        self._always_strict = always_strict
        self._known: dict[str, _Layouts] = {}
        self._varying: set[str] = set()  # Inputs whose values, not shapes, decide the layouts.
        self._state: object = None
        self._batch_key = ""  # Of the last step's inputs, which gave the next two.
        self._keys: dict[int, str] = {}  # By micro-batch.
        self._digest = 0

    def begin_step(
        self, inputs: Tree, micro_batches: Mapping[int, MicroBatch], state: object
    ) -> None:
        """Agree on the mode with the pipeline's other ranks.

        `state` is whatever else decides what this rank sends, such as its frozen parameters.
        """
        if state != self._state or len(self._known) > _MOST_REMEMBERED:
            self._state, self._known, self._varying = state, {}, set()
        if (batch_key := f"{_key(inputs)} {[*micro_batches]}") != self._batch_key:
            self._batch_key = batch_key
            self._keys = {index: _key(own.inputs) for index, own in micro_batches.items()}
            self._digest = crc32(repr((self._purpose, self._keys)).encode())
        keys = set(self._keys.values())
        new = any(key not in self._known or key in self._varying for key in keys)
        self.strict = self._any_rank(new or self._always_strict)
        if self.strict:
            self._known |= {key: {} for key in keys}

    def layout(self, activation: Message) -> Layout:
        return self._known[self._keys[activation.micro_batch]][activation.boundary]

    def note(self, activation: Message, layout: Layout) -> None:
        """Learn an activation's layout, or refuse one that its receiver does not expect."""
        key = self._keys[activation.micro_batch]
        expected = self._known[key].setdefault(activation.boundary, layout)
        if layout is expected or layout == expected:
            return
        if not self.strict:
            raise InputError(
                f"{activation} is {layout}, but was {expected} for the same shape of input. "
                "Pass strict=True to Pipeline if shapes depend on the data."
            )
        self._varying.add(key)

    def _any_rank(self, wants_strict: bool) -> bool:
        votes = [wants_strict, self._digest, -self._digest]
        strict, highest, minus_lowest = largest_of_all(votes, self._pipeline.host_group)
        if highest != -minus_lowest:
            raise InputError(
                "the ranks of one pipeline were given batches of different shapes, or do not all "
                f"call {self._purpose}. Every rank passes its replica's whole batch."
            )
        return bool(strict)


def _key(inputs: Tree) -> str:
    """Describe inputs as every rank would, so a plain object by its class and not its address."""
    if isinstance(inputs, torch.Tensor):
        return repr(TensorSpec.of(inputs))
    if isinstance(inputs, np.ndarray):
        return f"{inputs.dtype.kind}{inputs.shape}"
    if isinstance(inputs, (Number, np.generic, str, Enum, torch.Size, torch.dtype, range)):
        return repr(inputs)
    if node := Node.of(inputs):
        keys = node.context if isinstance(node.context, list) else ()
        return f"{node.kind.__name__}({', '.join(map(_key, (*keys, *node.children)))})"
    return type(inputs).__name__
