"""The supervisor follows the ranks' heartbeats until all are done, or one dies, fails or stalls."""

import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from pipeloom.executor.launch import diagnosis
from pipeloom.executor.launch.connection import Server
from pipeloom.executor.launch.messages import (
    Done,
    Event,
    Failed,
    Heartbeat,
    ProcessId,
    RankMessage,
    Shutdown,
    Signalled,
    StopDecision,
    StopProposal,
    StopQuestion,
    from_json,
)
from pipeloom.executor.launch.task import Task
from pipeloom.executor.launch.world import RankStatus
from pipeloom.simulator.base.errors import InputError, RunError, StoppedError

# After a fault, how long the other ranks get to report their status. A neighbour's failed receive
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


class Supervisor:
    def __init__(
        self,
        task: Task,
        size: int,
        server: Server,
        on_event: Callable[[Any], None],
        children: Sequence[BaseProcess] = (),
    ) -> None:
        self._task, self._size, self._server = task, size, server
        self._on_event, self._children = on_event, children
        self._clock = AwakeClock()
        self._progress_s = 0.0  # When any rank last made progress.
        self._last_message_s: dict[int, float] = {}
        self._statuses: dict[int, RankStatus] = {}
        self._results: dict[int, bytes | None] = {}
        self._failures: dict[int, Failed] = {}  # In the order of their arrival.
        self._dead: list[int] = []
        self._signal = 0  # The first that any rank has received.
        self._stop_proposals: dict[int, int] = {}
        self._stopped: StoppedError | None = None

    def wait(self) -> None:
        """Return once every rank is done, or raise the fault."""
        while len(self._results) < self._size:
            self._poll(self._task.heartbeat_s)
            if self._dead or self._failures:
                raise self._first_fault()
            if self._stopped:
                raise self._stopped
            self._check_timeouts()

    def result(self) -> Any:
        """Return what rank 0's function has returned."""
        return from_json(self._task.result_type, self._results[0] or b"")

    def shut_down(self, error: InputError | RunError | None = None) -> None:
        """Tell the ranks how it ended. Rank 0 is last, since it may host this supervisor."""
        gone = {*self._dead, *self._unresponsive()}
        present = sorted(self._statuses.keys() - gone, reverse=True)
        first_on_node = {self._server.registrations[rank].node: rank for rank in present}
        for rank in present:
            prints_error = rank in first_on_node.values()
            self._server.send(rank, Shutdown(error=error, prints_error=prints_error))

    def stopped_processes(self) -> list[ProcessId]:
        """Return the ranks that cannot act on a shutdown, and so must be killed."""
        return [self._server.registrations[rank].process for rank in self._unresponsive()]

    def _poll(self, wait_s: float) -> None:
        self._server.poll_sockets(wait_s)
        self._clock.tick(wait_s)
        for rank in self._server.registrations.keys() - self._statuses.keys():
            self._statuses[rank] = RankStatus()
            self._progress_s = self._last_message_s[rank] = self._clock.now_s
        for rank, message in self._server.receive():
            self._handle(rank, message)
        exited = [rank for rank, child in enumerate(self._children) if not child.is_alive()]
        self._dead = list(dict.fromkeys(self._dead + self._server.disconnected + exited))

    def _handle(self, rank: int, message: RankMessage) -> None:
        self._last_message_s[rank] = self._clock.now_s
        if not isinstance(message, Heartbeat) or message.status != self._statuses[rank]:
            self._progress_s = self._clock.now_s
        match message:
            case Heartbeat():
                self._server.send(rank)
                if rank not in self._failures:
                    self._statuses[rank] = message.status
            case Event():
                self._on_event(from_json(self._task.event_type, message.event_json))
            case Done():
                self._results[rank] = message.result_json
            case Failed():
                self._failures[rank], self._statuses[rank] = message, message.status
            case Signalled():
                self._handle_signal(message)
            case StopProposal():
                self._stop_proposals[rank] = message.earliest_step
                if len(self._stop_proposals) == self._size:
                    self._decide_stop(max(self._stop_proposals.values()))

    def _handle_signal(self, message: Signalled) -> None:
        if message.is_second:
            self._stopped = diagnosis.signalled_again(message.number)
        elif len(self._statuses) < self._size:
            self._stopped = diagnosis.signalled_early(message.number)
        elif not self._signal:
            self._signal = message.number
            for rank in self._statuses:
                self._server.send(rank, StopQuestion())

    def _decide_stop(self, last_step: int) -> None:
        if not last_step:
            self._stopped = diagnosis.signalled_early(self._signal)
            return
        for rank in self._statuses:
            self._server.send(rank, StopDecision(last_step=last_step, number=self._signal))

    def _first_fault(self) -> InputError | RunError:
        deadline_s = self._clock.now_s + _GRACE_S
        while self._clock.now_s < deadline_s and len({*self._dead, *self._failures}) < self._size:
            self._poll(_GRACE_S / 10)
        if not self._dead:
            return diagnosis.failed(self._task, *next(iter(self._failures.items())))
        rank, exit_code = self._dead[0], None
        if self._children:
            self._children[rank].join(_GRACE_S)
            exit_code = self._children[rank].exitcode
        return diagnosis.died(self._task, rank, exit_code, self._statuses)

    def _check_timeouts(self) -> None:
        task, now_s = self._task, self._clock.now_s
        timed_out = now_s - self._progress_s > task.timeout_s
        if len(self._statuses) < self._size:
            timed_out = False
            if now_s > task.start_timeout_s:
                raise diagnosis.never_started(task, {*range(self._size)} - self._statuses.keys())
        for rank in self._unresponsive():
            if timed_out or now_s - self._last_message_s[rank] > task.timeout_s:
                raise diagnosis.unresponsive(task, rank, self._statuses)
        if timed_out:
            raise diagnosis.stalled(task, self._statuses)

    def _unresponsive(self) -> list[int]:
        """Return the living ranks that have sent nothing for half of the timeout."""
        since_s = self._clock.now_s - self._task.timeout_s / 2
        late = {rank for rank, last_s in self._last_message_s.items() if last_s < since_s}
        return sorted(late - set(self._dead))
