"""A worker: runs the tasks that arrive on stdin, one at a time, and answers on stdout."""

import os
import pickle
import resource
import sys
import threading
import traceback
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO

from pipeloom.api.children import kill_own_group
from pipeloom.api.machine import memory_bytes
from pipeloom.api.workers import tasks  # noqa: F401 - Loaded before any task's clock starts.
from pipeloom.api.workers.protocol import LENGTH, Outcome, frame
from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import GIB, KIB

_RETIRING_BYTES = 1 * GIB
_SMALLEST_CEILING_BYTES = 4 * GIB


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a task reads or prints must not touch those two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _limit_memory()
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    outcome = Outcome()  # The first one says "ready".
    while True:
        answers.write(frame(outcome._replace(retiring=_peak_bytes() > _RETIRING_BYTES)))
        answers.flush()
        del outcome
        outcome = _attempt(inbox.get())


def _listen(requests: BinaryIO, inbox: SimpleQueue[bytes]) -> None:
    """Reads on a thread of its own, so that the server's end is seen during a task too."""
    while len(header := requests.read(LENGTH.size)) == LENGTH.size:
        inbox.put(requests.read(*LENGTH.unpack(header)))
    kill_own_group()


def _attempt(task: bytes) -> Outcome:
    try:
        return Outcome(pickle.loads(task)())
    except InputError as error:
        return Outcome(error=error.with_traceback(None))
    except MemoryError:
        return Outcome(error=LimitError("this needs more than half of the machine's memory."))
    except Exception:
        return Outcome(error=RuntimeError(f"in a worker:\n{traceback.format_exc()}"))


def _limit_memory() -> None:
    """Let a task run out of memory before the machine does."""
    ceiling = max(memory_bytes() // 2, _SMALLEST_CEILING_BYTES)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or soft > ceiling):
        resource.setrlimit(resource.RLIMIT_DATA, (ceiling, hard))


def _peak_bytes() -> int:
    if sys.platform == "linux":  # There, `ru_maxrss` starts from the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * KIB
    unit = 1 if sys.platform == "darwin" else KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


main()
