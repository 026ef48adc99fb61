"""Turns a backend's errors into ones that name the rank, its job, and the peer that it needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.distributed import DistError

from pipeloom.simulator.errors import RunError


class Activity(NamedTuple):
    description: str  # Completes "rank 1 is ...".
    peers: tuple[int, ...] = ()  # The ranks of the world that it waits for.


class PeerError(RunError):
    """A transfer failed because of the rank at its other end."""

    def __init__(self, peer: int, cause: Exception) -> None:
        super().__init__(_blame(f"rank {peer}", cause))


@contextmanager
def naming_faults(rank: str, activity: Callable[[], Activity | None]) -> Iterator[None]:
    """Say what `rank` was doing. An error of the user's own keeps its type, and gains a note."""
    try:
        yield
    except Exception as error:
        description, peers = activity() or Activity("starting")
        where = f"{rank} was {description}"
        if isinstance(error, RunError):
            raise RunError(f"{where}, but {error}") from error
        if isinstance(error, DistError) or "gloo/transport" in str(error):
            suspects = " or ".join(f"rank {peer}" for peer in peers) if len(peers) < 4 else ""
            raise RunError(f"{where}, but {_blame(suspects or 'a peer', error)}") from error
        error.add_note(f"Raised while {where}.")
        raise


def _blame(suspect: str, cause: Exception) -> str:
    text = str(cause).lower()
    if "timed out" in text or "timeout" in text:
        return f"{suspect} did not answer within the timeout."
    return f"the connection to {suspect} was lost."
