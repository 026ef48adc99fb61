"""Joins the world that torchrun has started. Rank 0 supervises it from a thread."""

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from pipeloom.executor.launch.connection import Address, Server
from pipeloom.executor.launch.messages import ProcessId, from_json, to_json
from pipeloom.executor.launch.process_group import RankEnv
from pipeloom.executor.launch.rank import run_rank
from pipeloom.executor.launch.supervisor import Supervisor
from pipeloom.executor.launch.task import Task
from pipeloom.executor.launch.watchdog import kill_if_local
from pipeloom.simulator.base.errors import InputError, RunError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")

_SupervisorInfo = tuple[Address, ProcessId]
OnFault = Callable[[InputError | RunError], None]


def torchrun_rank() -> int | None:
    """Return this process's rank if torchrun, or a launcher like it, has started it."""
    return int(os.environ["RANK"]) if all(name in os.environ for name in _VARIABLES) else None


def join_torchrun(task: Task, on_event: Callable[[Any], None], on_fault: OnFault) -> Any:
    env = RankEnv.current()
    try:
        store = _open_store(task, env)
        if env.rank == 0:
            server = Server(os.environ["MASTER_ADDR"])
            server.start()
            supervisor = Supervisor(task, env.world_size, server, on_event)
            thread = threading.Thread(target=_supervise, args=(supervisor, on_fault), daemon=True)
            thread.start()
            info = to_json(_SupervisorInfo, (server.address, ProcessId.current()))
            store.set("supervisor", info.decode())
        address, rank_0 = from_json(_SupervisorInfo, store.get("supervisor"))
        run_rank(task, address, lambda: store, rank_0)
    except (dist.DistError, OSError) as error:
        raise RunError(
            f"{task.mesh.rank_name(env.rank)} cannot reach rank 0 at {os.environ['MASTER_ADDR']}; "
            f"see that node's log. The cause here: {str(error).splitlines()[0]}"
        ) from None
    if env.rank:
        return None
    thread.join()
    server.close()
    return supervisor.result()


def _open_store(task: Task, env: RankEnv) -> Store:
    timeout = timedelta(seconds=task.start_timeout_s)
    store, _, _ = next(rendezvous("env://", env.rank, env.world_size, timeout=timeout))
    # The agent's store keeps the keys of earlier attempts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return PrefixStore(f"pipeloom/{attempt}", store)


def _supervise(supervisor: Supervisor, on_fault: OnFault) -> None:
    try:
        supervisor.wait()
    except (InputError, RunError) as error:
        try:
            on_fault(error)
        finally:
            for process in supervisor.stopped_processes():
                kill_if_local(process)
            supervisor.shut_down(error)
    except Exception as error:  # From `on_event`. The ranks must not be left to wait.
        supervisor.shut_down(RunError(f"rank 0 could not report its progress: {error!r}"))
    else:
        supervisor.shut_down()
