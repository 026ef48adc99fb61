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
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.multiprocessing.spawn import start_processes

from pipeloom.executor.launch.line import LOOPBACK, Address, Listener, listen
from pipeloom.executor.launch.rank import run_rank
from pipeloom.executor.launch.supervisor import Supervisor
from pipeloom.executor.launch.task import Task
from pipeloom.simulator.base.errors import InputError

_MOST_RANKS_PER_CORE = 32
_PR_SET_PDEATHSIG = 1
_EXIT_WAIT_S = 10.0


def start_ranks(task: Task, on_event: Callable[[Any], None]) -> Any:
    _check_rank_count(task.size)
    with ExitStack() as stack:
        listener, store_socket = Listener(LOOPBACK), listen(LOOPBACK)
        port = store_socket.getsockname()[1]
        # A signal that comes while the ranks start is held until they can be ended.
        with _signals_held():
            children = start_processes(
                _child,
                (task, listener.address, port, os.getpid()),
                task.size,
                join=False,
                start_method="fork" if _can_fork() else "spawn",
            ).processes
            stack.callback(_kill, children)
            stack.enter_context(_sigterm_exits())
        supervisor = Supervisor(task, task.size, listener, on_event, children)
        stack.enter_context(closing(supervisor))
        store = TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=store_socket.detach(),
        )
        try:
            value = supervisor.watch()
            supervisor.dismiss()
            for child in children:
                child.join(_EXIT_WAIT_S)
            return value
        finally:
            _kill(children)  # Before the store closes, which they would complain of.
            del store


def _check_rank_count(ranks: int) -> None:
    most = _MOST_RANKS_PER_CORE * (os.cpu_count() or 1)
    if ranks > most:
        raise InputError(
            f"{ranks:,} ranks are too many for this machine, which takes {most:,}. Save the plan, "
            "and start it on a cluster with `torchrun ... -m pipeloom.executor run plan.json`."
        )


def _child(rank: int, task: Task, address: Address, store_port: int, parent: int) -> None:
    if sys.platform == "linux":  # This ends even a stopped rank. Elsewhere, the watchdog does it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends the ranks.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _, loopback = min(socket.if_nameindex())
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, loopback)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(task.size)))
    timeout = timedelta(seconds=2 * task.start_timeout_s)
    run_rank(task, address, lambda: TCPStore(LOOPBACK, store_port, timeout=timeout))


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
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _sigterm_exits() -> Iterator[None]:
    """Let SIGTERM unwind the stack, so that the ranks are gone before this process is."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
