"""A rank's watchdog thread sends its heartbeats, and ends its process on a fault."""

import math
import os
import select
import signal
import threading
from contextlib import suppress
from typing import NoReturn

from pipeloom.executor.launch import diagnosis
from pipeloom.executor.launch.connection import Client
from pipeloom.executor.launch.messages import (
    Heartbeat,
    ProcessId,
    Shutdown,
    Signalled,
    StopDecision,
    StopProposal,
    StopQuestion,
)
from pipeloom.executor.launch.process_group import RankEnv
from pipeloom.executor.launch.signals import STOP_SIGNALS, SignalCounter
from pipeloom.executor.launch.supervisor import AwakeClock
from pipeloom.executor.launch.task import Task
from pipeloom.executor.launch.world import World
from pipeloom.simulator.base.errors import InputError, RunError, exit_status
from pipeloom.simulator.spec.run_options import ONE_SIGNAL_VARIABLE

# torchrun signals a node's ranks as soon as one of them dies. They stay this long, to say why.
_SIGNAL_GRACE_S = 2.0
# A signal to a whole job reaches a rank twice: directly, and through torchrun or the command.
_FORWARDED_WITHIN_S = 1.0


class Watchdog(threading.Thread):
    """`signals` is a pipe of signal numbers. `rank_0` is given where it hosts the supervisor."""

    def __init__(
        self,
        task: Task,
        env: RankEnv,
        world: World,
        client: Client,
        signals: int,
        rank_0: ProcessId | None,
    ) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._task, self._env, self._world = task, env, world
        self._client, self._signals, self._rank_0 = client, signals, rank_0
        copy_s = math.inf if os.environ.get(ONE_SIGNAL_VARIABLE) else _FORWARDED_WITHIN_S
        self._counter = SignalCounter(copy_s)

    def run(self) -> None:
        try:
            shutdown = self._wait_for_shutdown()
        except OSError as error:
            self._exit_unsupervised(stopped=isinstance(error, TimeoutError))
        if shutdown.error is not None:
            _exit(shutdown.error, shutdown.prints_error)

    def _wait_for_shutdown(self) -> Shutdown:
        clock, interval_s = AwakeClock(), self._task.heartbeat_s
        acknowledged, last_ack_s = True, 0.0
        signalled, deadline_s = 0, float("inf")
        supervisor = self._client.socket.fileno()
        while clock.now_s < deadline_s:
            ready, _, _ = select.select([supervisor, self._signals], [], [], interval_s)
            clock.tick(interval_s)
            if supervisor in ready:
                if shutdown := self._receive():
                    return shutdown
                acknowledged, last_ack_s = True, clock.now_s
            elif ready:
                if self._handle_signal(number := os.read(self._signals, 1)[0]):
                    signalled, deadline_s = number, min(deadline_s, clock.now_s + _SIGNAL_GRACE_S)
            elif acknowledged:  # One at a time, so that a stopped supervisor fills no buffer.
                self._client.send(Heartbeat(status=self._world.status()))
                acknowledged = False
            elif (
                self._rank_0 and self._env.rank and clock.now_s - last_ack_s > self._task.timeout_s
            ):
                raise TimeoutError
        os._exit(128 + signalled)

    def _receive(self) -> Shutdown | None:
        for message in self._client.receive():
            match message:
                case StopQuestion():
                    self._client.send(StopProposal(earliest_step=self._world.stop.propose()))
                case StopDecision():
                    self._world.stop.decide(message.last_step, message.number)
                case Shutdown():
                    return message
        return None

    def _handle_signal(self, number: int) -> bool:
        """Return whether it ends this rank without a save."""
        if number in STOP_SIGNALS and self._task.saves_on_signal:
            is_second = self._counter.is_second()
            self._client.send(Signalled(number=number, is_second=is_second))
            return is_second
        return number in (signal.SIGINT, *STOP_SIGNALS)

    def _exit_unsupervised(self, stopped: bool) -> NoReturn:
        task, env = self._task, self._env
        statuses = {env.rank: self._world.status()}
        first_left_on_node = env.local_rank == 0 or env.rank == 1
        prints_error = self._rank_0 is not None and first_left_on_node
        if not stopped:
            _exit(diagnosis.died(task, 0, None, statuses), prints_error)
        if prints_error and self._rank_0:
            kill_if_local(self._rank_0)
        _exit(diagnosis.unresponsive(task, 0, statuses), prints_error)


def kill_if_local(process: ProcessId) -> None:
    """A stopped rank handles no other signal, and its torchrun agent would wait for it."""
    if process.machine == ProcessId.current().machine and process.pid != os.getpid():
        with suppress(OSError):
            os.kill(process.pid, signal.SIGKILL)


def _exit(error: InputError | RunError, prints_error: bool) -> NoReturn:
    if prints_error:
        with suppress(OSError):
            os.write(2, f"Error: {error}\n".encode())
    os._exit(exit_status(error))
