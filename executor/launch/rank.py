"""The life of one rank: its main thread runs the task, and a watchdog thread holds the line."""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from pipeloom.executor.comm.mesh import Backend
from pipeloom.executor.launch import diagnosis
from pipeloom.executor.launch.line import Address, Done, Event, Hello, Line, Process, Verdict
from pipeloom.executor.launch.machine import Seat, join_process_group
from pipeloom.executor.launch.supervisor import AwakeClock
from pipeloom.executor.launch.task import Task
from pipeloom.executor.launch.world import World
from pipeloom.simulator.base.errors import InputError, RunError

# torchrun signals a node's ranks as soon as one of them dies. They stay this long, to say why.
_LAST_WORDS_S = 2.0


def run_rank(
    task: Task,
    address: Address,
    open_store: Callable[[], Store],
    host: Process | None = None,
) -> None:
    """Return once every rank is done, or end the process. `host` is the rank that supervises."""
    seat = Seat.from_environment()
    line = Line.to(address, task.start_timeout_s)
    line.send(Hello(seat.rank, seat.node, Process.current()))

    def say(message: object) -> None:
        with suppress(OSError):  # The watchdog deals with a lost supervisor.
            line.send(message)

    world = World(seat.rank, seat.size, Backend("gloo", torch.device("cpu")), task.group_timeout_s)
    world.report = lambda event: say(Event(event))
    with _signals_to_pipe(host is not None) as signals, _stdout_to_stderr():
        watchdog = _Watchdog(task, seat, world, line, signals, host)
        watchdog.start()
        try:
            _check_size(task, seat.size)
            world.backend = join_process_group(task, seat, open_store())
            value = task.function(world, *task.args)
            world.doing("finishing")
            say(Done(value if seat.rank == 0 else None))
        except BaseException as error:  # torch's checkpoint errors are not `Exception`s.
            say(diagnosis.failure(error, world.status()))
        # A failed rank keeps its connections open too, so that its peers do not fail after it.
        watchdog.join()
    line.close()
    dist.destroy_process_group()


def kill_if_local(process: Process) -> None:
    """A stopped rank heeds no other signal, and its torchrun agent would wait for it."""
    if process.machine == Process.current().machine and process.pid != os.getpid():
        with suppress(OSError):
            os.kill(process.pid, signal.SIGKILL)


class _Watchdog(threading.Thread):
    """Reports the rank's status, and ends the process on a fault, whatever the main thread does."""

    def __init__(
        self, task: Task, seat: Seat, world: World, line: Line, signals: int, host: Process | None
    ) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._task, self._seat, self._world = task, seat, world
        self._line, self._signals, self._host = line, signals, host

    def run(self) -> None:
        task = self._task
        try:
            verdict = self._await_verdict()
        except TimeoutError:
            self._end_unsupervised(diagnosis.fell_silent(task, 0, self._own_status()), stopped=True)
        except OSError:
            self._end_unsupervised(diagnosis.died(task, 0, None, self._own_status()))
        if verdict.error is not None:
            _end(verdict.error, verdict.speak)

    def _await_verdict(self) -> Verdict:
        clock, beat_s = AwakeClock(), self._task.beat_s
        answered, heard_s = True, 0.0
        signalled, deadline_s = 0, float("inf")
        while clock.now_s < deadline_s:
            ready, _, _ = select.select([self._line.fileno(), self._signals], [], [], beat_s)
            clock.tick(beat_s)
            if self._line.fileno() in ready:
                if isinstance(message := self._line.receive(), Verdict):
                    return message
                answered, heard_s = True, clock.now_s
            elif ready:
                if (number := os.read(self._signals, 1)[0]) in (signal.SIGINT, signal.SIGTERM):
                    signalled, deadline_s = number, min(deadline_s, clock.now_s + _LAST_WORDS_S)
            elif answered:  # One status at a time, so that a stopped supervisor fills no buffer.
                self._line.send(self._world.status())
                answered = False
            elif self._host and self._seat.rank and clock.now_s - heard_s > self._task.timeout_s:
                raise TimeoutError
        os._exit(128 + signalled)

    def _own_status(self) -> diagnosis.Statuses:
        return {self._seat.rank: self._world.status()}

    def _end_unsupervised(self, error: RunError, stopped: bool = False) -> NoReturn:
        first_left_on_node = self._seat.local_rank == 0 or self._seat.rank == 1
        speak = self._host is not None and first_left_on_node
        if stopped and speak and self._host:
            kill_if_local(self._host)
        _end(error, speak)


def _end(error: InputError | RunError, speak: bool) -> NoReturn:
    if speak:
        with suppress(OSError):
            os.write(2, f"Error: {error}\n".encode())
    os._exit(2 if isinstance(error, InputError) else 1)


def _check_size(task: Task, size: int) -> None:
    if size != task.size:
        arithmetic = " × ".join(f"{axis} {degree}" for axis, degree in task.mesh)
        raise InputError(
            f"the plan needs a world size of {task.size} ({arithmetic}), but torchrun started "
            f"{size}. Change --nproc-per-node or --nnodes, or the plan."
        )


@contextmanager
def _signals_to_pipe(catch: bool) -> Iterator[int]:
    """Yield a pipe that gets each signal's number. A handler would wait for the main thread."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    numbers = (signal.SIGINT, signal.SIGTERM) if catch else ()
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    earlier_pipe = signal.set_wakeup_fd(writer)
    try:
        yield reader
    finally:
        signal.set_wakeup_fd(earlier_pipe)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.close(reader)
        os.close(writer)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what a stage or a library prints out of the command's own answer."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
