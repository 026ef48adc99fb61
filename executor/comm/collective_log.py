"""Notes when the collectives beside a job's compute start and are awaited, for the timeline."""

from collections.abc import Callable
from typing import NamedTuple


class Started(NamedTuple):
    name: str
    number: int


class CollectiveLog:
    """A pipeline has one. Whoever starts a collective calls `start`, and `end` after its wait."""

    def __init__(self) -> None:
        self.mark: Callable[..., None] | None = None  # Of the step's recording, if that is timed.
        self._count = 0

    def __reduce__(self) -> tuple[type["CollectiveLog"], tuple[()]]:
        """A copied or unpickled module belongs to no pipeline."""
        return CollectiveLog, ()

    def start(self, name: str) -> Started:
        self._count += 1
        started = Started(name, self._count)
        if self.mark is not None:
            self.mark("started", started)
        return started

    def end(self, started: Started) -> None:
        if self.mark is not None:
            self.mark("awaited", started)
