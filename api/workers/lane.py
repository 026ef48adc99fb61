"""A lane is a few workers and the queue in front of them.

The standard library's pools cannot end one task that has run too long, so this one owns its
processes.
"""

import asyncio
import pickle
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pipeloom.api.children import python_command, signal_group, start_child
from pipeloom.api.problems import ProblemError
from pipeloom.api.settings import Settings
from pipeloom.api.workers.protocol import LENGTH, Outcome, frame

T = TypeVar("T")


class Lane:
    def __init__(self, settings: Settings, cwd: Path) -> None:
        self.admitted = 0  # Tasks that run or wait.
        self._settings = settings
        self._cwd = cwd
        self._turns = asyncio.Semaphore(settings.workers)
        self._workers: set[Process] = set()
        self._idle: list[Process] = []  # A stack: the last one used has the warmest caches.
        self._closed = False

    async def run(self, task: Callable[[], T], started: asyncio.Event | None = None) -> T:
        """Return what a picklable task returns in a worker. Cancelling ends that worker."""
        if self.admitted >= self._settings.workers + self._settings.queue_limit:
            raise ProblemError(
                "busy", f"{self.admitted} requests like this are under way. Try again shortly."
            )
        self.admitted += 1
        try:
            async with self._turns:
                if started is not None:
                    started.set()
                outcome = await self._attempt(task)
        finally:
            self.admitted -= 1
        if outcome.error is not None:
            raise outcome.error
        value: T = outcome.value
        return value

    async def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            signal_group(worker, signal.SIGKILL)
        while self._idle:
            await self._end(self._idle.pop())

    async def _attempt(self, task: Callable[[], object]) -> Outcome:
        worker, is_new = await self._take()
        reusable = False
        try:
            if is_new:
                await _receive(worker)
            async with asyncio.timeout(self._settings.time_limit_s):
                await _send(worker, task)
                outcome = await _receive(worker)
            reusable = not outcome.retiring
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
                await self._end(worker)

    async def _take(self) -> tuple[Process, bool]:
        self._check_open()
        while self._idle:
            worker = self._idle.pop()
            if worker.returncode is None:
                return worker, False
            self._workers.remove(worker)
        worker = await start_child(python_command("pipeloom.api.workers"), self._cwd, stdout=PIPE)
        self._workers.add(worker)
        return worker, True

    async def _end(self, worker: Process) -> None:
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


async def _receive(worker: Process) -> Outcome:
    assert worker.stdout is not None
    (size,) = LENGTH.unpack(await worker.stdout.readexactly(LENGTH.size))
    outcome: Outcome = pickle.loads(await worker.stdout.readexactly(size))
    return outcome
