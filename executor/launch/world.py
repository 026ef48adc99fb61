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
from pipeloom.executor.launch.signals import StopAgreement

_BUSY_CPU_S = 0.02  # Well above what an idle rank's threads use between two heartbeats.
_COLLECTIVES = "torch.distributed.distributed_c10d"


class RankStatus(NamedTuple):
    """The content of a heartbeat. While it stays the same, the rank has made no progress."""

    phase: str = "starting"
    activity: str | None = None
    waits_for: tuple[int, ...] = ()
    waiting: bool = False
    progress: int = 0  # A counter.


@dataclass
class World:
    rank: int
    size: int
    backend: Backend
    # For new process groups. It only backs up the supervisor, which can say who is to blame.
    group_timeout_s: float = DEFAULT_TIMEOUT_S
    report: Callable[[Any], None] = lambda event: None  # Hands an event to `launch`'s caller.
    activity: Callable[[], Activity | None] = lambda: None  # Another thread calls this at any time.
    stop: StopAgreement = field(default_factory=StopAgreement)
    _phase: str = field(default="starting", init=False)
    _open_ended: bool = field(default=True, init=False)
    _progress: int = field(default=0, init=False)
    _cpu_s: float = field(default=0.0, init=False)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def begin_phase(self, phase: str, *, open_ended: bool = False) -> None:
        """Name the phase that starts now, such as "training step 3", and restart the timeout.

        An open-ended phase, such as loading a model, may outlast the timeout while it uses the CPU.
        """
        self._phase, self._open_ended = phase, open_ended
        self._progress += 1

    def status(self) -> RankStatus:
        activity, waits_for = self.activity() or (None, ())
        waiting = bool(waits_for) or _main_thread_is_in_collective()
        cpu_before_s, self._cpu_s = self._cpu_s, time.process_time()
        if self._open_ended and not waiting and self._cpu_s - cpu_before_s > _BUSY_CPU_S:
            self._progress += 1
        return RankStatus(self._phase, activity, waits_for, waiting, self._progress)


def _main_thread_is_in_collective() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_globals.get("__name__") == _COLLECTIVES
