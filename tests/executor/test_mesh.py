import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pipeloom.executor.mesh import build_mesh, choose_backend, rank_grid
from pipeloom.simulator import Scenario, make_plan
from tests.ranks import run_on_ranks


@pytest.mark.parametrize(
    ("gpus", "ranks", "backend", "device"),
    [(0, 2, "gloo", "cpu"), (2, 2, "nccl", "cuda:1"), (1, 2, "gloo through host memory", "cuda:0")],
)
def test_the_backend_follows_the_gpus_at_hand(monkeypatch, gpus, ranks, backend, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setenv("LOCAL_RANK", "1")
    chosen = choose_backend()
    assert (str(chosen), str(chosen.device)) == (backend, device)
    assert str(choose_backend(cpu_only=True)) == "gloo"


def _mesh_facts(setup):
    mesh = build_mesh(setup, timeout_s=77)
    groups = {axis: mesh.get_group(axis) for axis in ("pp", "dp", "tp")}
    backends = [group._get_backend(torch.device("cpu")) for group in groups.values()]
    other_order = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "pp"))
    return (
        {axis: dist.get_process_group_ranks(group) for axis, group in groups.items()},
        {backend.options._timeout.total_seconds() for backend in backends},
        rank_grid(setup, other_order).tolist(),
        mesh["tp"].size(),
    )


def test_every_group_has_the_timeout_and_tp_peers_are_neighbours():
    setup = make_plan(Scenario(pp=2, tp=2)).setup
    lines = {"pp": [1, 3], "dp": [3], "tp": [2, 3]}
    assert run_on_ranks(4, _mesh_facts, setup)[3] == (lines, {77}, [[[0, 2]], [[1, 3]]], 2)
