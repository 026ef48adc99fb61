"""Starts the ranks on this machine, as children that cannot outlive this process."""

import ctypes
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import start_processes

from pipeloom.executor.launch import diagnosis
from pipeloom.executor.launch.connection import LOOPBACK, Address, Server
from pipeloom.executor.launch.rank import run_rank
from pipeloom.executor.launch.signals import STOP_SIGNALS, SignalCounter
from pipeloom.executor.launch.supervisor import Supervisor
from pipeloom.executor.launch.task import Task
from pipeloom.simulator.base.errors import InputError

_MOST_RANKS_PER_CORE = 32
_PR_SET_PDEATHSIG = 1
_EXIT_WAIT_S = 10.0
_SIGNAL_COPY_S = 0.05  # `timeout` signals its command, and then the command's process group.


def run_local_ranks(task: Task, on_event: Callable[[Any], None]) -> Any:
    _check_rank_count(task.size)
    with ExitStack() as stack:
        server = stack.enter_context(closing(Server(LOOPBACK)))
        # A signal that comes while the ranks start is held until they can be ended.
        with _signals_held():
            children = start_processes(
                _child,
                (task, server.address, os.getpid()),
                task.size,
                join=False,
                start_method="fork" if _can_fork() else "spawn",
            ).processes
            stack.callback(_kill, children)  # Before the store closes, which they would log.
            stack.enter_context(_handling_stop_signals(task, children[0]))
        server.start()
        supervisor = Supervisor(task, task.size, server, on_event, children)
        supervisor.wait()
        supervisor.shut_down()
        result = supervisor.result()
        for child in children:
            child.join(_EXIT_WAIT_S)
        return result


def _check_rank_count(ranks: int) -> None:
    most = _MOST_RANKS_PER_CORE * (os.cpu_count() or 1)
    if ranks > most:
        raise InputError(
            f"{ranks:,} ranks are too many for this machine, which takes {most:,}. Save the plan, "
            "and start it on a cluster with `torchrun ... -m pipeloom.executor run plan.json`."
        )


def _child(rank: int, task: Task, address: Address, parent: int) -> None:
    if sys.platform == "linux":  # This ends even a stopped rank. Elsewhere, the watchdog does it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends the ranks.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    # `run_rank` unblocks them once it can report them.
    signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS if task.saves_on_signal else [])
    _, loopback = min(socket.if_nameindex())
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, loopback)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(task.size)))
    run_rank(task, address, lambda: address.connect_store(2 * task.start_timeout_s))


def _can_fork() -> bool:
    """A forked rank need not import torch again. That is safe without CUDA and other threads."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return False
    # numpy's BLAS stops its idle threads for a fork, so count the threads after a trial one.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if (pid := os.fork()) == 0:
            os._exit(0)
    os.waitpid(pid, 0)
    return len(list(Path("/proc/self/task").iterdir())) == 1


def _kill(children: list[BaseProcess]) -> None:
    for child in children:
        child.kill()
    for child in children:
        child.join()


@contextmanager
def _signals_held() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, *STOP_SIGNALS])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _handling_stop_signals(task: Task, rank_0: BaseProcess) -> Iterator[None]:
    """Forward a signal that asks for a save. Any other unwinds the stack, which ends the ranks."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    counter = SignalCounter(_SIGNAL_COPY_S)

    def handle(number: int, _: object) -> None:
        if not task.saves_on_signal:
            sys.exit(128 + number)
        if counter.is_second():
            raise diagnosis.signalled_again(number)
        if rank_0.pid and rank_0.is_alive():
            os.kill(rank_0.pid, number)

    handlers = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
