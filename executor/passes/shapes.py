"""Remembers what passes between ranks for each shape of input, so that receives can go early.

A step with an input that some rank has not seen runs in strict mode, whose headers carry layouts.
"""

from collections.abc import Mapping
from zlib import crc32

from pipeloom.executor.collectives import largest_of_all
from pipeloom.executor.groups import Line
from pipeloom.executor.passes.batches import MicroBatch
from pipeloom.executor.trees import Layout, Tree, layout_of
from pipeloom.simulator.actions import Message
from pipeloom.simulator.errors import InputError

_MOST_REMEMBERED = 4096
_Layouts = dict[int, Layout]  # By boundary.


class ShapeMemory:
    def __init__(self, pipeline: Line, purpose: str, always_strict: bool) -> None:
        self.strict = True  # Whether the current step is.
        self._pipeline = pipeline
        self._purpose = purpose
        self._always_strict = always_strict
        self._known: dict[str, _Layouts] = {}
        self._varying: set[str] = set()  # Inputs whose values, not shapes, decide the layouts.
        self._state: object = None
        self._batch_layout: Layout = None  # Of the last step's inputs, which gave the next two.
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
        if (layout := layout_of(inputs)) != self._batch_layout:
            self._batch_layout = layout
            self._keys = {
                index: repr(layout_of(own.inputs)) for index, own in micro_batches.items()
            }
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
        if layout == expected:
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
