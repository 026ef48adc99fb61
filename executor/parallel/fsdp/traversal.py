"""One job's way through a stage's blocks: gathers run a block ahead, and reductions one behind.

Each block's collectives start once and in a fixed order, whichever blocks the stage calls. So a
replica may skip a block, or the whole job. Only a block that is needed a second time adds any.
"""

from collections.abc import Callable, Iterable, Sequence

from pipeloom.executor.parallel.fsdp.blocks import StageBlocks
from pipeloom.executor.parallel.fsdp.unit import Unit


class Traversal:
    """`reduce` takes the units whose gradients are complete, if the job reduces."""

    def __init__(
        self,
        blocks: StageBlocks,
        forwards: bool,
        gathers: bool,
        prefetches: bool,
        reduce: Callable[[Sequence[Unit]], None] | None,
    ) -> None:
        self.blocks = blocks
        # A place counts blocks in the order of this job.
        self._units = blocks.units if forwards else blocks.units[::-1]
        self._forwards, self._gathers, self._prefetches = forwards, gathers, prefetches
        self._reduce = reduce
        self._place = -1
        self._held: set[int] = set()
        self._used: set[int] = set()  # A held block that is not, may yet be called out of order.

    def start(self) -> None:
        """Start the first gathers."""
        if self._gathers:
            hold(self.blocks.rest)
            self._hold(0)

    def wait_for_first(self) -> None:
        wait(self.blocks.rest if self._gathers else ())
        if self._units and self._place < 0:
            self._enter(0)

    def enter(self, block: int) -> None:
        """Make a block's weights whole, and free those of the blocks that have been used."""
        self._enter(block if self._forwards else len(self._units) - 1 - block)

    def enter_next_with(self, unit: Unit | None) -> None:
        """For a W job, which only tells whose gradient it is about to add to."""
        for place in range(max(self._place, 0), len(self._units)):
            if unit in self._units[place]:
                self._enter(place)
                return

    def finish(self) -> list[Unit]:
        """Return the units that are still held, since the next job may start with them."""
        self._used.update(range(len(self._units)))
        for place in range(self._place + 1, len(self._units)):
            self._enter(place)
        last = len(self._units) - 1
        self._release_used(last)
        kept = [*self.blocks.rest, *(self._units[last] if self._units else ())]
        if self._reduce:
            self._reduce(kept)
        return kept if self._gathers else []

    def _enter(self, place: int) -> None:
        if place <= self._place and self._gathers:
            self._hold(place)
        self._release_used(place)
        while self._place < place:
            self._place += 1
            if self._gathers:
                self._hold(self._place)
                if self._place == place:
                    wait(self._units[place])  # Frees its buffer before the next is made.
                if self._prefetches:
                    self._hold(self._place + 1)
            if self._reduce and self._place > 0:
                self._reduce(self._units[self._place - 1])
        if self._gathers:
            wait(self._units[place])
        self._used.add(place)

    def _hold(self, place: int) -> None:
        if place < len(self._units) and place not in self._held:
            self._held.add(place)
            hold(self._units[place])

    def _release_used(self, current: int) -> None:
        for place in sorted(self._held & self._used - {current, len(self._units) - 1}):
            if place <= self._place:
                self._held.remove(place)
                release(self._units[place])


def hold(units: Iterable[Unit]) -> None:
    for unit in units:
        unit.hold()


def wait(units: Iterable[Unit]) -> None:
    for unit in units:
        unit.wait()


def release(units: Iterable[Unit]) -> None:
    for unit in units:
        unit.release()
