"""Runs the task on one rank, beside its watchdog thread."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from pipeloom.executor.comm.mesh import Backend
from pipeloom.executor.launch import diagnosis
from pipeloom.executor.launch.connection import Address, Client
from pipeloom.executor.launch.messages import Done, Event, ProcessId, Registration, to_json
from pipeloom.executor.launch.process_group import RankEnv, join_process_group
from pipeloom.executor.launch.signals import STOP_SIGNALS
from pipeloom.executor.launch.task import Task
from pipeloom.executor.launch.watchdog import Watchdog
from pipeloom.executor.launch.world import World
from pipeloom.simulator.base.errors import InputError


def run_rank(
    task: Task,
    address: Address,
    open_store: Callable[[], Store],
    rank_0: ProcessId | None = None,
) -> None:
    """Return once every rank is done, or end the process. Give `rank_0` if it supervises."""
    env = RankEnv.current()
    registration = Registration(env.rank, env.node, ProcessId.current())
    client = Client(address, registration, task.start_timeout_s)
    backend = Backend("gloo", torch.device("cpu"))
    world = World(env.rank, env.world_size, backend, task.group_timeout_s)
    world.report = lambda event: client.send(Event(event_json=to_json(task.event_type, event)))
    caught = [*STOP_SIGNALS] if rank_0 or task.saves_on_signal else []
    with (
        _signals_to_pipe([*caught, signal.SIGINT] if rank_0 else caught) as signals,
        _stdout_to_stderr(),
    ):
        watchdog = Watchdog(task, env, world, client, signals, rank_0)
        watchdog.start()
        try:
            _check_size(task, env.world_size)
            world.backend = join_process_group(task, env, open_store())
            result = task.function(world, *task.args)
            world.begin_phase("finishing")
            client.send(Done(result_json=None if env.rank else to_json(task.result_type, result)))
        except BaseException as error:  # torch's checkpoint errors are not `Exception`s.
            client.send(diagnosis.failure(error, world.status()))
        # A failed rank keeps its connections open too, so that its peers do not fail after it.
        watchdog.join()
    client.socket.close()
    dist.destroy_process_group()


def _check_size(task: Task, size: int) -> None:
    if size != task.size:
        raise InputError(
            f"the plan needs a world size of {task.size} ({task.mesh}), but torchrun started "
            f"{size}. Change --nproc-per-node or --nnodes, or the plan."
        )


@contextmanager
def _signals_to_pipe(numbers: Sequence[int]) -> Iterator[int]:
    """Yield a pipe that gets each signal's number. A handler would wait for the main thread."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    for number in numbers:
        signal.siginterrupt(number, False)  # The step goes on, and so must its system calls.
    earlier_pipe = signal.set_wakeup_fd(writer)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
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
