"""How a rank uses its machine: which device, which backend and how many threads."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store

from pipeloom.executor.launch.task import Task
from pipeloom.executor.mesh import Backend, choose_backend


class Seat(NamedTuple):
    """A rank's place in the world, and among the ranks of its machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def from_environment(cls) -> "Seat":
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        return cls(rank, size, int(os.environ["LOCAL_RANK"]), local_size)

    @property
    def node(self) -> int:
        """The first rank on this machine."""
        return self.rank - self.local_rank


def join_process_group(task: Task, seat: Seat, store: Store) -> Backend:
    """Make the default process group, on the fastest backend that every rank can use."""
    backend = choose_backend(task.cpu_only)
    if backend.device.type == "cuda":
        torch.cuda.set_device(backend.device)
    store.set(f"backend/{seat.rank}", backend.name)
    if b"gloo" in store.multi_get([f"backend/{rank}" for rank in range(seat.size)]):
        backend = backend._replace(name="gloo")
    _share_cores(seat.local_size, backend)
    dist.init_process_group(
        backend.name,
        store=PrefixStore("group", store),
        rank=seat.rank,
        world_size=seat.size,
        timeout=timedelta(seconds=task.group_timeout_s),
    )
    return backend


def _share_cores(local_size: int, backend: Backend) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    # With a rank on every core, gloo's thread would otherwise starve the ranks.
    if backend.name == "gloo" and hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
