"""Makes a rank's default process group, and sets its device and its number of threads."""

import json
import os
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store

from pipeloom.executor.comm.mesh import Backend
from pipeloom.executor.comm.network import GLOO_INTERFACE, address_towards_master, choose_interface
from pipeloom.executor.launch.backend_choice import (
    RankReport,
    choose_backend,
    own_device,
    report_of,
    set_unique_nccl_host_id,
)
from pipeloom.executor.launch.task import Task


class RankEnv(NamedTuple):
    """The variables that torchrun sets for a rank."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @classmethod
    def current(cls) -> Self:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        return cls(rank, size, int(os.environ["LOCAL_RANK"]), local_size)

    @property
    def node(self) -> int:
        """The first rank on this machine."""
        return self.rank - self.local_rank


def join_process_group(task: Task, env: RankEnv, store: Store) -> Backend:
    """Make the default process group, on the fastest backend that every rank can use."""
    device = own_device(task.cpu_only, env.local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    own_address = address_towards_master()
    store.set(f"report/{env.rank}", json.dumps([report_of(device), own_address]))
    stored = store.multi_get([f"report/{rank}" for rank in range(env.world_size)])
    reports, addresses = zip(*map(json.loads, stored))
    choice = choose_backend([RankReport(*report) for report in reports], task.cpu_only)
    if interface := choose_interface(own_address, addresses):
        os.environ[GLOO_INTERFACE] = interface
    if choice.needs_host_ids:
        set_unique_nccl_host_id(env.rank, os.environ.get(GLOO_INTERFACE))
    backend = Backend(choice.backend, device, choice.reason)
    _share_cores(env.local_world_size, backend)
    dist.init_process_group(
        backend.name,
        store=PrefixStore("group", store),
        rank=env.rank,
        world_size=env.world_size,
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
