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

from pipeloom.api.machine import memory_bytes
from pipeloom.api.subprocesses import kill_own_group
from pipeloom.api.workers import tasks  # noqa: F401 - Loaded before any task's clock starts.
from pipeloom.api.workers.protocol import LENGTH, TaskResult, frame
from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import GIB, KIB

_RECYCLE_BYTES = 1 * GIB
_MIN_MEMORY_LIMIT_BYTES = 4 * GIB


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a task reads or prints must not touch those two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _limit_memory()
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_tasks, args=(requests, inbox), daemon=True).start()
    outcome = TaskResult()  # The first one says "ready".
    while True:
        answers.write(frame(outcome._replace(recycle=_peak_bytes() > _RECYCLE_BYTES)))
        answers.flush()
        del outcome
        outcome = _execute(inbox.get())


def _read_tasks(requests: BinaryIO, inbox: SimpleQueue[bytes]) -> None:
    """Reads on a thread of its own, to notice the server's exit during a task too."""
    while len(header := requests.read(LENGTH.size)) == LENGTH.size:
        inbox.put(requests.read(*LENGTH.unpack(header)))
    kill_own_group()


def _execute(task: bytes) -> TaskResult:
    try:
        return TaskResult(pickle.loads(task)())
    except InputError as error:
        return TaskResult(error=error.with_traceback(None))
    except MemoryError:
        return TaskResult(error=LimitError("this needs more than half of the machine's memory."))
    except Exception:
        return TaskResult(error=RuntimeError(f"in a worker:\n{traceback.format_exc()}"))


def _limit_memory() -> None:
    """Let a task run out of memory before the machine does."""
    limit = max(memory_bytes() // 2, _MIN_MEMORY_LIMIT_BYTES)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or soft > limit):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def _peak_bytes() -> int:
    if sys.platform == "linux":  # There, `ru_maxrss` starts from the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * KIB
    unit = 1 if sys.platform == "darwin" else KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


main()
