"""Turns a backend's errors into ones that name the rank, its job, and the peer that it needed."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.distributed import DistError

from pipeloom.simulator.base.errors import RunError

_BACKEND_ERROR = re.compile(r"gloo/transport|NCCL error|NCCL communicator was aborted")
# For these two, the backend's text adds nothing to our message.
_GLOO_TIMEOUT = re.compile(r"gloo/transport.*(Timed out waiting \d+ms|timeout caused pair closure)")
_GLOO_HANG_UP = re.compile(r"gloo/transport.*(Connection (closed|reset) by peer|Broken pipe)")


class Activity(NamedTuple):
    description: str  # Completes "rank 1 is ...".
    peers: tuple[int, ...] = ()  # The global ranks that it waits for.


def peer_error(peer: int, cause: Exception) -> RunError:
    """Return the error for a transfer with `peer` that the backend has failed."""
    return RunError(_blame(f"rank {peer}", cause))


def backend_text(error: BaseException) -> str:
    """Return all that the backend said, on one line. NCCL gives the cause last."""
    return " ".join(str(error).partition("\nException raised from ")[0].split())


def is_backend_error(error: BaseException) -> bool:
    return isinstance(error, DistError) or bool(_BACKEND_ERROR.search(str(error)))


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
        if is_backend_error(error):
            suspects = " or ".join(f"rank {peer}" for peer in peers) if len(peers) < 4 else ""
            raise RunError(f"{where}, but {_blame(suspects or 'a peer', error)}") from error
        error.add_note(f"Raised while {where}.")
        raise


def _blame(suspect: str, cause: Exception) -> str:
    text = backend_text(cause)
    if _GLOO_TIMEOUT.search(text):
        return f"{suspect} did not answer within the timeout."
    if _GLOO_HANG_UP.search(text):
        return f"the connection to {suspect} was lost."
    # The cause may well lie on this rank, as when NCCL runs out of memory.
    return f"communication with {suspect} failed: {text}"
