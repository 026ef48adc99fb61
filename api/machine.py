"""This machine's cores, memory and GPUs."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pipeloom.simulator.base.limits import GIB

# Ranks share cores well, since most of them wait at any moment.
_RANKS_PER_CORE = 4
_MIN_CPU_RANKS = 8
_CGROUP = Path("/sys/fs/cgroup")

# Only torch knows which GPUs it can use, and the service itself never imports it.
_QUERY_GPUS = (
    "from torch import cuda;"
    "print([cuda.get_device_properties(i).total_memory for i in range(cuda.device_count())])"
)


@dataclass(frozen=True)
class Machine:
    cores: int
    memory_gib: float
    gpus: tuple[str, ...] = ()  # As CUDA_VISIBLE_DEVICES names them.
    gpu_memory_gib: float = 0.0  # Of the smallest.
    measure_free_gib: Callable[[], float] | None = None

    @property
    def max_cpu_ranks(self) -> int:
        return max(_MIN_CPU_RANKS, _RANKS_PER_CORE * self.cores)


def this_machine() -> Machine:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    sizes = _gpu_bytes()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(len(sizes))]
    gpus = tuple(name.strip() for name in names[: len(sizes)])
    return Machine(cores, memory_bytes() / GIB, gpus, min(sizes, default=0) / GIB, free_gib)


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def free_gib(cgroup: Path = _CGROUP) -> float:
    """Return what new processes can take without swapping, within a container's limit too."""
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # Without a limit, it reads "max".
        used = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
        free = min(free, int((cgroup / "memory.max").read_text()) - int(used["anon"]))
    return free / GIB


def _gpu_bytes() -> list[int]:
    if shutil.which("nvidia-smi") is None:
        return []
    answer = subprocess.run([sys.executable, "-P", "-c", _QUERY_GPUS], stdout=subprocess.PIPE)
    return json.loads(answer.stdout.splitlines()[-1]) if answer.returncode == 0 else []
