"""Notes when the collectives beside a job's compute start and are awaited, for the timeline."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple, Protocol

_numbers = count()  # Several logs write to one recording.


class Work(Protocol):
    def wait(self) -> object: ...


class Started(NamedTuple):
    name: str
    number: int


class CollectiveLog:
    """Whoever starts a collective calls `start`, and `end` after its wait; or else `watch`.

    A pipeline has one, and takes over the `collective_log` of each stage that has its own.
    """

    def __init__(self) -> None:
        self.mark: Callable[..., None] | None = None  # Of the step's recording, if that is timed.

    def __reduce__(self) -> tuple[type["CollectiveLog"], tuple[()]]:
        """A copied or unpickled module belongs to no pipeline."""
        return CollectiveLog, ()

    def start(self, name: str) -> Started:
        started = Started(name, next(_numbers))
        if self.mark is not None:
            self.mark("started", started)
        return started

    def end(self, started: Started) -> None:
        if self.mark is not None:
            self.mark("awaited", started)

    def watch(self, name: str, work: Work) -> Work:
        """Return a collective that has just started, in a form that notes its first wait."""
        return work if self.mark is None else _Watched(work, self, self.start(name))


class _Watched:
    def __init__(self, work: Work, log: CollectiveLog, started: Started) -> None:
        self._work, self._log = work, log
        self._started: Started | None = started

    def wait(self) -> None:
        self._work.wait()
        if self._started is not None:
            self._log.end(self._started)
            self._started = None
