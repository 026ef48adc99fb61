"""The choice of backend, on mocked GPUs."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.launch import process_group
from pipeloom.executor.launch.backend_choice import RankReport, choose_backend
from pipeloom.executor.launch.task import Task
from pipeloom.simulator import InputError
from pipeloom.simulator.spec.mesh import Mesh

NO_GPU = RankReport(no_gpu="sees no GPU")


def on(uuid, **fields):
    return RankReport(uuid, **{"has_nccl": True} | fields)


@pytest.mark.parametrize(
    ("reports", "backend", "reason"),
    [
        ([on("a")], "nccl", "every rank has a GPU of its own"),
        ([on("a"), on("b")], "nccl", "every rank has a GPU of its own"),
        ([on("a"), on("b"), on("b")], "gloo", "ranks 1 and 2 share GPU b; set PIPELOOM_BACKEND"),
        ([on("a"), NO_GPU], "gloo", "rank 1 sees no GPU"),
        ([on("a"), on("b", has_nccl=False)], "gloo", "rank 1 has a build of torch without NCCL"),
        ([on(uuid, is_mig=True) for uuid in "ab"], "gloo", "MIG"),
        ([on(uuid, wanted="gloo") for uuid in "ab"], "gloo", "PIPELOOM_BACKEND is gloo"),
        ([on("a", nccl_host_id=host) for host in "xy"], "nccl", "its own NCCL_HOSTID"),
        ([on("a", nccl_host_id=host) for host in "xx"], "gloo", "share GPU a"),
        ([on("a", nccl_host_id="x"), on("a")], "gloo", "share GPU a"),
    ],
)
def test_the_backend_follows_the_gpus_uuids(reports, backend, reason):
    choice = choose_backend(reports)
    assert (choice.backend, choice.needs_host_ids) == (backend, False) and reason in choice.reason
    assert choose_backend(reports, cpu_only=True).backend == "gloo"


@pytest.mark.parametrize(
    ("reports", "cause"),
    [
        ([on("a", wanted="mpi")], "must be nccl or gloo, not 'mpi'"),
        ([on("a", wanted="nccl"), on("b")], "is nccl on rank 0, but unset on rank 1"),
        ([NO_GPU._replace(wanted="nccl")], "is nccl, but rank 0 sees no GPU"),
    ],
)
def test_a_backend_that_cannot_be_had_is_refused(reports, cause):
    with pytest.raises(InputError, match=cause):
        choose_backend(reports)


def test_nccl_is_refused_in_a_run_for_cpus():
    with pytest.raises(InputError, match="is nccl, but this run is for CPUs"):
        choose_backend([on("a", wanted="nccl")], cpu_only=True)


def _join(monkeypatch, visible, **environment):
    """Join two ranks of one machine, which see the GPUs with these UUIDs, as two threads."""
    store, task = dist.HashStore(), Task(print, (), Mesh([("pp", 2)]), 10, False)
    uuids = iter(visible)

    def properties(device):
        return SimpleNamespace(uuid=next(uuids)[device.index], name="NVIDIA H100")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible[0]))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(process_group, "_share_cores", lambda *_: None)
    envs = [process_group.RankEnv(rank, 2, rank, 2) for rank in range(2)]
    with (
        mock.patch.dict(os.environ, environment, MASTER_ADDR="127.0.0.1", clear=True),
        mock.patch.object(
            process_group, "set_unique_nccl_host_id", wraps=process_group.set_unique_nccl_host_id
        ) as pose,
        ThreadPoolExecutor(2) as threads,
    ):
        backends = [
            *threads.map(lambda env: process_group.join_process_group(task, env, store), envs)
        ]
        posing = sorted(call.args[0] for call in pose.call_args_list)
        return [f"{own} on {own.device}" for own in backends], posing, dict(os.environ)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["ab", "ab"], ["nccl on cuda:0", "nccl on cuda:1"]),
        (["a", "b"], ["nccl on cuda:0"] * 2),
        (["a", "a"], ["gloo through host memory on cuda:0"] * 2),
    ],
)
def test_one_visible_gpu_for_each_rank_is_enough_for_nccl(monkeypatch, visible, expected):
    assert _join(monkeypatch, visible)[:2] == (expected, [])


def test_ranks_share_a_gpu_over_nccl_when_asked(monkeypatch):
    backends, posing, environment = _join(monkeypatch, ["a", "a"], PIPELOOM_BACKEND=" NCCL")
    assert (backends, posing) == (["nccl on cuda:0"] * 2, [0, 1])
    assert environment["NCCL_HOSTID"].startswith("pipeloom-rank-")
    assert environment["NCCL_IB_DISABLE"] == "1"
    assert environment["NCCL_SOCKET_IFNAME"] == environment["GLOO_SOCKET_IFNAME"] == "lo"
