"""A pool of worker processes, with a bounded queue and a time limit for each task.

The standard library's pools cannot stop a running task. Pebble's can, but it fails for good when an
idle worker is killed, and it recycles workers only by task count, not by memory.
"""

import asyncio
import pickle
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pipeloom.api.problems import ProblemError
from pipeloom.api.settings import Settings
from pipeloom.api.subprocesses import python_command, signal_group, start_subprocess
from pipeloom.api.workers.protocol import LENGTH, TaskResult, frame

T = TypeVar("T")


class WorkerPool:
    def __init__(self, settings: Settings, cwd: Path) -> None:
        self.pending = 0  # Tasks that run or wait.
        self._settings = settings
        self._cwd = cwd
        self._semaphore = asyncio.Semaphore(settings.workers)
        self._workers: set[Process] = set()
        self._idle: list[Process] = []  # A stack: the last one used has the warmest caches.
        self._closed = False

    async def run(self, task: Callable[[], T], started: asyncio.Event | None = None) -> T:
        """Return what a picklable task returns in a worker. Cancelling kills that worker."""
        if self.pending >= self._settings.workers + self._settings.queue_limit:
            raise ProblemError(
                "busy", f"{self.pending} requests like this are under way. Try again shortly."
            )
        self.pending += 1
        try:
            async with self._semaphore:
                if started is not None:
                    started.set()
                outcome = await self._execute(task)
        finally:
            self.pending -= 1
        if outcome.error is not None:
            raise outcome.error
        value: T = outcome.value
        return value

    async def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            signal_group(worker, signal.SIGKILL)
        while self._idle:
            await self._kill(self._idle.pop())

    async def _execute(self, task: Callable[[], object]) -> TaskResult:
        worker, is_new = await self._acquire()
        reusable = False
        try:
            if is_new:
                await _receive(worker)
            async with asyncio.timeout(self._settings.time_limit_s):
                await _send(worker, task)
                outcome = await _receive(worker)
            reusable = not outcome.recycle
            return outcome
        except TimeoutError:
            raise ProblemError(
                "time-limit",
                f"stopped at the time limit of {self._settings.time_limit_s:g} s. Ask for less, "
                "use the command line, or start the service with a higher --time-limit.",
            ) from None
        except (asyncio.IncompleteReadError, ConnectionError):
            self._check_open()
            raise ProblemError(
                "internal", "the worker was killed, most likely for lack of memory."
            ) from None
        finally:
            if reusable:
                self._idle.append(worker)
            else:
                await self._kill(worker)

    async def _acquire(self) -> tuple[Process, bool]:
        self._check_open()
        while self._idle:
            worker = self._idle.pop()
            if worker.returncode is None:
                return worker, False
            self._workers.remove(worker)
        worker = await start_subprocess(
            python_command("pipeloom.api.workers"), self._cwd, stdout=PIPE
        )
        self._workers.add(worker)
        return worker, True

    async def _kill(self, worker: Process) -> None:
        self._workers.remove(worker)
        signal_group(worker, signal.SIGKILL)
        await worker.communicate()

    def _check_open(self) -> None:
        if self._closed:
            raise ProblemError("busy", "the service is stopping. Try again once it is back.")


async def _send(worker: Process, task: object) -> None:
    assert worker.stdin is not None
    worker.stdin.write(frame(task))
    await worker.stdin.drain()


async def _receive(worker: Process) -> TaskResult:
    assert worker.stdout is not None
    (size,) = LENGTH.unpack(await worker.stdout.readexactly(LENGTH.size))
    outcome: TaskResult = pickle.loads(await worker.stdout.readexactly(size))
    return outcome
