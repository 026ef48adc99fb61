"""Chooses the backend from what every rank reports of its GPU, so that all choose the same."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from pipeloom.simulator.base.errors import InputError

BACKEND_VARIABLE = "PIPELOOM_BACKEND"


class RankReport(NamedTuple):
    """What the choice needs to know of one rank. Every field is plain JSON."""

    gpu_uuid: str | None = None
    no_gpu: str | None = None  # Why there is none. Completes "rank 1 ...".
    is_mig: bool = False
    has_nccl: bool = False
    nccl_host_id: str | None = None
    wanted: str = ""  # The value of `BACKEND_VARIABLE`.


class Choice(NamedTuple):
    backend: str
    reason: str  # Completes "because ...".
    needs_host_ids: bool = False  # Every rank must call `set_unique_nccl_host_id`.


def own_device(cpu_only: bool, local_rank: int) -> torch.device:
    if cpu_only or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def report_of(device: torch.device) -> RankReport:
    report = RankReport(
        has_nccl=dist.is_nccl_available(),
        nccl_host_id=os.environ.get("NCCL_HOSTID"),
        wanted=os.environ.get(BACKEND_VARIABLE, "").strip().lower(),
    )
    if device.type != "cuda":
        built = torch.backends.cuda.is_built()
        return report._replace(no_gpu="sees no GPU" if built else "has a CPU build of torch")
    gpu = torch.cuda.get_device_properties(device)
    return report._replace(gpu_uuid=str(gpu.uuid), is_mig="MIG" in gpu.name)


def choose_backend(reports: Sequence[RankReport], cpu_only: bool = False) -> Choice:
    """Return NCCL if every rank has a GPU of its own, or if the user asks for it, and else gloo."""
    wanted = _wanted(reports)
    if wanted == "gloo":
        return Choice("gloo", f"{BACKEND_VARIABLE} is gloo")
    if obstacle := "this run is for CPUs" if cpu_only else _obstacle_to_nccl(reports):
        if wanted:
            raise InputError(f"{BACKEND_VARIABLE} is nccl, but {obstacle}.")
        return Choice("gloo", obstacle)
    sharing = _sharing([report.gpu_uuid for report in reports]) or _mig(reports)
    if not sharing:
        return Choice("nccl", "every rank has a GPU of its own")
    if len({report.nccl_host_id for report in reports} - {None}) == len(reports):
        return Choice("nccl", f"{sharing}, and every rank has its own NCCL_HOSTID")
    if wanted:
        return Choice("nccl", f"{sharing}, and {BACKEND_VARIABLE} is nccl", needs_host_ids=True)
    return Choice("gloo", f"{sharing}; set {BACKEND_VARIABLE}=nccl to run over NCCL's sockets")


def set_unique_nccl_host_id(rank: int, interface: str | None) -> None:
    """Let this rank share its GPU over NCCL, which refuses that only within one host.

    The ranks then talk over sockets. NCCL reads these variables once, at its first use.
    """
    os.environ["NCCL_HOSTID"] = f"pipeloom-rank-{rank}"
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if interface:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def _wanted(reports: Sequence[RankReport]) -> str:
    first = reports[0].wanted
    for rank, report in enumerate(reports):
        if report.wanted not in ("", "nccl", "gloo"):
            raise InputError(f"{BACKEND_VARIABLE} must be nccl or gloo, not {report.wanted!r}.")
        if report.wanted != first:
            raise InputError(
                f"{BACKEND_VARIABLE} is {first or 'unset'} on rank 0, but "
                f"{report.wanted or 'unset'} on rank {rank}. Give every rank the same value."
            )
    return first


def _obstacle_to_nccl(reports: Sequence[RankReport]) -> str | None:
    for rank, report in enumerate(reports):
        if report.no_gpu:
            return f"rank {rank} {report.no_gpu}"
        if not report.has_nccl:
            return f"rank {rank} has a build of torch without NCCL"
    return None


def _sharing(uuids: Sequence[str | None]) -> str | None:
    first_user: dict[str | None, int] = {}
    for rank, uuid in enumerate(uuids):
        if (first := first_user.setdefault(uuid, rank)) != rank:
            return f"ranks {first} and {rank} share GPU {uuid}"
    return None


def _mig(reports: Sequence[RankReport]) -> str | None:
    """MIG instances have UUIDs of their own, but NCCL tells GPUs apart by their PCI address."""
    ranks = [rank for rank, report in enumerate(reports) if report.is_mig]
    return f"ranks {ranks[0]} and {ranks[1]} are on MIG instances" if len(ranks) > 1 else None
