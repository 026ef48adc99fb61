"""A world is one rank's view of the ranks that run a task together."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pipeloom.executor.comm.faults import Activity
from pipeloom.executor.comm.mesh import DEFAULT_TIMEOUT_S, Backend

_BUSY_CPU_S = 0.02  # Well above what an idle rank's threads use between two reports.
_COLLECTIVES = "torch.distributed.distributed_c10d"


class Status(NamedTuple):
    """What a rank tells the supervisor. While it stays the same, the rank has not moved."""

    work: str = "starting"
    activity: str | None = None
    waits_for: tuple[int, ...] = ()
    waiting: bool = False
    moves: int = 0


@dataclass
class World:
    rank: int
    size: int
    backend: Backend
    # For new process groups. It only backs up the supervisor, which can say who is to blame.
    group_timeout_s: float = DEFAULT_TIMEOUT_S
    report: Callable[[Any], None] = lambda event: None  # Hands an event to `launch`'s caller.
    activity: Callable[[], Activity | None] = lambda: None  # Another thread calls this at any time.
    _work: str = field(default="starting", init=False)
    _open_ended: bool = field(default=True, init=False)
    _moves: int = field(default=0, init=False)
    _cpu_s: float = field(default=0.0, init=False)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def doing(self, work: str, *, open_ended: bool = False) -> None:
        """Name the work that starts now, such as "training step 3", and restart the timeout.

        Open-ended work, such as loading a model, may outlast the timeout while it uses the CPU.
        """
        self._work, self._open_ended = work, open_ended
        self._moves += 1

    def status(self) -> Status:
        activity, waits_for = self.activity() or (None, ())
        waiting = bool(waits_for) or _main_thread_is_in_collective()
        cpu_before_s, self._cpu_s = self._cpu_s, time.process_time()
        if self._open_ended and not waiting and self._cpu_s - cpu_before_s > _BUSY_CPU_S:
            self._moves += 1
        return Status(self._work, activity, waits_for, waiting, self._moves)


def _main_thread_is_in_collective() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_globals.get("__name__") == _COLLECTIVES
