"""Joins the world that torchrun has started. Rank 0 supervises it from a thread."""

import os
import pickle
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from pipeloom.executor.launch.line import Listener, Process
from pipeloom.executor.launch.machine import Seat
from pipeloom.executor.launch.rank import kill_if_local, run_rank
from pipeloom.executor.launch.supervisor import Supervisor
from pipeloom.executor.launch.task import Task
from pipeloom.simulator.base.errors import InputError, RunError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")

OnFault = Callable[[InputError | RunError], None]


def torchrun_rank() -> int | None:
    """Return this process's rank if torchrun, or a launcher like it, has started it."""
    return int(os.environ["RANK"]) if all(name in os.environ for name in _VARIABLES) else None


def join_torchrun(task: Task, on_event: Callable[[Any], None], on_fault: OnFault) -> Any:
    seat = Seat.from_environment()
    values: list[Any] = [None]
    try:
        store = _open_store(task, seat)
        if seat.rank == 0:
            listener = Listener(os.environ["MASTER_ADDR"])
            supervisor = Supervisor(task, seat.size, listener, on_event)
            arguments = (supervisor, values, on_fault)
            threading.Thread(target=_supervise, args=arguments, daemon=True).start()
            store.set("supervisor", pickle.dumps((listener.address, Process.current())).hex())
        address, host = pickle.loads(bytes.fromhex(store.get("supervisor").decode()))
        run_rank(task, address, lambda: store, host)
    except (dist.DistError, OSError) as error:
        raise RunError(
            f"{task.name(seat.rank)} cannot reach rank 0 at {os.environ['MASTER_ADDR']}; see that "
            f"node's log. The cause here: {str(error).splitlines()[0]}"
        ) from None
    return values[-1]


def _open_store(task: Task, seat: Seat) -> Store:
    timeout = timedelta(seconds=task.start_timeout_s)
    store, _, _ = next(rendezvous("env://", seat.rank, seat.size, timeout=timeout))
    # The agent's store keeps the keys of earlier attempts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return PrefixStore(f"pipeloom/{attempt}", store)


def _supervise(supervisor: Supervisor, values: list[Any], on_fault: OnFault) -> None:
    try:
        values.append(supervisor.watch())
    except (InputError, RunError) as error:
        try:
            on_fault(error)
        finally:
            for process in supervisor.stopped_processes():
                kill_if_local(process)
            supervisor.dismiss(error)
    except Exception as error:  # From `on_event`. The ranks must not be left to wait.
        supervisor.dismiss(RunError(f"rank 0 could not report its progress: {error!r}"))
    else:
        supervisor.dismiss()
