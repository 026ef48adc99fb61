"""The ranks that the doctor checks: what each runs on, and how much time is left."""

import hashlib
import os
import platform
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import NamedTuple

import torch
import torch.distributed as dist

from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.launch import World
from pipeloom.executor.launch.local_device import local_device

_PROBE_S = 0.15
_LEAST_CPU_SHARE = 0.8


class RankInfo(NamedTuple):
    host: str
    node: int  # The first rank on its machine.
    cores: int
    versions: dict[str, str]
    preset: str  # The device preset that is nearest to its device.
    gpu: str | None = None
    gpu_uuid: str | None = None

    @classmethod
    def of(cls, world: World) -> "RankInfo":
        node = world.rank - int(os.environ.get("LOCAL_RANK", world.rank))
        on_cpu = world.device.type == "cpu"
        info = cls(socket.gethostname(), node, usable_cores(), versions(), local_device(on_cpu))
        if on_cpu:
            return info
        gpu = torch.cuda.get_device_properties(world.device)
        return info._replace(gpu=gpu.name, gpu_uuid=str(gpu.uuid))


@dataclass
class Cluster:
    """Every rank has the same `ranks`, and calls each method together with the others."""

    world: World
    ranks: list[RankInfo]
    seconds: float
    _start_s: float = field(default_factory=time.monotonic)

    @property
    def on_gpus(self) -> bool:
        return all(rank.gpu for rank in self.ranks)

    @property
    def shares_gpus(self) -> bool:
        return self.on_gpus and len({rank.gpu_uuid for rank in self.ranks}) < len(self.ranks)

    def name(self, rank: int) -> str:
        one_node = self.ranks[-1].node == 0
        return f"rank {rank}" if one_node else f"rank {rank} on {self.ranks[rank].host}"

    def has_spent(self, share: float) -> bool:
        """Whether any rank has used this share of the doctor's time."""
        return any(gather_objects(time.monotonic() - self._start_s > share * self.seconds))

    def lacks_cores(self, threads: int) -> str | None:
        """Say why the ranks cannot each keep this many threads running, if they cannot."""
        own = self.ranks[self.world.rank]
        count = sum(rank.node == own.node for rank in self.ranks)
        reason = None
        if count * threads > max(rank.cores for rank in self.ranks if rank.node == own.node):
            reason = f"{count} ranks share {own.cores} cores"
        dist.barrier()
        # A container's quota and other people's programs do not show in the count.
        if reason is None and _cpu_share(threads) < _LEAST_CPU_SHARE:
            reason = f"the cores of {own.host} are busy with other work, or limited by a quota"
        return next(filter(None, gather_objects(reason)), None)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def versions() -> dict[str, str]:
    found = {
        "pipeloom": version("pipeloom"),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
    }
    if torch.version.cuda:
        found["CUDA"] = torch.version.cuda
    if dist.is_nccl_available():
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def _cpu_share(threads: int) -> float:
    """Return the least share of a core that any of some busy threads gets."""

    def spin(_: int) -> float:
        data = bytes(1 << 20)
        start_s, used_s = time.perf_counter(), time.thread_time()
        while (elapsed_s := time.perf_counter() - start_s) < _PROBE_S:
            hashlib.sha256(data)  # Uses one core, and releases the GIL.
        return (time.thread_time() - used_s) / elapsed_s

    with ThreadPoolExecutor(threads) as pool:
        return min(pool.map(spin, range(threads)))
