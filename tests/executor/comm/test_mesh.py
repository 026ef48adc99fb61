import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pipeloom.executor.comm.mesh import build_mesh, rank_grid
from pipeloom.simulator import Scenario, make_plan
from tests.ranks import run_on_ranks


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
