"""The supervisor listens to every rank until all are done, or until one dies, fails or stalls."""

import selectors
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from pipeloom.executor.launch import diagnosis
from pipeloom.executor.launch.line import (
    Done,
    Event,
    Failed,
    Heard,
    Hello,
    Line,
    Listener,
    Process,
    Verdict,
)
from pipeloom.executor.launch.task import Task
from pipeloom.executor.launch.world import Status
from pipeloom.simulator.base.errors import InputError, RunError

# After a fault, how long the other ranks get to say where they are. A neighbour's failed receive
# can also arrive before the news of the death that caused it.
_GRACE_S = 0.6
_LONGEST_TICK_S = 1.0


class AwakeClock:
    """Counts only the time that this process was running, so that Ctrl-Z is not a timeout."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._last_tick_s = time.monotonic()

    def tick(self, expected_s: float) -> None:
        before_s, self._last_tick_s = self._last_tick_s, time.monotonic()
        self.now_s += min(self._last_tick_s - before_s, expected_s + _LONGEST_TICK_S)


@dataclass
class _Rank:
    line: Line
    hello: Hello
    heard_s: float
    status: Status


class Supervisor:
    def __init__(
        self,
        task: Task,
        size: int,
        listener: Listener,
        on_event: Callable[[Any], None],
        children: Sequence[BaseProcess] = (),
    ) -> None:
        self._task, self._size, self._listener = task, size, listener
        self._on_event, self._children = on_event, children
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener.socket, selectors.EVENT_READ)
        self._clock = AwakeClock()
        self._moved_s = 0.0
        self._ranks: dict[int, _Rank] = {}
        self._values: dict[int, Any] = {}
        self._failures: dict[int, Failed] = {}  # In the order of their arrival.
        self._dead: list[int] = []

    def watch(self) -> Any:
        """Return rank 0's value once every rank is done, or raise the fault."""
        while len(self._values) < self._size:
            self._listen(self._task.beat_s)
            if self._dead or self._failures:
                raise self._first_fault()
            self._check_clocks()
        return self._values[0]

    def dismiss(self, error: InputError | RunError | None = None) -> None:
        """Tell the ranks how it ended. Rank 0 hears last, since it may host this supervisor."""
        gone = {*self._dead, *self._silent()}
        present = sorted(self._ranks.keys() - gone, reverse=True)
        speakers = {self._ranks[rank].hello.node: rank for rank in present}
        for rank in present:
            with suppress(OSError):
                self._ranks[rank].line.send(Verdict(error, speak=rank in speakers.values()))

    def stopped_processes(self) -> list[Process]:
        """Return the ranks that cannot hear a verdict, and so cannot end by themselves."""
        return [self._ranks[rank].hello.process for rank in self._silent()]

    def close(self) -> None:
        self._selector.close()
        self._listener.socket.close()
        for rank in self._ranks.values():
            rank.line.close()

    def _listen(self, wait_s: float) -> None:
        ready = self._selector.select(wait_s)
        self._clock.tick(wait_s)
        for key, _ in ready:
            if key.data is None:
                self._greet()
            else:
                self._hear(key.data)
        for rank, child in enumerate(self._children):
            if rank not in self._dead and not child.is_alive():
                self._dead.append(rank)

    def _greet(self) -> None:
        line = self._listener.accept(self._task.timeout_s)
        if line is None:
            return
        with suppress(OSError):
            hello = line.receive()
            self._ranks[hello.rank] = _Rank(line, hello, self._clock.now_s, Status())
            self._selector.register(line, selectors.EVENT_READ, hello.rank)
            self._moved_s = self._clock.now_s

    def _hear(self, number: int) -> None:
        rank = self._ranks[number]
        try:
            message = rank.line.receive()
            if isinstance(message, Status):
                rank.line.send(Heard())
        except OSError:
            self._selector.unregister(rank.line)
            self._dead.append(number)
            return
        rank.heard_s = self._clock.now_s
        if message != rank.status:
            self._moved_s = self._clock.now_s
        match message:
            case Status() if number not in self._failures:
                rank.status = message
            case Event(content):
                self._on_event(content)
            case Done(value):
                self._values[number] = value
            case Failed():
                self._failures[number], rank.status = message, message.status

    def _first_fault(self) -> InputError | RunError:
        deadline_s = self._clock.now_s + _GRACE_S
        while self._clock.now_s < deadline_s and len({*self._dead, *self._failures}) < self._size:
            self._listen(_GRACE_S / 10)
        if not self._dead:
            return diagnosis.failed(self._task, *next(iter(self._failures.items())))
        rank, exit_code = self._dead[0], None
        if self._children:
            self._children[rank].join(_GRACE_S)
            exit_code = self._children[rank].exitcode
        return diagnosis.died(self._task, rank, exit_code, self._statuses())

    def _check_clocks(self) -> None:
        task, now_s = self._task, self._clock.now_s
        timed_out = now_s - self._moved_s > task.timeout_s
        if len(self._ranks) < self._size:
            timed_out = False
            if now_s > task.start_timeout_s:
                raise diagnosis.never_started(task, {*range(self._size)} - self._ranks.keys())
        for rank in self._silent():
            if timed_out or now_s - self._ranks[rank].heard_s > task.timeout_s:
                raise diagnosis.fell_silent(task, rank, self._statuses())
        if timed_out:
            raise diagnosis.stalled(task, self._statuses())

    def _silent(self) -> list[int]:
        """Return the living ranks that have said nothing for half of the timeout."""
        since_s = self._clock.now_s - self._task.timeout_s / 2
        quiet = (number for number, rank in self._ranks.items() if rank.heard_s < since_s)
        return sorted(set(quiet) - set(self._dead))

    def _statuses(self) -> dict[int, Status]:
        return {number: self._ranks[number].status for number in sorted(self._ranks)}
